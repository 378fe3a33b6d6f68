"""polytag.json: all that a program must know of an export, beside its network."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from polytag.data_processing.images.pixel_range import PixelRange, stored_pixel_range
from polytag.data_processing.images.preprocessing import CHOICES, Preprocessing
from polytag.evaluation.selection import Selection
from polytag.support.errors import DamagedError
from polytag.support.json_formats import Added, JsonFormat, misfit

DESCRIPTION, CARD, KERAS_FILE = "polytag.json", "MODEL_CARD.md", "model.keras"
PIXELS, OUTPUTS = "pixels", ("scores", "features")
ONNX_WEIGHTS = "model.onnx.data"
# What each format can consist of, from the file that a runtime opens.
FILES = {
    "savedmodel": (
        "saved_model.pb",
        "fingerprint.pb",
        "variables/variables.index",
        "variables/variables.data-00000-of-00001",
        KERAS_FILE,
    ),
    "onnx": ("model.onnx", ONNX_WEIGHTS),
    "litert": ("model.tflite",),
}
FORMAT = JsonFormat(
    "an export's description",
    version=3,
    schema={"classes": [str], "thresholds": (list, type(None)), "preprocessing": dict},
    added={
        "files": Added(3, dict, dict.fromkeys(FILES["savedmodel"], "")),  # Without digests.
        "format": Added(3, str, "savedmodel"),
    },
)
_SQUARES = {"size": int, "channels": int, "resize": str, "interpolation": str, "shrink": str}


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def as_logits(scores: np.ndarray, softmax: bool) -> np.ndarray:
    inside = scores.astype(np.float64).clip(1e-300, 1 - 1e-16)
    return np.log(inside) - (0 if softmax else np.log1p(-inside))


@dataclass(frozen=True)
class Description:
    classes: list[str]
    preprocessing: Preprocessing
    pixel_range: PixelRange | None
    softmax: bool
    feature_width: int
    # An image gets the tags that reach their thresholds, or without thresholds its best `top_k`.
    thresholds: np.ndarray | None
    top_k: int
    ranking_offsets: np.ndarray | None

    def tags(
        self, scores: np.ndarray, top_k: int | None = None, threshold: float | None = None
    ) -> list[dict[str, float]]:
        """As `predict` lists them. Either argument takes the place of the model's own rule."""
        floors: Any = threshold or 0.0
        if top_k is None and threshold is None:
            top_k, floors = self.top_k, 0.0 if self.thresholds is None else self.thresholds
        offsets = 0.0 if self.ranking_offsets is None else self.ranking_offsets
        select = Selection(self.classes, top_k or 0, floors, offsets)
        return list(select(scores, as_logits(scores, self.softmax))) if len(scores) else []

    def content(self) -> dict[str, Any]:
        images = dict(vars(self.preprocessing))
        images |= {"pixel_range": list(self.pixel_range)} if self.pixel_range else {}
        return {
            "scores": "softmax" if self.softmax else "sigmoid",
            "feature_width": self.feature_width,
            "preprocessing": images,
            "classes": self.classes,
            "thresholds": None if self.thresholds is None else self.thresholds.tolist(),
            "top_k": self.top_k or None,
            "ranking_offsets": None
            if self.ranking_offsets is None
            else self.ranking_offsets.tolist(),
        }


def per_class(content: Mapping[str, Any], key: str) -> np.ndarray | None:
    if (values := content.get(key)) is None:
        return None
    if misfit(values, [float]) or len(values) != len(content["classes"]):
        raise ValueError(f"{key} is not a number for each class")
    return np.array(values, np.float32)


def _described(content: Mapping[str, Any]) -> Description:
    schema = {"scores": str, "feature_width": int, "preprocessing": _SQUARES}
    if cause := misfit(content, schema) or misfit(content.get("top_k") or 0, int, "top_k"):
        raise ValueError(cause)
    images = content["preprocessing"]
    for name, choices in CHOICES.items():
        if images[name] not in choices:
            raise ValueError(f"{name} cannot be {images[name]!r}")
    return Description(
        classes=content["classes"],
        preprocessing=Preprocessing(**{name: images[name] for name in _SQUARES}),
        pixel_range=stored_pixel_range(content),
        softmax=content["scores"] == "softmax",
        feature_width=content["feature_width"],
        thresholds=per_class(content, "thresholds"),
        top_k=content.get("top_k") or 0,
        ranking_offsets=per_class(content, "ranking_offsets"),
    )


def described(content: Mapping[str, Any], path: Path) -> Description:
    """From the content of an ONNX or LiteRT export's description, which is at `path`."""
    try:
        return _described(content)
    except ValueError as error:
        raise DamagedError(path, error) from None
