// Shows the tags of the photos that are dropped on the page. The export lies in the folder `model`.
import { loadTagger } from "./tagger.js";

const status = document.querySelector("#status");
const input = document.querySelector("#file");

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

status.textContent = "The model is loading.";
const loading = loadTagger("model/");
loading.then(
  (tagger) => (status.textContent = `The model knows ${tagger.classes.length} tags.`),
  (error) => (status.textContent = error.message),
);

async function show(file) {
  const photo = element("img", { src: URL.createObjectURL(file), alt: "" });
  const caption = element("figcaption", {}, file.name);
  const list = element("ul", {});
  try {
    const tags = await (await loading).tag(file);
    for (const [name, score] of tags) {
      const shown = element("data", { value: score }, score.toFixed(2));
      list.append(element("li", {}, element("span", {}, name), shown));
    }
    if (!tags.length) caption.append(" gets no tag.");
  } catch (error) {
    caption.append(`: ${error.message}`);
  }
  document.querySelector("#results").prepend(element("figure", {}, photo, caption, list));
}

// One photo at a time, since a phone has little memory.
let queue = Promise.resolve();
function take(files) {
  for (const file of files) queue = queue.then(() => show(file));
}

input.addEventListener("change", () => {
  take([...input.files]);
  input.value = "";
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  take([...event.dataTransfer.files]);
});
