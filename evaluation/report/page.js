"use strict";
// Only one page of rows is in the document, so that any number of classes stays quick.
const PAGE = 25, SUPPORT = 2, CURVE = 7;
const COLOURS = ["#2563a8", "#c2571a", "#1d8a5a", "#9a3fb0", "#8a6d00", "#c22f55"];
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("data").textContent);
const headings = [...document.querySelectorAll("#classes th")];
let column = SUPPORT, direction = -1, page = 0, chosen = [];

function compare(a, b) {
  const x = a[column], y = b[column];
  if (x === null || y === null) return (x === null) - (y === null);
  return direction * (column === 0 ? x.localeCompare(y) : x - y);
}

function drawCurves(shown) {
  const lines = [], legend = [];
  shown.forEach((row, place) => {
    const line = document.createElementNS(byId("curves").namespaceURI, "polyline");
    const step = 360 / (row[CURVE].length - 1);
    line.setAttribute("points", row[CURVE].map((p, i) => [40 + step * i, 210 - 2 * p]).join(" "));
    line.setAttribute("stroke", COLOURS[place]);
    const label = document.createElement("span");
    label.textContent = "● " + row[0];
    label.style.color = COLOURS[place];
    lines.push(line);
    legend.push(label);
  });
  byId("lines").replaceChildren(...lines);
  byId("legend").replaceChildren(...legend);
}

function tableRow(row) {
  const line = document.createElement("tr");
  row.slice(0, CURVE).forEach((value, at) => {
    line.insertCell().textContent = value === null ? "–" : at > SUPPORT ? value.toFixed(3) : value;
  });
  line.classList.toggle("chosen", chosen.includes(row));
  line.onclick = () => {
    const others = chosen.filter((other) => other !== row);
    chosen = others.length < chosen.length ? others : [...others, row].slice(-COLOURS.length);
    draw();
  };
  return line;
}

function draw() {
  const query = byId("search").value.trim().toLowerCase();
  const found = rows.filter((row) => row[0].toLowerCase().includes(query));
  const first = page * PAGE, visible = found.slice(first, first + PAGE);
  document.querySelector("#classes tbody").replaceChildren(...visible.map(tableRow));
  byId("count").textContent = found.length
    ? `${first + 1}–${first + visible.length} of ${found.length}` : "No class matches";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE >= found.length;
  drawCurves((chosen.length ? chosen : visible).filter((row) => row[CURVE].length).slice(0, COLOURS.length));
}

function sort() {
  rows.sort(compare);
  headings.forEach((heading) => heading.removeAttribute("aria-sort"));
  headings[column].setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  page = 0;
  draw();
}

headings.forEach((heading, at) => {
  heading.onclick = () => {
    direction = at === column ? -direction : 1;
    column = at;
    sort();
  };
});
byId("search").oninput = () => { page = 0; draw(); };
byId("previous").onclick = () => { page -= 1; draw(); };
byId("next").onclick = () => { page += 1; draw(); };
sort();
