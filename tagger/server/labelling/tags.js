// The list of tags beside the grid, and the dialog that renames, merges, groups and deletes them.

import { byId, counted, element, onSubmit, refill, say } from "./dom.js";
import { act, state, watch } from "./server.js";
import { go, qualityInWords, shownTag, view } from "./views.js";

const buttons = new Map();
let drawn = "";

// A tag keeps its button, so that a click is not lost when its figures change.
function entry(name, isCurrent, title, ...children) {
  if (!buttons.has(name)) buttons.set(name, element("button", { "data-key": name, onclick: () => go("label", { tag: name }) }));
  const button = Object.assign(buttons.get(name), { title });
  button.setAttribute("aria-current", isCurrent);
  button.replaceChildren(...children);
  return button;
}

function tagEntry(tag) {
  const { name, yes, quality, group } = tag, parts = [];
  const facts = [group && `group ${group}`, `${yes} ✓`, quality?.value.toFixed(2)].filter(Boolean);
  if (quality) {
    parts.push(element("span", { class: "meter" }));
    parts[0].style.setProperty("--share", `${100 * quality.value}%`);
  }
  const title = `${counted(yes, "photo")} with it, and ${tag.no} without. ${qualityInWords(tag)}`;
  return entry(name, name === shownTag(), title, element("span", {}, name), element("small", {}, facts.join(" · ")), ...parts);
}

function showTags() {
  const now = JSON.stringify([state.tags, shownTag(), view.name, view.tag]);
  if (now === drawn) return;
  drawn = now;
  const inTurn = entry("", view.name === "label" && !view.tag, "polytag chooses the tag of each grid.", "All tags, in turn");
  refill(byId("tags"), [...(state.tags.length > 1 ? [inTurn] : []), ...state.tags.map(tagEntry)]);
  byId("tag-names").replaceChildren(...state.tags.map(({ name }) => element("option", { value: name })));
  byId("edit-tags").disabled = byId("download").disabled = !state.tags.length;
}

export function stepTag(by) {
  const names = state.tags.map(({ name }) => name);
  if (names.length) go("label", { tag: names.at((Math.max(names.indexOf(shownTag()), by > 0 ? -1 : 0) + by) % names.length) });
}

// The first grid has the photos that fit its name best, or the look-alikes of an `example`.
export async function startTag(name, example) {
  const { tags } = await act("add", { tags: [name], labels: example ? [[example, name, 1]] : [] });
  document.querySelector("dialog[open]")?.close();
  await go("label", { tag: tags[0], query: example ? { like: example } : state.can_search ? { phrase: tags[0] } : {} });
}

const chosen = () => [...byId("editor-tags").querySelectorAll(":checked")].map((box) => box.polytagName);

function showChoice() {
  const tags = chosen();
  byId("do-rename").textContent = tags.length > 1 ? "Merge" : "Rename";
  byId("rename-to").value = tags[0] ?? "";
  byId("do-rename").disabled = byId("do-delete").disabled = !tags.length;
  byId("do-group").disabled = tags.length < 2;
  byId("do-ungroup").disabled = !state.tags.some(({ name, group }) => group && tags.includes(name));
}

function showEditor(checked = "") {
  byId("editor-tags").replaceChildren(...state.tags.map(({ name, group }) => {
    const box = Object.assign(element("input", { type: "checkbox", onchange: showChoice }), { polytagName: name, checked: name === checked });
    return element("label", {}, box, name, element("small", { class: "quiet" }, group ? `group ${group}` : ""));
  }));
  showChoice();
}

async function edit(kind, name = "") {
  const tags = chosen(), answer = await act(kind, { tags, name });
  showEditor();
  say(`Done: ${state.undo.what}.`);
  byId("editor-tags").querySelector("input")?.focus();
  const isGone = tags.includes(view.tag) && ["rename", "delete"].includes(kind);
  await go(view.name, { tag: isGone ? (answer.tags[0] ?? "") : view.tag });
}

byId("edit-tags").onclick = () => {
  showEditor(shownTag());
  byId("editor-note").textContent = "";
  byId("editor").showModal();
};
for (const kind of ["group", "ungroup", "delete"]) byId(`do-${kind}`).onclick = () => edit(kind);
onSubmit("rename", () => edit("rename", byId("rename-to").value));
onSubmit("new-tag", async () => {
  const name = byId("new-name").value;
  byId("new-name").value = "";
  await startTag(name);
});
watch(showTags);
document.addEventListener("viewed", showTags);
