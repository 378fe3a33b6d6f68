"""The files of an export, and polytag.json, which holds its description."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.images.pixel_range import stored_pixel_range
from polytag.data_processing.images.preprocessing import CHOICES, Preprocessing
from polytag.data_processing.records.labels import check_groups, is_hierarchy
from polytag.evaluation.operating_point import stored_target
from polytag.support.errors import DamagedError
from polytag.support.json_formats import Added, JsonFormat, misfit
from polytag.tagger.model.description import DEFAULT_TAGS, Classes, Description

DESCRIPTION, CARD, KERAS_FILE = "polytag.json", "MODEL_CARD.md", "model.keras"
PIXELS, OUTPUTS = "pixels", ("scores", "features")
# Those of a network that is all integers. In eight bits, most tags' scores would be 0 alike.
INTEGER_OUTPUTS = ("logits", "features")
ONNX_WEIGHTS, FAMILIARITY = "model.onnx.data", "familiarity.npz"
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
    version=4,
    schema={"classes": [str], "thresholds": (list, type(None)), "preprocessing": dict},
    added={
        "files": Added(3, dict, dict.fromkeys(FILES["savedmodel"], "")),  # Without digests.
        "format": Added(3, str, "savedmodel"),
        "scores": Added(3, str, "sigmoid"),
    },
)
_PREPROCESSING = {"size": int, "channels": int, "resize": str, "interpolation": str, "shrink": str}
_PREPROCESSING |= {"colour_profiles": bool}
_OF_VERSION_1 = {"interpolation": "bilinear", "shrink": "jpeg"}


def as_content(description: Description) -> dict[str, Any]:
    images = dict(vars(description.preprocessing))
    images |= {"pixel_range": list(description.pixel_range)} if description.pixel_range else {}
    thresholds = None if description.top_k else description.thresholds
    offsets = description.ranking_offsets
    content = {
        "scores": "softmax" if description.softmax else "sigmoid",
        "preprocessing": images,
        "classes": description.classes.names,
        "thresholds": None if thresholds is None else thresholds.tolist(),
        "top_k": description.top_k or None,
        "ranking_offsets": None if offsets is None else offsets.tolist(),
    }
    structure = description.tag_structure
    content |= {"one_of": structure.one_of} if structure.one_of else {}
    content |= {"parents": structure.parents} if structure.parents else {}
    content |= {"target": description.target._asdict()} if description.target else {}
    return content | ({"renumbered": True} if description.classes.renumbered else {})


def _per_class(content: Mapping[str, Any], key: str) -> np.ndarray | None:
    if (values := content.get(key)) is None:
        return None
    if misfit(values, [float]) or len(values) != len(content["classes"]):
        raise ValueError(f"{key} is not a number for each class")
    return np.array(values, np.float32)


def _classes(content: Mapping[str, Any]) -> Classes:
    names, parents = content["classes"], content.get("parents", [])
    check_groups(one_of := content.get("one_of", []), len(names))
    if parents != [] and not is_hierarchy(parents, len(names)):
        raise ValueError("parents is not a hierarchy of its classes")
    classes = Classes(names, names != Classes.unnamed(len(names)).names, parents, one_of=one_of)
    classes.renumbered, classes.implies_parents = bool(content.get("renumbered")), bool(parents)
    return classes


def _described(content: Mapping[str, Any]) -> Description:
    images = (_OF_VERSION_1 if content["format_version"] == 1 else {}) | content["preprocessing"]
    images |= {"colour_profiles": False} if content["format_version"] < 4 else {}
    top_k = content.get("top_k") or 0
    if cause := misfit(images, _PREPROCESSING, "preprocessing") or misfit(top_k, int, "top_k"):
        raise ValueError(cause)
    for name, choices in CHOICES.items():
        if images[name] not in choices:
            raise ValueError(f"{name} cannot be {images[name]!r}")
    thresholds = _per_class(content, "thresholds")
    return Description(
        classes=_classes(content),
        preprocessing=Preprocessing(**{name: images[name] for name in _PREPROCESSING}),
        pixel_range=stored_pixel_range(content),
        softmax=content["scores"] == "softmax",
        thresholds=thresholds,
        target=stored_target(content),
        top_k=top_k or (DEFAULT_TAGS if thresholds is None else 0),
        ranking_offsets=_per_class(content, "ranking_offsets"),
    )


def described(content: Mapping[str, Any], path: Path) -> Description:
    """Takes the content of the polytag.json at `path`."""
    try:
        return _described(content)
    except ValueError as error:
        raise DamagedError(path, error) from None
