// Starts the page, and gives the keys their meaning.

import { byId, say } from "./dom.js";
import { openPhoto, stepPhoto } from "./photo.js";
import { keepRefreshing, pause, recall, refresh, resume, state } from "./server.js";
import "./status.js";
import { stepTag } from "./tags.js";
import { focusedTile, handleTiles, markUpTo, move, skip, zoom } from "./tiles.js";
import { confirm, go, markAll, tileChanged, undo, view } from "./views.js";

function showMenu(isOpen) {
  byId("menu").setAttribute("aria-expanded", document.body.classList.toggle("menu-open", isOpen));
}

const KEYS = {
  ArrowLeft: () => move(-1, 0),
  ArrowRight: () => move(1, 0),
  ArrowUp: () => move(0, -1),
  ArrowDown: () => move(0, 1),
  s: () => view.name !== "find" && focusedTile() && skip(focusedTile()),
  m: () => view.name !== "find" && focusedTile() && markUpTo(focusedTile()),
  a: () => markAll(true),
  x: () => markAll(false),
  o: () => openPhoto(focusedTile()),
  u: undo,
  n: () => (showMenu(true), byId("new-name").focus()),
  j: () => stepTag(1),
  k: () => stepTag(-1),
  l: () => go("label"),
  c: () => go("check"),
  f: () => go("find"),
  "/": async () => (byId("search").hidden && (await go("find")), byId("search-text").select()),
  "+": () => zoom(1.25),
  "-": () => zoom(0.8),
  "?": () => byId("help").showModal(),
};
const PHOTO_KEYS = { ArrowLeft: () => stepPhoto(-1), ArrowRight: () => stepPhoto(1), o: () => byId("photo").close() };

function meaningOf({ key, target, ctrlKey, metaKey, altKey, shiftKey }) {
  const name = key.length === 1 ? key.toLowerCase() : key, isInDialog = document.querySelector("dialog[open]");
  if (target.matches("input, select")) return name === "Escape" && !isInDialog && (() => move(0, 0));
  if (ctrlKey || metaKey || altKey) return name === "z" && !(altKey || shiftKey || isInDialog) && undo;
  if (isInDialog) return byId("photo").open && PHOTO_KEYS[name];
  if (name === "Enter") return view.name !== "find" && (focusedTile() || target === document.body) && confirm;
  return KEYS[name];
}

document.addEventListener("keydown", (event) => {
  const meaning = meaningOf(event);
  if (!meaning) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) meaning();
});
addEventListener("unhandledrejection", (event) => (event.preventDefault(), say(event.reason.message)));
for (const name of ["label", "check", "find"]) byId(`to-${name}`).onclick = () => go(name);
for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();
byId("menu").onclick = () => showMenu(undefined);
byId("undo").onclick = undo;
byId("to-help").onclick = KEYS["?"];
handleTiles({ changed: tileChanged, open: openPhoto });

while (!state) await refresh().catch((error) => (say(error.message), pause(1000)));
await resume((error) => say(`A step from before was not saved. ${error.message}`));
keepRefreshing();
const { name, tag } = recall("view", { name: "label", tag: "" });
await go(state.tags.length ? name : "find", { tag: state.tags.some((each) => each.name === tag) ? tag : "" });
if (!state.tags.length) byId("new-name").focus();
