// Pictures, what is known of a photo, and the viewer.
let pictures;  // Split only when one is needed, so that the page opens at once.
let redrawViewer = () => {};

function pictureOf(photo) {
  pictures ??= byId("pictures").textContent.split("\n");
  const picture = pictures[photo]?.split(" ")[1];  // The next page knows it by the key before that.
  return picture ? `data:image/webp;base64,${picture}` : "";
}

function thumbnail(photo, link, ...caption) {
  const src = pictureOf(photo);
  const picture = src ? element("img", { src, alt: "" }) : element("span", { className: "blank note" }, "no picture");
  return element("a", link, picture, ...caption, element("br"), note(data.photos[photo][0]));
}

// `about` is the [tag, score] that the photo is shown for, which may be in neither of its lists.
function facts(photo, about) {
  const [name, split, count, labels, best, unknown] = data.photos[photo];
  const labelled = new Map(pairs(labels)), others = new Map(pairs(best));
  if (about) others.set(...about);
  const said = (tag) => labelled.has(tag) ? "yes" : unknown.includes(tag) ? "unknown" : count > labelled.size ? "" : "no";
  const row = ([tag, score]) => element("tr", {},
    element("td", {}, tagLink(tag)),
    element("td", {}, said(tag), ...fixNote(name, tag, said(tag))),
    element("td", {}, score === null ? "" : score.toFixed(3)),
    element("td", {}, tags[tag].threshold?.toFixed(3) ?? "best"),
    element("td", {}, fixButton(name, tag, said(tag))));
  const fixed = [...fixesOf(name).keys()].map((tag) => [tag, null]);
  const rows = [...new Map([...fixed, ...others, ...labelled])].sort((a, b) => b[1] - a[1]);
  const head = ["Tag", "Labelled", "Score", "Threshold", "Fix"].map((title) => element("th", {}, title));
  return [
    element("p", { className: "name" }, element("b", { dir: "auto" }, name), " ", note(data.splits[split])),
    element("table", { className: "facts" }, element("tr", {}, ...head), ...rows.map(row)),
    note(count > labelled.size ? `${labelled.size} of its ${count} labels are shown.` : count ? "" : "It has no labels."),
    tagAdder(name),
  ];
}

function showPhoto(photo, about) {
  const src = pictureOf(photo);
  if (src) byId("viewer-picture").src = src;
  byId("viewer-picture").hidden = !src;
  byId("viewer-missing").hidden = Boolean(src);
  redrawViewer = () => byId("viewer-facts").replaceChildren(...facts(photo, about));
  byId("viewer-reasons").replaceChildren(...mapButtons(photo), ...similarPhotos(photo));
  readDecisions();
  redrawViewer();
  if (!byId("viewer").open) byId("viewer").showModal();
}
