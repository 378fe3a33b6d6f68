// The three views of the main area: label one tag, check doubtful labels, and find photos.

import { byId, counted, element, onSubmit, say } from "./dom.js";
import { Refusal, act, ask, recall, remember, state, watch } from "./server.js";
import { showTiles, tiles, update } from "./tiles.js";

const MOST_REMEMBERED = 500;
// `tag` is "" while polytag takes the tags in turn. `query` narrows one grid, or is the search.
export const view = { name: "find", tag: "", query: {} };
let found = null, turn = 0, isTouched = false, isBusy = false, hasFailed = false;

export const shownTag = () => (view.name === "label" && found?.tag) || "";
const toConfirm = () => tiles.filter((tile) => tile.seen && !tile.skipped);
const cellOf = (tile) => JSON.stringify([tile.id, tile.tag]);

function keep(name, key, value) {
  const entries = recall(name, []).filter(([other]) => other !== key);
  remember(name, [...entries, ...(value === undefined ? [] : [[key, value]])].slice(-MOST_REMEMBERED));
}

export function qualityInWords({ quality, advice }) {
  if (!quality) return advice;
  const [value, low, high] = [quality.value, quality.low, quality.high].map((each) => each.toFixed(2));
  return `${quality.grade}: ${value} of 1 on this folder (likely ${low} to ${high}). ${advice}`;
}

function headings() {
  if (view.name === "check") {
    return [["Are these labels right?"], "The model doubts them. A green photo has the tag beneath it; flip the wrong ones."];
  }
  if (view.name === "label") {
    const tag = state.tags.find(({ name }) => name === found.tag);
    if (!tag) return [["Nothing to label"], ""];
    const title = ["Which photos show ", element("b", {}, tag.name), "?"];
    return [title, tag.yes + tag.no ? qualityInWords(tag) : "Green ones are the model's guesses. Flip the wrong ones, and confirm."];
  }
  const { phrase, name, tag, like } = view.query;
  const title = like ? "Similar photos" : phrase ? `Photos like “${phrase}”` : name || tag ? counted(found.total, "photo") : "";
  const start = "To start, add a tag by its name or a phrase, or open a photo and start one from it.";
  return [[title || counted(state.photos, "photo")], state.tags.length ? "Open a photo to see and change its tags." : start];
}

function whyEmpty() {
  if (found.is_early) return "One moment: polytag is still at work on the photos.";
  if (view.name === "check") return "The model doubts no label. This list fills as tags get more labels.";
  if (view.name === "find") return "No photo was found.";
  if (!state.tags.length) return "There is no tag yet. Add one by its name, or by a phrase such as “a red car”.";
  return view.tag ? "Every photo has a label for this tag, or was skipped." : "Every photo has a label for every tag.";
}

function showCount() {
  const ready = toConfirm().length, all = tiles.filter((tile) => !tile.skipped);
  const marked = all.filter((tile) => tile.marked).length;
  const shown = view.name === "find" ? `${tiles.length} of ${found.total.toLocaleString("en")}` : `${marked} of ${all.length} marked`;
  byId("count").textContent = shown;
  byId("confirm").disabled = isBusy || !(ready || !all.length);
  byId("confirm").textContent = isBusy ? "Saving…" : !ready ? "Confirm" : ready < all.length ? `Confirm ${ready} seen` : `Confirm all ${ready}`;
}

function showFrame() {
  const [title, about] = headings(), isFind = view.name === "find";
  if (byId("title").textContent !== title.map((part) => part.textContent ?? part).join("")) byId("title").replaceChildren(...title);
  if (byId("about").textContent !== about) byId("about").textContent = about;
  for (const name of ["label", "check", "find"]) byId(`to-${name}`).setAttribute("aria-current", name === view.name);
  byId("empty").hidden = tiles.length > 0;
  byId("empty").textContent = whyEmpty();
  byId("bar").hidden = !tiles.length;
  for (const id of ["confirm", "mark-none", "mark-all"]) byId(id).hidden = isFind;
  byId("more").hidden = !isFind || tiles.length >= found.total;
  byId("search").hidden = !isFind && !(shownTag() && state.can_search);
  byId("search-by").hidden = !isFind;
  byId("search-by").options[0].disabled = !state.can_search;
  if (!state.can_search && byId("search-by").value === "phrase") byId("search-by").value = "name";
  byId("search-text").placeholder = isFind ? "Search" : "Ask about photos of…";
  byId("search-text").setAttribute("list", isFind && byId("search-by").value === "tag" ? "tag-names" : "");
  showCount();
  document.dispatchEvent(new Event("viewed"));
}

