"use strict";
const [drop, input, photo, status, list] = ["drop", "file", "photo", "status", "tags"].map(
  (id) => document.getElementById(id));
let newest = null;  // An answer for an earlier photo may come later.

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function show(message, tags = [], failed = false) {
  status.textContent = message;
  status.classList.toggle("failed", failed);
  list.replaceChildren(...tags.map(([name, score]) => {
    const row = element("li", ""), bar = element("div", "bar");
    bar.style.setProperty("--score", `${100 * score}%`);
    const digits = score < 0.01 ? score.toPrecision(2) : score.toFixed(2);
    row.append(element("bdi", "name", name), element("span", "score", digits), bar);
    return row;
  }));
}

async function tagsOf(file, query = "") {
  const response = await fetch(`tag${query}`, { method: "POST", body: file });
  const answer = await response.json().catch(() => ({ detail: `error ${response.status}` }));
  if (!response.ok) throw new Error(answer.detail);
  return Object.entries(answer.tags).sort((a, b) => b[1] - a[1]);
}

async function tag(file) {
  if (!file) return;
  newest = file;
  URL.revokeObjectURL(photo.src);
  photo.hidden = true;
  photo.src = URL.createObjectURL(file);
  show(`Tagging ${file.name}…`);
  let result;
  try {
    const tags = await tagsOf(file);
    result = tags.length ? [`${file.name}:`, tags]
      : [`${file.name}: no tag reaches its threshold. The closest:`, await tagsOf(file, "?top_k=3")];
  } catch (error) {
    const cause = error instanceof TypeError ? "the server does not answer" : error.message;
    result = [`${file.name}: ${cause}`, [], true];
  }
  if (file === newest) show(...result);
}

photo.addEventListener("load", () => { photo.hidden = false; });
input.addEventListener("change", () => {
  tag(input.files[0]);
  input.value = "";  // So that the same file can be chosen again.
});
document.addEventListener("paste", (event) => tag(event.clipboardData.files[0]));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    drop.classList.toggle("over", type === "dragover");
    if (type === "drop") tag(event.dataTransfer.files[0]);
  });
}
