// The address says what is shown, so that the back button and bookmarks work:
// #overview, #tag/N, #photos, #labels or #labels/N, and after any of them /photo/N.
const left = new Map();  // For each view that was left: where it was scrolled to, and its focus.
let shownRoute = null, openedHere = false;

function showView(route) {
  const [name, index] = route.split("/"), tag = /^\d+$/.test(index) ? tags[index] : undefined;
  const kind = name === "labels" || name === "photos" || (name === "tag" && tag) ? name : "overview", view = byId(`${kind}-view`);
  const before = left.get(route), isFirst = shownRoute === null;
  left.set(shownRoute, { top: scrollY, focus: document.activeElement });
  shownRoute = route;
  for (const section of view.parentNode.children) section.hidden = section !== view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${kind}` ? "page" : null;
  if (kind === "tag") showTag(tag);
  if (kind === "labels") showLabels(tag);
  readDecisions();
  drawFound();
  if (!isFirst) (view.contains(before?.focus ?? null) ? before.focus : view.querySelector("h2")).focus({ preventScroll: true });
  scrollTo(0, before?.top ?? 0);
}

function scoreShownFor(photo) {
  if (!byId("labels-view").hidden && queue[place]?.photo === photo) return [queue[place].tag, queue[place].score];
  const tag = byId("tag-view").hidden ? undefined : tags[shownRoute.split("/")[1]];
  const cell = tag && pairs([...tag.falsePositives, ...tag.misses]).find(([each]) => each === photo);
  return cell && [tag.index, cell[1]];
}

function follow() {
  const [path, photo] = location.hash.slice(1).split("/photo/"), route = path || "overview";
  const hasPhoto = /^\d+$/.test(photo) && photo < data.photos.length;
  if (!hasPhoto) byId("viewer").close();
  openedHere = route === shownRoute;
  if (!openedHere) showView(route);
  if (hasPhoto) showPhoto(Number(photo), scoreShownFor(Number(photo)));
}

function closePhoto(event) {
  event.preventDefault();
  if (openedHere) history.back();
  else location.replace(`#${shownRoute}`);
}

// Another photo takes this one's place, so that closing it still leaves the viewer.
function replacePhoto(address) {
  const wasOpenedHere = openedHere;
  history.replaceState(null, "", address);
  follow();
  openedHere = wasOpenedHere;
}

history.scrollRestoration = "manual";
byId("close").onclick = byId("viewer").oncancel = closePhoto;
byId("viewer").onclick = (event) => { if (event.target === byId("viewer")) closePhoto(event); };
addEventListener("hashchange", follow);
follow();
