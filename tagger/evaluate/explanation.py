"""Draws why a photo gets its tags: where each one is, and the most similar training photos."""

import io
import textwrap
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from polytag.data_processing.images.colour_profiles import in_srgb
from polytag.data_processing.images.decoding import decode_photo
from polytag.data_processing.images.preprocessing import Photo, Preprocessing
from polytag.data_processing.sources.picture import Picture
from polytag.evaluation.report.reasons import most_similar, strengths
from polytag.settings.commands import ExplainOptions
from polytag.settings.config import Config
from polytag.support.errors import UsageError, UserError, quoted
from polytag.support.files import atomic_open
from polytag.support.ownership import Kind, beginning
from polytag.support.replacement import replacing
from polytag.tagger.inference.batches import Batches
from polytag.tagger.inference.heatmaps import heatmaps_of
from polytag.tagger.inference.opening import OpenedModel, open_model

_MAKER = "polytag explain"
_EXPLANATION = Kind("a picture of `explain`", lambda path: _MAKER.encode() in beginning(path))
_COLUMNS, _SIDE, _INCHES, _LINE = 5, 480, 2.8, 32
_SHOWN = Preprocessing(_SIDE, resize="squash")
_DARKEST = 0.8  # The opacity of the shade over what does not speak for a tag.


class Similar(NamedTuple):
    name: str
    tags: list[str]
    pixels: np.ndarray


class Explanation(NamedTuple):
    pixels: np.ndarray
    scores: dict[str, float]  # Of the tags that are shown.
    given: dict[str, float]  # The tags that `predict` lists.
    heatmaps: np.ndarray  # For `scores`.
    similar: list[Similar] | None  # None if the model's training photos are not at hand.

    def title(self, tag: str) -> str:
        return f"{self.scores[tag]:.2f}" + ("" if tag in self.given else ", not given")

    def lines(self) -> list[str]:
        lines = [f"{quoted(tag)}: {self.title(tag)}" for tag in self.scores]
        if self.similar is None:
            return [
                *lines,
                "No similar photos are shown, since the training photos are not at hand.",
            ]
        return lines + [
            f"similar: {quoted(e.name)}, labelled {quoted(e.tags, 200)}" for e in self.similar
        ]


def _pixels(photo: Photo) -> np.ndarray:
    (small := photo.pixels.copy()).thumbnail((_SIDE, _SIDE))
    return np.asarray(in_srgb(small, photo.profile).convert("RGB"))


def _similar(model: OpenedModel, feature: np.ndarray) -> list[Similar] | None:
    if not model.trained:
        return None
    from polytag.tagger.inference.training_features import training_features

    if not (found := training_features(model.trained, model.path)):
        return None
    split, names = found[0], found[0].manifest.classes
    return [
        Similar(
            record.name,
            [names[tag] for tag in record.positives()],
            _pixels(decode_photo(record.image, _SHOWN, turns=False)),
        )
        for record in split.read(most_similar(feature, found[1], _COLUMNS)[0].tolist())
    ]


def explain(model: OpenedModel, picture: Picture, tag: str = "") -> Explanation:
    about, names = model.description, model.description.classes.names
    if tag and tag not in names:
        raise UserError(f"--tag: the model has no tag {quoted(tag)}, only {quoted(names, 200)}")
    (found,) = Batches(about).predict(model.runtime, [picture])
    (given,) = about.selection()(found.scores, found.logits)
    shown = [tag] if tag else list(given)[: _COLUMNS - 1] or [names[found.scores.argmax()]]
    places = [names.index(each) for each in shown]
    return Explanation(
        _pixels(picture.load(_SHOWN, about.pixel_range)),
        dict(zip(shown, found.scores[0, places].tolist(), strict=True)),
        given,
        heatmaps_of(model, picture)[places],
        _similar(model, found.features),
    )


def _spotlit(pixels: np.ndarray, heatmap: np.ndarray) -> np.ndarray:
    """Shades the picture, except where the map is high."""
    smooth = Image.fromarray(strengths(heatmap)).resize(
        pixels.shape[1::-1], Image.Resampling.BILINEAR
    )
    shade = _DARKEST * (1 - np.asarray(smooth)[..., None] / 255)
    return (pixels * (1 - shade) + shade * np.array([20, 20, 70])).astype(np.uint8)


def _draw(axes: Any, pixels: np.ndarray, *lines: str) -> None:
    wrapped = (textwrap.fill(line, _LINE, max_lines=2, placeholder="…") for line in lines)
    axes.imshow(pixels)
    axes.set_title("\n".join(wrapped), fontsize=10, parse_math=False)


def as_png(found: Explanation, name: str) -> bytes:
    rows, columns = (2, _COLUMNS) if found.similar else (1, 1 + len(found.scores))
    figure = Figure((_INCHES * columns, (_INCHES + 0.7) * rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.axis("off")
    _draw(grid[0, 0], found.pixels, name)
    for axes, tag, heatmap in zip(grid[0, 1:], found.scores, found.heatmaps, strict=False):
        _draw(axes, _spotlit(found.pixels, heatmap), tag, found.title(tag))
        cell = np.divide(found.pixels.shape[:2], heatmap.shape)
        y, x = (np.array(np.unravel_index(heatmap.argmax(), heatmap.shape)) + 0.5) * cell
        # A ring marks the peak, since a dark part looks much the same in the shade.
        axes.plot(
            x, y, "o", markersize=26, fillstyle="none", color="orange", scalex=False, scaley=False
        )
    for axes, each in zip(grid[-1], found.similar or (), strict=False):
        _draw(axes, each.pixels, f"Similar: {each.name}", ", ".join(each.tags) or "no tags")
    with warnings.catch_warnings():  # The font lacks some scripts. The printed lines have them.
        warnings.simplefilter("ignore")
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=100, metadata={"Software": _MAKER})
    return buffer.getvalue()


def write_explanation(config: Config, options: ExplainOptions) -> Explanation:
    photo, result = Path(options.images).expanduser(), Path(options.result)
    if result.suffix.lower() != ".png":
        raise UsageError("--result is a picture, and must end in .png")
    if not photo.is_file():
        cause = "is a folder" if photo.is_dir() else "does not exist"
        raise UserError(f"--images must be one photo, and {photo} {cause}")
    with replacing({result: _EXPLANATION}, [options.images]) as paths:
        model = open_model(config.model_dir, config)
        found = explain(model, Picture(options.images, photo), options.tag)
        with atomic_open(paths[0], "wb") as stream:
            stream.write(as_png(found, photo.name))
    return found
