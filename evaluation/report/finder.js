// Finding a photo by a part of its name.
const FOUND_SHOWN = 48;
let photosByName;

function drawFound() {
  if (byId("photos-view").hidden) return;
  photosByName ??= data.photos.map(([name], photo) => [folded(name), photo]).sort(([a], [b]) => alphabet.compare(a, b));
  const query = folded(byId("find").value).replaceAll("\\", "/"), rows = corrections(), fixed = new Set(rows.map(([name]) => name));
  const isFixed = (photo) => fixed.has(data.photos[photo][0]);
  const found = photosByName.filter(([name, photo]) => name.includes(query) && (!byId("only-fixed").checked || isFixed(photo)));
  const isExact = ([name]) => `/${name}`.endsWith(`/${query}`);
  const shown = [...found.filter(isExact), ...found.filter((each) => !isExact(each))].slice(0, FOUND_SHOWN);
  byId("found").replaceChildren(...shown.map(([, photo]) =>
    thumbnail(photo, { href: `#photos/photo/${photo}` }, element("span", { className: "accepted" }, isFixed(photo) ? "corrected" : ""))));
  byId("found-count").textContent = [
    !found.length ? "No photo matches." : found.length > shown.length ? `The first ${shown.length} of ${counted(found.length, "photo")}.` : `${counted(found.length, "photo")}.`,
    data.photos.length < data.allPhotos ? `This page lists ${data.photos.length.toLocaleString("en")} of the ${counted(data.allPhotos, "photo")}.` : "",
    `The download has ${counted(rows.length, "correction")}.`,
  ].join(" ");
}

byId("find").oninput = byId("only-fixed").onchange = drawFound;
byId("download-fixes").onclick = download;
