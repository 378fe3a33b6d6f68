// The header and the notices: progress, failures, saving a version, and downloading the labels.

import { byId, counted, element, say, sentence } from "./dom.js";
import { ask, refresh, request, state, watch } from "./server.js";

const isSaving = (then) => then.progress.some(({ what }) => what === "Saving");

function progressLine({ what, done, total }) {
  const bar = element("progress", total ? { value: done, max: total } : {});
  return element("p", {}, bar, total ? `${what}: ${done.toLocaleString("en")} of ${total.toLocaleString("en")}` : `${what}…`);
}

function changed(before, key) {
  return JSON.stringify(before?.[key]) !== JSON.stringify(state[key]);
}

watch((before) => {
  const { version, unsaved, undo, unreadable, failures } = state;
  document.title = `polytag: ${state.folder}`;
  if (changed(before, "progress")) byId("progress").replaceChildren(...state.progress.map(progressLine));
  if (changed(before, "failures")) {
    const lines = Object.entries(failures).map(([what, cause]) => sentence(`${what} failed: ${cause}`));
    byId("failures").replaceChildren(...lines.map((line) => element("p", { class: "bad" }, line)));
  }
  if (changed(before, "unreadable")) {
    byId("unreadable").hidden = !unreadable.count;
    byId("unreadable").firstChild.textContent = `${counted(unreadable.count, "file")} cannot be shown`;
    byId("unreadable").lastChild.replaceChildren(...unreadable.some.map(([name, cause]) => element("li", {}, `${name}: ${cause}`)));
  }
  byId("undo").disabled = !undo;
  byId("undo").title = undo ? `Undo ${undo.what} (U)` : "";
  byId("save").disabled = isSaving(state) || !state.tags.some(({ yes }) => yes) || (version > 0 && !unsaved);
  const model = !version ? "" : unsaved ? ` Version ${version} lacks ${counted(unsaved, "step")}.` : ` Version ${version} has them all.`;
  byId("saved").textContent = state.tags.length ? `Labels are on the disk.${model}` : "";
  if (before && isSaving(before) && !isSaving(state) && !failures.Saving) {
    say(`Version ${version} is saved. Tag photos with: polytag predict --model_dir ${state.folder}`);
  }
});

byId("save").onclick = async () => {
  await ask("save");
  await refresh();
};
byId("download").onclick = async () => {
  const href = URL.createObjectURL(await (await request("labels.csv")).blob());
  element("a", { href, download: "labels.csv" }).click();
};
