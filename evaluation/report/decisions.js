// The user's decisions, oldest first, as [name, tag, adds, accepted]. They are kept by name, so
// that they outlast the report, and read again before each change, since another tab may make some.
const STORE = `polytag-decisions-1-${data.key}`;
let decisions = [], isKept = true;

const keyOf = (name, tag, adds) => JSON.stringify([name, tag, adds]);
const suspectKey = (suspect) => keyOf(suspect.name, suspect.tagName, suspect.adds);
const verdicts = () => new Map(decisions.map((decision) => [keyOf(...decision), decision[3]]));

function withStore(use) {
  try {
    if (isKept) use(localStorage);
  } catch {
    isKept = false;
    byId("unsaved").hidden = false;
  }
}

const readDecisions = () => withStore((store) => { decisions = JSON.parse(store.getItem(STORE)) ?? []; });

function changeDecisions(change) {
  readDecisions();
  const result = change(decisions);
  withStore((store) => store.setItem(STORE, JSON.stringify(decisions)));
  return result;
}

// Rows of name, class and value. Of two accepted for one label, the later counts.
function corrections() {
  const standing = verdicts(), rows = new Map();
  for (const [name, tag, adds, accepted] of decisions) {
    if (!accepted || !standing.get(keyOf(name, tag, adds))) continue;
    rows.delete(keyOf(name, tag));  // The order settles which tag of a group counts.
    rows.set(keyOf(name, tag), [name, tag, adds]);
  }
  return [...rows.values()];
}

// An apostrophe keeps a spreadsheet from running a name as a formula; --corrections takes it off.
const csvCell = (text) => `"${(/^\s*[-=+@]/.test(text) ? `'${text}` : text).replaceAll('"', '""')}"`;

function download() {
  readDecisions();
  const lines = corrections().map(([name, tag, value]) => `${csvCell(name)},${csvCell(tag)},${value}\r\n`);
  const href = URL.createObjectURL(new Blob(["\ufeffname,class,value\r\n", ...lines], { type: "text/csv" }));
  element("a", { href, download: "corrections.csv" }).click();
}
