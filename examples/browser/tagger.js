// Opens an ONNX export of polytag with ONNX Runtime Web, as its polytag.json describes it.
import { preprocess } from "./preprocessing.js";
import { chooseTags } from "./tags.js";

const RUNTIME = "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
const FORMAT_VERSION = 4; // The newest polytag.json that this code knows.

async function fetched(address) {
  const response = await fetch(address);
  if (!response.ok) {
    throw new Error(`${address} is missing. Make it with: polytag export --format onnx`);
  }
  return response;
}

// `folder` is the export's address, with a slash at its end.
export async function loadTagger(folder) {
  const about = await (await fetched(`${folder}polytag.json`)).json();
  if (about.format !== "onnx") {
    throw new Error(`${folder} holds no ONNX export. Export with --format onnx.`);
  }
  if (about.format_version > FORMAT_VERSION) {
    throw new Error(`${folder}polytag.json is newer than this page.`);
  }
  const ort = await import(RUNTIME).catch(() => {
    throw new Error("ONNX Runtime Web is missing. Run `npm install` in this page's folder.");
  });
  const network = await (await fetched(`${folder}model.onnx`)).arrayBuffer();
  const session = await ort.InferenceSession.create(network);
  const { size, channels } = about.preprocessing;

  // Takes a file or a blob. Returns a score for each of the classes.
  async function scores(file) {
    const pixels = await preprocess(file, about.preprocessing);
    const input = new ort.Tensor("uint8", pixels, [1, size, size, channels]);
    return (await session.run({ pixels: input }, ["scores"])).scores.data;
  }

  // Returns pairs of a tag and its score, best first, as `polytag predict` lists them.
  async function tag(file) {
    const found = await scores(file);
    return chooseTags(found, about).map((index) => [about.classes[index], found[index]]);
  }

  return { classes: about.classes, scores, tag };
}
