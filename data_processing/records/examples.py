"""The record layouts, as NumPy sees them. `pipeline/parsing.py` is their TensorFlow twin."""

import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from polytag.data_processing.records import tfds_labels, tfrecord
from polytag.data_processing.records.labels import POSITIVE_FROM, UNKNOWN
from polytag.support.limits import MAX_CLASSES

POLYTAG, MLIMAGES, SINGLE, RAW = "polytag", "mlimages", "mlimages_single", "raw"
# The beginning of the layouts in `tfds_labels`.
TFDS = "tfds:"


@dataclass
class Record:
    """An encoded image and its labels. A class missing from `labels` has the value `unlisted`."""

    name: str
    image: bytes
    height: int = 0
    width: int = 0
    labels: dict[int, float] = field(default_factory=dict)
    unlisted: float = 0.0
    index: int = -1
    group: str = ""  # Its values in `--group_column`, with a NUL between them.
    taken: int = 0  # The time of capture, if conversion has stripped it from the image.

    def dense(self, class_num: int) -> np.ndarray:
        values = np.full(class_num, self.unlisted, "<f4")
        values[list(self.labels)] = list(self.labels.values())
        return values

    def positives(self) -> list[int]:
        return [index for index, value in self.labels.items() if value >= POSITIVE_FROM]


def encode(record: Record, layout: str, class_num: int) -> bytes:
    features: dict[str, tuple[str, Any]] = {
        "image": ("bytes", [record.image]),
        "name": ("bytes", [record.name.encode(errors="backslashreplace")]),
        "height": ("ints", [record.height]),
        "width": ("ints", [record.width]),
    }
    if layout == MLIMAGES:
        features["label"] = ("bytes", [record.dense(class_num).tobytes()])
    else:
        ids = sorted(index for index, value in record.labels.items() if value != record.unlisted)
        features["label_ids"] = ("ints", ids)
        features["label_values"] = ("floats", [record.labels[index] for index in ids])
        features["unlisted"] = ("ints", [int(record.unlisted)])
        features["index"] = ("ints", [record.index])
        if record.group:
            features["group"] = ("bytes", [record.group.encode(errors="backslashreplace")])
        if record.taken:
            features["taken"] = ("ints", [record.taken])
    return tfrecord.serialize(features)


def detect_layout(payload: bytes) -> tuple[str, int]:
    """Returns the layout, and the number of classes where a record shows it (else 0)."""
    features = tfrecord.deserialize(payload)
    label = features.get("label")
    if "image" in features and "label_ids" in features:
        return POLYTAG, 0
    if "image_raw" in features and label:
        return RAW, 0
    if "image" in features and label:
        return (MLIMAGES, len(label[0]) // 4) if isinstance(label[0], bytes) else (SINGLE, 0)
    raise ValueError(f"unknown record layout, with the features {sorted(features)}")


def png_bytes(pixels: np.ndarray) -> bytes:
    """Losslessly encodes uint8 pixels of shape [height, width, channels]."""
    buffer = io.BytesIO()
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    picture.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _labels(features: dict[str, list[Any]], layout: str, class_num: int) -> dict[int, float]:
    if layout == POLYTAG:
        return dict(zip(features["label_ids"], features["label_values"], strict=True))
    if layout == MLIMAGES:
        dense = np.frombuffer(features["label"][0], "<f4")
        if class_num and len(dense) != class_num:
            raise ValueError(f"the record has {len(dense)} classes and others have {class_num}")
        return {int(index): float(dense[index]) for index in np.flatnonzero(dense)}
    return tfds_labels.labels_in(features, layout, UNKNOWN)


def decode(payload: bytes, layout: str, class_num: int = 0) -> Record:
    """Raises ValueError if the payload is not a sound record of this layout."""
    features = tfrecord.deserialize(payload)

    def first(key: str, default: Any) -> Any:
        return (features.get(key) or [default])[0]

    try:
        height, width = first("height", 0), first("width", 0)
        if layout == RAW:
            pixels = np.frombuffer(features["image_raw"][0], np.uint8)
            image = png_bytes(pixels.reshape(height, width, features["depth"][0]))
        else:
            image = features["image"][0]
        labels = _labels(features, layout, class_num)
        for index, value in labels.items():
            if not 0 <= index < (class_num or MAX_CLASSES):
                raise ValueError(f"class index {index} is out of range")
            if not (0 <= value <= 1 or value == UNKNOWN):
                raise ValueError(f"class {index} has the label {value}; use 0 to 1, or -1")
        name = first("name", first("image/filename", b"")).decode(errors="replace")
        group = first("group", b"").decode(errors="replace") if layout == POLYTAG else ""
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"the record is not in the {layout} layout ({error})") from None
    unlabelled = layout != MLIMAGES and features.get("label") == [-1]
    unlabelled |= tfds_labels.key_and_form(layout)[1] in tfds_labels.OPEN_ENDED
    unlisted = UNKNOWN if unlabelled else float(first("unlisted", 0))
    taken = first("taken", 0) if layout == POLYTAG else 0
    return Record(name, image, height, width, labels, unlisted, first("index", -1), group, taken)
