// Turns a photo into the network's input, by the `preprocessing` of polytag.json.
// A canvas only decodes here. Its own resizing differs between browsers, and so would the scores.

const CROP = 0.8;
const CENTER = 224 / 256;
const GREY = [0.299, 0.587, 0.114];
const BAND_ROWS = 256; // A phone refuses a canvas of a whole large photo.

const sinc = (x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);
const cubic = (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((-0.5 * x + 2.5) * x - 4) * x + 2);
const KERNELS = {
  bicubic: { radius: 2, weight: cubic },
  lanczos3: { radius: 3, weight: (x) => sinc(x) * sinc(x / 3) },
};

// Sizes are float32, round half to even, and are at least 1.
function side(value) {
  const rounded = Math.round((value = Math.fround(value)));
  return Math.max(1, rounded - (rounded - value === 0.5 ? rounded % 2 : 0));
}

function centralPart({ width, height }, resize) {
  let [across, down] = [width, height];
  if (resize === "crop") [across, down] = [width, height].map((n) => side(n * Math.fround(CROP)));
  if (resize === "center") across = down = side(Math.min(width, height) * CENTER);
  return { left: (width - across) >> 1, top: (height - down) >> 1, width: across, height: down };
}

// Returns the part over white, with each block of `ratio` by `ratio` pixels as its mean.
// A browser cannot have its JPEG decoder shrink, so this stands in for `shrink: "jpeg"` too.
function shrunk(bitmap, part, ratio, channels) {
  const [width, height] = [part.width, part.height].map((n) => Math.floor(n / ratio));
  const sums = new Uint16Array(width * height * 3);
  const band = new OffscreenCanvas(width * ratio, BAND_ROWS);
  const context = band.getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  for (let start = 0; start < height * ratio; start += BAND_ROWS) {
    const rows = Math.min(BAND_ROWS, height * ratio - start);
    context.fillRect(0, 0, band.width, rows);
    context.drawImage(bitmap, -part.left, -part.top - start);
    const rgba = context.getImageData(0, 0, band.width, rows).data;
    for (let y = 0, from = 0; y < rows; y++) {
      const row = Math.floor((start + y) / ratio) * width;
      for (let x = 0; x < band.width; x++, from += 4) {
        const to = 3 * (row + Math.floor(x / ratio));
        for (let channel = 0; channel < 3; channel++) sums[to + channel] += rgba[from + channel];
      }
    }
  }
  const rgb = sums.map((sum) => sum / ratio ** 2 + 0.5);
  if (channels === 3) return { values: rgb, width, height };
  const luma = (at) => GREY.reduce((sum, weight, channel) => sum + weight * rgb[at + channel], 0.5);
  return { values: new Uint8Array(width * height).map((_, at) => luma(3 * at)), width, height };
}

// Returns the pairs of an old pixel and its weight that make up one new pixel.
function taps(index, old, wanted, interpolation) {
  const step = old / wanted;
  const centre = (index + 0.5) * step;
  if (interpolation === "nearest") return [[Math.floor(centre), 1]];
  if (interpolation === "bilinear") {
    const before = Math.floor(centre - 0.5);
    const share = centre - 0.5 - before;
    return [[Math.max(before, 0), 1 - share], [Math.min(before + 1, old - 1), share]];
  }
  const { radius, weight } = KERNELS[interpolation];
  const reach = Math.max(step, 1);
  const found = [];
  for (let at = Math.max(0, Math.floor(centre - radius * reach)); at < old; at++) {
    const distance = (at + 0.5 - centre) / reach;
    if (distance >= radius) break;
    if (distance > -radius) found.push([at, weight(Math.abs(distance))]);
  }
  const total = found.reduce((sum, pair) => sum + pair[1], 0);
  return found.map(([at, own]) => [at, own / total]);
}

// Resizes the picture's height, and swaps rows with columns. Twice, that resizes both sides.
function resizedAndSwapped({ values, width, height }, wanted, { interpolation, channels }) {
  const result = new Float32Array(width * wanted * channels);
  for (let y = 0; y < wanted; y++) {
    for (const [row, weight] of taps(y, height, wanted, interpolation)) {
      for (let x = 0; x < width; x++) {
        const from = (row * width + x) * channels;
        const to = (x * wanted + y) * channels;
        for (let at = 0; at < channels; at++) result[to + at] += weight * values[from + at];
      }
    }
  }
  return { values: result, width: wanted, height: width };
}

// Takes a file or a blob. Returns bytes in the order [size, size, channels].
export async function preprocess(file, settings) {
  const { size, channels, resize } = settings;
  const appliesProfiles = settings.colour_profiles && channels === 3;
  const bitmap = await createImageBitmap(file, {
    imageOrientation: "from-image",
    colorSpaceConversion: appliesProfiles ? "default" : "none",
  }).catch(() => {
    throw new Error("this browser cannot read it as a picture");
  });
  const part = centralPart(bitmap, resize);
  const ratio = [8, 4, 2].find((each) => Math.min(part.width, part.height) >= each * size) ?? 1;
  const small = shrunk(bitmap, part, ratio, channels);
  bitmap.close();

  const longer = Math.max(small.width, small.height);
  const sides = [small.width, small.height];
  const [width, height] = sides.map((n) => (resize === "pad" ? side((n * size) / longer) : size));
  const inner = resizedAndSwapped(resizedAndSwapped(small, height, settings), width, settings);
  const square = new Uint8Array(size * size * channels);
  const [left, top] = [(size - width) >> 1, (size - height) >> 1];
  for (let y = 0; y < height; y++) {
    const row = inner.values.subarray(y * width * channels, (y + 1) * width * channels);
    const rounded = row.map((value) => Math.min(255, Math.max(0, value)) + 0.5);
    square.set(rounded, ((top + y) * size + left) * channels);
  }
  return square;
}
