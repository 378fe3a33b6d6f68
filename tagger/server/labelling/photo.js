// The dialog with one photo: large, with all its tags, and where in it the model sees each.

import { byId, element, onSubmit, refill, say } from "./dom.js";
import { act, ask } from "./server.js";
import { startTag } from "./tags.js";
import { skip, tiles, update } from "./tiles.js";
import { go, view } from "./views.js";

const DARKEST = 215;  // The opacity of the veil, out of 255, where nothing speaks for the tag.
let tile = null, mapped = "", tags = [];

async function showHeat(name) {
  const own = tile, canvas = byId("heat");
  mapped = name;
  canvas.hidden = true;
  showTags();
  if (!name) return;
  say("Looking… The first heat map takes a few seconds.");
  const rows = await ask("heatmap", { photo: own.id, tag: name });
  if (own !== tile || name !== mapped) return;
  Object.assign(canvas, { width: rows[0].length, height: rows.length, hidden: false });
  const veil = new ImageData(canvas.width, canvas.height);
  rows.flat().forEach((heat, at) => (veil.data[4 * at + 3] = DARKEST * (1 - Math.sqrt(heat))));
  canvas.getContext("2d").putImageData(veil, 0, 0);
  say(`The bright parts speak for “${name}”.`);
}

// Pressing the present answer again makes the label unknown.
async function decide(tag, value) {
  const own = tile, label = tag.label === value ? -1 : value;
  await act("confirm", { labels: [[own.id, tag.name, label]] });
  if (own.tag === tag.name && label >= 0 && view.name !== "find") update(own, { marked: label === 1 });
  const labels = new Map((await ask("tags-of", { photo: own.id })).map((each) => [each.name, each.label]));
  if (own !== tile) return;
  for (const each of tags) each.label = labels.get(each.name);
  showTags();
}

function row(tag) {
  const { name, label, logit } = tag;
  const button = (text, isOn, onclick) => element("button", {
    class: text.toLowerCase(), "data-key": `${text} ${name}`, "aria-pressed": isOn, "aria-label": `${name}: ${text}`, onclick,
  }, text);
  const guess = label >= 0 ? "" : logit === null ? "unknown" : `the model guesses ${logit > 0 ? "yes" : "no"}`;
  const where = button("Where", name === mapped, () => showHeat(name === mapped ? "" : name));
  where.disabled = !tag.has_heatmap;
  const answers = [button("Yes", label === 1, () => decide(tag, 1)), button("No", label === 0, () => decide(tag, 0))];
  return element("li", {}, element("span", {}, name, element("small", {}, guess)), ...answers, where);
}

const showTags = () => refill(byId("photo-tags"), tags.map(row));

export async function openPhoto(wanted) {
  if (!wanted) return;
  [tile, tags] = [wanted, []];
  byId("photo-name").textContent = byId("large").alt = tile.name;
  byId("photo-note").textContent = "";
  byId("large").src = `photos/${tile.id}`;
  const large = element("img", { src: `photos/${tile.id}?large=1` });
  large.onload = () => wanted === tile && (byId("large").src = large.src);
  byId("skip").hidden = view.name === "find";
  byId("previous").disabled = tile === tiles[0];
  byId("next").disabled = tile === tiles.at(-1);
  if (!byId("photo").open) byId("photo").showModal();
  showHeat("");
  const found = await ask("tags-of", { photo: wanted.id });
  if (wanted !== tile) return;
  tags = found.sort((a, b) => (b.name === tile.tag) - (a.name === tile.tag));
  showTags();
}

export const stepPhoto = (by) => openPhoto(tiles[tiles.indexOf(tile) + by]);

byId("large").onload = ({ target }) => byId("frame").style.setProperty("--aspect", target.naturalWidth / target.naturalHeight);
byId("previous").onclick = () => stepPhoto(-1);
byId("next").onclick = () => stepPhoto(1);
byId("photo").onclose = () => tile.button.isConnected && tile.button.focus();
byId("skip").onclick = () => (skip(tile), byId("photo").close());
byId("similar").onclick = () => {
  byId("photo").close();
  return go("find", { query: { like: tile.id } });
};
onSubmit("from-example", async () => {
  await startTag(byId("example-name").value, tile.id);
  byId("example-name").value = "";
});
