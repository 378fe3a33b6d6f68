// The grid of photos. It knows which of them are marked, skipped, and have really been seen.

import { byId, element } from "./dom.js";

const SEEN_AFTER_MS = 350;  // So that a key which is pressed twice confirms nothing unseen.
const grid = byId("tiles");
let handlers = {};
export let tiles = [];

const watcher = new IntersectionObserver((entries) => {
  for (const { target, intersectionRatio } of entries) {
    const tile = tiles.find((each) => each.node === target);
    if (tile) look(Object.assign(tile, { inView: intersectionRatio >= 0.5 }));
  }
}, { root: grid, threshold: 0.5 });

function look(tile) {
  clearTimeout(tile.timer);
  if (tile.seen || !(tile.inView && tile.loaded) || document.hidden) return;
  tile.timer = setTimeout(() => {
    tile.seen = true;
    handlers.changed();
  }, SEEN_AFTER_MS);
}
document.addEventListener("visibilitychange", () => tiles.forEach(look));

export function update(tile, changes) {
  Object.assign(tile, changes);
  tile.button.setAttribute("aria-pressed", tile.marked && !tile.skipped);
  tile.node.classList.toggle("skipped", !!tile.skipped);
  handlers.changed(tile, changes);
}

const flip = (tile) => update(tile, { marked: tile.skipped || !tile.marked, skipped: false, seen: true });
// The likeliest photos come first, so one cut often gets most of them right.
export const markUpTo = (last) => tiles.forEach((tile, at) => update(tile, { marked: at <= tiles.indexOf(last) }));
export const skip = (tile) => update(tile, { skipped: !tile.skipped });

function build(tile, { canMark, caption }) {
  const image = element("img", { src: `photos/${tile.id}`, alt: tile.name, draggable: false });
  image.onload = () => look(Object.assign(tile, { loaded: true }));
  const tool = (sign, title, onclick) => element("button", { title, "aria-label": title, tabindex: -1, onclick }, sign);
  tile.button = element("button", {
    class: "pick",
    title: tile.name,
    tabindex: -1,
    "aria-pressed": canMark ? tile.marked : undefined,
    onclick: ({ shiftKey }) => (!canMark ? handlers.open(tile) : shiftKey ? markUpTo(tile) : flip(tile)),
    onfocus: () => tiles.forEach((each) => (each.button.tabIndex = each === tile ? 0 : -1)),
  }, image, ...(caption ? [element("span", {}, caption(tile))] : []));
  const tools = [tool("?", "Skip (S)", () => skip(tile)), tool("⤢", "Open large (O)", () => handlers.open(tile))];
  tile.node = element("div", { class: "tile" }, tile.button, element("div", { class: "tools" }, ...(canMark ? tools : [])));
  watcher.observe(tile.node);
  return tile.node;
}

export function showTiles(found, options, adds = false) {
  const hadFocus = grid.contains(document.activeElement) || document.activeElement === document.body;
  if (!adds) {
    watcher.disconnect();
    grid.replaceChildren();
    grid.scrollTop = 0;
  }
  tiles = [...(adds ? tiles : []), ...found];
  grid.append(...found.map((tile) => build(tile, options)));
  if (tiles.length && !adds) tiles[0].button.tabIndex = 0;
  if ((hadFocus || options.takesFocus) && found.length) found[0].button.focus();
}

export const focusedTile = () => tiles.find((tile) => tile.node.contains(document.activeElement));

export function move(across, down) {
  const columns = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const at = tiles.indexOf(focusedTile());
  tiles[at < 0 ? 0 : at + across + down * columns]?.button.focus();
}

export function zoom(factor) {
  const size = parseFloat(getComputedStyle(grid).getPropertyValue("--tile")) * factor;
  grid.style.setProperty("--tile", `${Math.min(480, Math.max(70, size))}px`);
}

export function handleTiles(given) {
  handlers = given;
}
