"use strict";
const [drop, input, results] = ["drop", "file", "results"].map((id) => document.getElementById(id));
const AT_A_TIME = 4;  // More would only fill the server's queue.
let waiting = [];

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function show(card, message, tags = [], failed = false) {
  const [, status, list] = card.children;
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

function cardOf(file) {
  const card = element("section", "card"), photo = element("img", "photo");
  Object.assign(photo, { alt: "", loading: "lazy", src: URL.createObjectURL(file) });
  photo.addEventListener("error", () => { photo.hidden = true; });  // Few browsers show HEIC.
  card.append(photo, element("p", "status", `Tagging ${file.name}…`), element("ol", "tags"));
  return card;
}

async function tag(file, card) {
  let result;
  try {
    const tags = await tagsOf(file);
    result = tags.length ? [`${file.name}:`, tags]
      : [`${file.name}: no tag reaches its threshold. The closest:`, await tagsOf(file, "?top_k=3")];
  } catch (error) {
    const cause = error instanceof TypeError ? "the server does not answer" : error.message;
    result = [`${file.name}: ${cause}`, [], true];
  }
  show(card, ...result);
}

function tagAll(files) {
  if (!files.length) return;
  for (const photo of results.querySelectorAll("img")) URL.revokeObjectURL(photo.src);
  waiting.length = 0;  // The earlier photos that have not been sent are dropped.
  const own = waiting = [...files].map((file) => [file, cardOf(file)]);
  results.replaceChildren(...own.map(([, card]) => card));
  Array.from({ length: AT_A_TIME }, async () => {
    while (own.length) await tag(...own.shift());
  });
}

input.addEventListener("change", () => {
  tagAll(input.files);
  input.value = "";  // So that the same file can be chosen again.
});
document.addEventListener("paste", (event) => tagAll(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    drop.classList.toggle("over", type === "dragover");
    if (type === "drop") tagAll(event.dataTransfer.files);
  });
}
