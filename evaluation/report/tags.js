// The table of all tags, and one tag's page. Only one page of rows is in the document.
const PAGE = 25, COLUMNS = ["name", "training", "support", "ap", "precision", "recall", "threshold"];
const headings = [...document.querySelectorAll("#classes th")], sorted = [...tags];
const alphabet = new Intl.Collator(undefined, { numeric: true });
let column = COLUMNS.indexOf("support"), direction = -1, page = 0;

function compare(a, b) {
  const x = a[COLUMNS[column]], y = b[COLUMNS[column]];
  if (x === null || y === null) return (x === null) - (y === null);
  return direction * (column === 0 ? alphabet.compare(x, y) : x - y);
}

function tableRow(tag) {
  const numbers = COLUMNS.slice(1).map((key, at) => tag[key] === null ? "–" : tag[key].toFixed(at < 2 ? 0 : 3));
  const cells = [tagLink(tag.index), ...numbers].map((content) => element("td", {}, content));
  return element("tr", { onclick: (event) => { if (!event.target.href) location.hash = `tag/${tag.index}`; } }, ...cells);
}

function drawTable() {
  const query = byId("search").value.trim().toLowerCase();
  const found = sorted.filter((tag) => tag.name.toLowerCase().includes(query));
  const first = page * PAGE, visible = found.slice(first, first + PAGE);
  document.querySelector("#classes tbody").replaceChildren(...visible.map(tableRow));
  byId("count").textContent = found.length ? `${first + 1}–${first + visible.length} of ${found.length}` : "No tag matches";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE >= found.length;
}

function sortTable() {
  sorted.sort(compare);
  headings.forEach((heading) => heading.removeAttribute("aria-sort"));
  headings[column].setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  page = 0;
  drawTable();
}

function drawCurve(tag) {
  const step = 350 / (tag.curve.length - 1), isMarked = tag.recall !== null && tag.precision !== null;
  byId("line").setAttribute("points", tag.curve.map((p, at) => [50 + step * at, 210 - 2 * p]).join(" "));
  byId("mark").style.display = isMarked ? "" : "none";
  if (!isMarked) return;
  byId("mark").setAttribute("transform", `translate(${50 + 350 * tag.recall} ${210 - 200 * tag.precision})`);
  const text = byId("mark-text"), isRight = tag.recall > 0.5;
  text.textContent = tag.threshold === null ? "best of its group" : `threshold ${tag.threshold.toFixed(3)}`;
  text.setAttribute("text-anchor", isRight ? "end" : "start");
  text.setAttribute("x", isRight ? -9 : 9);
  text.setAttribute("y", tag.precision > 0.5 ? 16 : -8);
}

function drawMistakes(id, tag, flat, total) {
  const cells = pairs(flat);
  byId(id).replaceChildren(...cells.map(([photo, score]) =>
    thumbnail(photo, { href: `#tag/${tag.index}/photo/${photo}` }, `score ${score.toFixed(3)}`)));
  byId(`${id}-count`).textContent = !total ? "none" : cells.length < total ? `the worst ${cells.length} of ${total}` : total;
}

function showTag(tag) {
  const wrong = tag.given - tag.hits, doubts = suspects.filter((each) => each.tag === tag.index).length;
  const found = tag.support ? `The model finds it in ${tag.hits} of its ${counted(tag.support, "photo")}, and` : "No photo here has it. The model";
  byId("tag-name").textContent = tag.name;
  byId("tag-words").textContent = `${found} gives it to ${counted(wrong, "photo")} labelled without it.`;
  byId("tag-figures").textContent = [
    tag.ap === null ? "" : `AP ${tag.ap.toFixed(3)}.`,
    tag.threshold === null ? "It is given where it scores best in its group." : `It is given from a score of ${tag.threshold.toFixed(3)}.`,
    tag.training === null ? "" : `It has ${counted(tag.training, "training photo")}.`,
  ].join(" ");
  Object.assign(byId("tag-doubts"), { href: `#labels/${tag.index}`, hidden: !doubts, textContent: `Check ${counted(doubts, "label")} that the model contradicts` });
  const confusions = tag.confusions.map(([other, instead, reverse]) => element("li", {}, tagLink(other), " ", note([
    instead && `was given instead of it on ${counted(instead, "photo")}`,
    reverse && `was mistaken for it on ${counted(reverse, "photo")}`,
  ].filter(Boolean).join(", and "))));
  byId("confusions").replaceChildren(...confusions.length ? confusions : [element("li", {}, "No other tag.")]);
  drawCurve(tag);
  drawMistakes("false-positives", tag, tag.falsePositives, wrong);
  drawMistakes("misses", tag, tag.misses, tag.support - tag.hits);
  byId("no-room").hidden = !byId("tag-view").querySelector(".blank");
}

headings.forEach((heading, at) => {
  heading.onclick = () => {
    direction = at === column ? -direction : 1;
    column = at;
    sortTable();
  };
});
byId("search").oninput = () => { page = 0; drawTable(); };
byId("previous").onclick = () => { page -= 1; drawTable(); };
byId("next").onclick = () => { page += 1; drawTable(); };
sortTable();
