// The page's data, and helpers. Names reach the document only as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const pairs = (flat) => Array.from({ length: flat.length / 2 }, (_, at) => flat.slice(2 * at, 2 * at + 2));
const tags = data.tags.map(
  ([name, training, support, hits, given, ap, threshold, curve, falsePositives, misses, confusions], index) => ({
    index, name, training, support, hits, given, ap, threshold, curve, falsePositives, misses, confusions,
    precision: given && data.hasPrecision ? hits / given : null,
    recall: support ? hits / support : null,
  }));
const suspects = data.suspects.map(([photo, tag, score, adds]) => (
  { photo, tag, score, adds, name: data.photos[photo][0], tagName: tags[tag].name }));

function element(kind, properties, ...children) {
  const made = Object.assign(document.createElement(kind), properties);
  made.append(...children);
  return made;
}

const note = (...children) => element("span", { className: "note" }, ...children);
const tagLink = (index) => element("a", { href: `#tag/${index}`, dir: "auto" }, tags[index].name);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const folded = (text) => text.normalize("NFC").trim().toLowerCase();
