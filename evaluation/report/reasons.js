// In the viewer: where a tag is in the picture, and the most similar training photos.
const SHADE = [20, 20, 70], DARKEST = 0.8;

// Returns the picture, shaded except where the map is high.
function spotlit(picture, columns, map) {
  const cells = atob(map), shade = new ImageData(columns, cells.length / columns);
  [...cells].forEach((cell, at) => shade.data.set([...SHADE, DARKEST * (255 - cell.charCodeAt(0))], 4 * at));
  const small = element("canvas", { width: shade.width, height: shade.height });
  small.getContext("2d").putImageData(shade, 0, 0);
  const canvas = element("canvas", { width: picture.naturalWidth, height: picture.naturalHeight });
  for (const layer of [picture, small]) canvas.getContext("2d").drawImage(layer, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL();
}

function mapButtons(photo) {
  if (!data.maps[photo] || !pictureOf(photo)) return [];
  const [columns, ...maps] = data.maps[photo], picture = element("img", { src: pictureOf(photo) });
  const buttons = pairs(maps).map(([tag, map]) => element("button", {
    dir: "auto", ariaPressed: "false",
    async onclick() {
      const shows = this.ariaPressed === "false";
      for (const button of buttons) button.ariaPressed = String(shows && button === this);
      await picture.decode();
      byId("viewer-picture").src = shows ? spotlit(picture, columns, map) : picture.src;
    },
  }, tags[tag].name));
  return [element("p", { className: "controls", id: "maps" }, note("Show where the model sees"), ...buttons)];
}

function similarPhotos(photo) {
  if (!data.similar[photo]?.length) return [];
  const shown = data.similar[photo].map((other) => {
    const labels = pairs(data.photos[other][3]).map(([tag]) => tags[tag].name).join(", ");
    const href = `#${shownRoute}/photo/${other}`, onclick = (event) => { event.preventDefault(); replacePhoto(href); };
    return thumbnail(other, { href, onclick }, element("bdi", {}, labels || "no tags"));
  });
  return [element("h3", {}, "Similar training photos"), element("div", { className: "gallery", id: "similar" }, ...shown)];
}