function fetchTiles(start = 0) {
  if (view.name === "check") return ask("suspects");
  if (view.name === "find") return ask("find", { ...view.query, start });
  const skipped = recall("skipped", []).map(([cell]) => JSON.parse(cell));
  return ask("grid", { tag: view.tag, ...view.query, skipped });
}

function present(next, takesFocus, adds) {
  found = next;
  const flips = new Map(view.name === "label" ? recall("flips", []) : []);
  for (const tile of found.tiles) tile.marked = flips.get(cellOf(tile)) ?? tile.marked;
  const captions = { check: (tile) => `${tile.tag}?`, find: (tile) => (tile.tag && !tile.is_label ? "a guess" : tile.name) };
  showTiles(found.tiles, { canMark: view.name !== "find", caption: captions[view.name], takesFocus }, adds);
  isTouched = false;
  showFrame();
}

async function load({ takesFocus = false, adds = false, onlyIfBetter = false } = {}) {
  const own = ++turn;
  byId("tiles").setAttribute("aria-busy", !onlyIfBetter);
  try {
    const next = await fetchTiles(adds ? tiles.length : 0);
    const isBetter = !isTouched && (!next.is_early || next.tiles.length > tiles.length);
    if (own === turn && (isBetter || !onlyIfBetter)) present(next, takesFocus, adds);
    hasFailed = false;
  } catch (error) {
    if (own !== turn) return;
    // The tiles of the view before must not be confirmed under this one.
    if (!onlyIfBetter && !adds) present({ tiles: [], total: 0, tag: view.tag, is_early: true });
    if ((hasFailed = !(error instanceof Refusal))) return;
    say(error.message);
    if (view.tag || Object.keys(view.query).length) await go(view.name, { tag: "" });
  } finally {
    if (own === turn) byId("tiles").setAttribute("aria-busy", false);
  }
}

export async function go(name, { tag = view.tag, query = {} } = {}) {
  Object.assign(view, { name, tag, query });
  remember("view", { name, tag });
  byId("search-text").value = query.phrase ?? query.name ?? query.tag ?? "";
  document.body.classList.remove("menu-open");
  byId("menu").setAttribute("aria-expanded", false);
  if (name === "label" && tag && tag !== found?.tag) {
    byId("title").replaceChildren("Looking for ", element("b", {}, tag), "…");
  }
  await load({ takesFocus: true });
}

const isLoading = () => byId("tiles").getAttribute("aria-busy") === "true";

export async function confirm() {
  if (view.name === "find" || isLoading() || byId("confirm").disabled || !tiles.length) return;
  const labels = toConfirm().map((tile) => [tile.id, tile.tag, Number(tile.marked)]), own = turn;
  // A mark of "All" on a photo that was never seen must not pass for a guess when that photo returns.
  for (const tile of tiles) if (!tile.seen) keep("flips", cellOf(tile), undefined);
  isBusy = isTouched = true;
  byId("tiles").setAttribute("aria-busy", true);
  showCount();
  try {
    await act(view.name === "check" ? "check" : "confirm", { labels });
  } catch (error) {
    say(`Nothing was saved. ${error.message}`);
  }
  isBusy = false;
  if (own === turn) await go(view.name);
}

export function markAll(marked) {
  if (view.name !== "find" && !isLoading()) for (const tile of tiles) update(tile, { marked });
}

export function tileChanged(tile, changes) {
  if (tile) isTouched = true;
  if (tile && view.name === "label") {
    keep("flips", cellOf(tile), tile.marked);
    if ("skipped" in changes) keep("skipped", cellOf(tile), changes.skipped || undefined);
  }
  if (found) showCount();
}

export async function undo() {
  if (!state.undo || isBusy) return;
  const { change, what, tag } = state.undo;
  isBusy = true;
  await act("undo", { change }).then(() => say(`Undone: ${what}.`), (error) => say(error.message));
  isBusy = false;
  const has = (wanted) => state.tags.some(({ name }) => name === wanted);
  await go(view.name, { tag: view.tag && (has(tag) ? tag : has(view.tag) ? view.tag : "") });
}

byId("confirm").onclick = confirm;
byId("mark-none").onclick = () => markAll(false);
byId("mark-all").onclick = () => markAll(true);
byId("more").onclick = () => load({ adds: true, takesFocus: true });
byId("search-by").onchange = showFrame;
onSubmit("search", () => {
  const text = byId("search-text").value.trim(), by = view.name === "find" ? byId("search-by").value : "phrase";
  return go(view.name, { tag: shownTag() || view.tag, query: text ? { [by]: text } : {} });
});
let isRenewing = false;
watch(async () => {
  if (!found || isLoading()) return;
  showFrame();
  if (isRenewing || isTouched || !(found.is_early || hasFailed) || document.querySelector("dialog[open]")) return;
  isRenewing = true;
  await load({ onlyIfBetter: true });
  isRenewing = false;
});
