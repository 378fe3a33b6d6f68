// Checking the likely wrong labels, one at a time.
const QUEUE_SHOWN = 24;
const suspectsByKey = new Map(suspects.map((suspect) => [suspectKey(suspect), suspect]));
let queue = [], place = 0, queueRoute = "";

const lastOwnDecision = () => decisions.findLastIndex((decision) => suspectsByKey.has(keyOf(...decision)));
const verdictWord = (verdict) => verdict === undefined ? "" : verdict ? "accepted" : "rejected";

function drawCard(suspect, verdict) {
  byId("suspect-picture").src = pictureOf(suspect.photo);
  byId("suspect-link").href = `#${queueRoute}/photo/${suspect.photo}`;
  byId("question").textContent = suspect.adds ? "Add this tag?" : "Remove this tag?";
  Object.assign(byId("suspect-tag"), { href: `#tag/${suspect.tag}`, textContent: suspect.tagName });
  byId("accept-text").textContent = suspect.adds ? "Yes, add it" : "Yes, remove it";
  byId("decision").textContent = verdict === undefined ? "Not decided yet." : `You ${verdictWord(verdict)} this.`;
  byId("decision").className = verdictWord(verdict) || "note";
  byId("place").textContent = `${place + 1} of ${queue.length}`;
  byId("suspect-facts").replaceChildren(...facts(suspect.photo, [suspect.tag, suspect.score]));
}

function drawQueue(standing) {
  const first = place - place % QUEUE_SHOWN;
  byId("queue").replaceChildren(...queue.slice(first, first + QUEUE_SHOWN).map((suspect, at) => {
    const word = verdictWord(standing.get(suspectKey(suspect)));
    const onclick = (event) => {
      event.preventDefault();
      moveTo(first + at);
      byId("accept").focus();
      scrollTo(0, 0);
    };
    const link = { href: `#${queueRoute}`, onclick, className: first + at === place ? "current" : "" };
    const caption = [suspect.adds ? "add " : "remove ", element("b", { dir: "auto" }, suspect.tagName), "? "];
    return thumbnail(suspect.photo, link, ...caption, element("span", { className: word }, word));
  }));
}

function moveTo(wanted) {
  const standing = verdicts(), rows = corrections().length;
  const own = suspects.map((suspect) => standing.get(suspectKey(suspect)));
  const count = (verdict) => own.filter((each) => each === verdict).length;
  place = Math.max(0, Math.min(wanted, queue.length - 1));
  byId("card").hidden = !queue.length;
  byId("no-suspects").hidden = Boolean(queue.length);
  if (queue.length) drawCard(queue[place], standing.get(suspectKey(queue[place])));
  drawQueue(standing);
  byId("tally").textContent = `${count(true)} accepted, ${count(false)} rejected, ${count(undefined)} left. The file has ${counted(rows, "correction")}.`;
  byId("undo").setAttribute("aria-disabled", lastOwnDecision() < 0);
}

const redrawLabels = () => byId("labels-view").hidden || moveTo(place);

function nextUndecided(from) {
  const standing = verdicts();
  return queue.findIndex((suspect, at) => at >= from && !standing.has(suspectKey(suspect)));
}

function decide(accepted) {
  if (!queue.length) return;
  const { name, tagName, adds } = queue[place];
  changeDecisions((all) => all.push([name, tagName, adds, accepted]));
  const next = nextUndecided(place + 1);
  moveTo(next < 0 ? place + 1 : next);
}

function undo() {
  const undone = changeDecisions((all) => lastOwnDecision() < 0 ? null : all.splice(lastOwnDecision(), 1)[0]);
  if (!undone) return;
  const suspect = suspectsByKey.get(keyOf(...undone));
  if (!queue.includes(suspect)) {  // It was decided outside this list.
    byId("kind").value = "";
    location.hash = "labels";
    showLabels();
  }
  moveTo(queue.indexOf(suspect));
}

function showLabels(tag, isOtherKind = false) {
  const route = tag ? `labels/${tag.index}` : "labels", isNew = isOtherKind || route !== queueRoute;
  if (route !== queueRoute) byId("kind").value = "";
  const kind = byId("kind").value;
  readDecisions();
  queueRoute = route;
  queue = suspects.filter((suspect) => (!tag || suspect.tag === tag.index) && (!kind || suspect.adds === Number(kind)));
  byId("labels-of").textContent = tag ? `of “${tag.name}”` : "";
  moveTo(isNew ? nextUndecided(0) : place);
}

const actions = {
  accept: () => decide(true), reject: () => decide(false), undo, download,
  back: () => moveTo(place - 1), forward: () => moveTo(place + 1),
  forget() {
    if (confirm("Forget all decisions, those of earlier reports too?")) changeDecisions((all) => all.splice(0));
    moveTo(0);
  },
};
const KEYS = { y: "accept", n: "reject", u: "undo", arrowleft: "back", arrowright: "forward" };
for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
byId("kind").onchange = () => showLabels(tags[queueRoute.split("/")[1]], true);
addEventListener("keydown", (event) => {
  const id = KEYS[event.key.toLowerCase()], isModified = event.ctrlKey || event.metaKey || event.altKey;
  if (!id || isModified || event.target.matches?.("input") || (event.target === byId("kind") && event.key.startsWith("Arrow"))) return;
  if (byId("labels-view").hidden || byId("viewer").open) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) actions[id]();
});
addEventListener("storage", () => { readDecisions(); moveTo(place); });
