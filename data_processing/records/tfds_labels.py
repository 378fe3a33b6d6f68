"""What the features of a TFDS data set say about its classes. `pipeline/parsing.py` follows it.

A TFDS layout is "tfds:", the key of its labels, and, after another colon, any of these forms.
"""

from collections.abc import Mapping
from typing import Any

# Open Images lists absent classes too, with confidence 0. Version 4 counts in tenths.
TENTHS, CONFIDENCES = "tenths", "confidences"
FEDERATED = "federated"  # LVIS lists some absent classes apart, and says nothing of the others.
DIFFICULT = "difficult"  # VOC also lists the classes that have an object that is not difficult.
# The further feature that each form reads.
KEYS = {
    TENTHS: "objects/confidence",
    CONFIDENCES: "objects/confidence",
    FEDERATED: "neg_category_ids",
    DIFFICULT: "labels_no_difficult",
}
OPEN_ENDED = (TENTHS, CONFIDENCES, FEDERATED)  # The classes that they do not list are unknown.
FULL_CONFIDENCE = {TENTHS: 10.0, CONFIDENCES: 1.0}


def key_and_form(layout: str) -> tuple[str, str]:
    """The other layouts that hold class indices have the key "label"."""
    _, key, form, *_ = *(layout if ":" in layout else ":label").split(":"), ""
    return key, form


def labels_in(features: Mapping[str, list[Any]], layout: str, unknown: float) -> dict[int, float]:
    key, form = key_and_form(layout)
    listed, further = features[key], features[KEYS[form]] if form else []
    if form in FULL_CONFIDENCE:  # A person's "no" overrules a machine's guess.
        pairs = sorted(zip(listed, further, strict=True), key=lambda pair: pair[1] or float("inf"))
        return {index: confidence / FULL_CONFIDENCE[form] for index, confidence in pairs}
    if form == DIFFICULT:
        return dict.fromkeys(listed, unknown) | dict.fromkeys(further, 1.0)
    return dict.fromkeys(further, 0.0) | {index: 1.0 for index in listed if index != -1}
