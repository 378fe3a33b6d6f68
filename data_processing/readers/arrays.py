"""An array of images, with integer or multi-hot labels: `.npz` or from Python."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytag.data_processing.images.pixel_range import PixelRange, scaled
from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.class_lists import ClassList, Tag
from polytag.data_processing.records.examples import png_bytes
from polytag.data_processing.records.labels import UNKNOWN
from polytag.support.errors import UserError
from polytag.support.limits import MAX_CLASSES

_KEYS = (("images", "labels"), ("image", "label"), ("x", "y"), ("X", "y"), ("arr_0", "arr_1"))


def _as_bytes(
    pixels: np.ndarray, scale: float, chosen: PixelRange | None, where: str
) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if chosen:
        return scaled(pixels, chosen)
    values = pixels.astype(np.float64) * scale
    rounded = values.round()
    if not (np.abs(values - rounded) < 1e-3).all() or rounded.min() < 0 or rounded.max() > 255:
        raise UserError(
            f"{where}: these {pixels.dtype} pixels do not fit 8 bits without loss; "
            "convert them to uint8, or give --pixel_range"
        )
    return rounded.astype(np.uint8)


@dataclass
class ArrayReader(Reader):
    arrays: Mapping[str, Any] | None = None  # In place of the file.
    holds_images = True

    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        return probe.path.suffix.lower() == ".npz" and not probe.path.is_dir()

    def _pick(self, arrays: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        split = self.options.split
        named = [(f"x_{split}", f"y_{split}"), (f"{split}_images", f"{split}_labels")]
        for images, labels in (*_KEYS, *named):
            if images in arrays and labels in arrays:
                names = np.asarray(arrays.get("classes", [])).tolist()
                self.classes = ClassList([str(name) for name in names]) if names else None
                return np.asarray(arrays[images]), np.asarray(arrays[labels])
        raise UserError(
            f"{self.path} needs the arrays `images` and `labels`, or x_NAME and y_NAME with "
            f"--split=NAME; it has {', '.join(arrays)}"
        )

    def _load(self) -> tuple[np.ndarray, np.ndarray]:
        if self.arrays is not None:
            return self._pick(self.arrays)
        try:
            with np.load(self.path, allow_pickle=False) as arrays:
                return self._pick(arrays)
        except UserError:
            raise
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{self.path} is not a usable .npz file: {error}") from None

    def _check(self, images: np.ndarray, labels: np.ndarray) -> None:
        if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
            raise UserError(f"{self.path}: images must be N x H x W x (1 or 3), not {images.shape}")
        if labels.ndim not in (1, 2) or len(labels) != len(images):
            raise UserError(
                f"{self.path}: {len(images)} images, but labels of shape {labels.shape}"
            )
        if images.dtype.kind not in "buif" or labels.dtype.kind not in "buif":
            raise UserError(f"{self.path}: images and labels must be numbers")
        if labels.ndim == 1:
            sound = (labels >= 0) & (labels < MAX_CLASSES) & (labels == labels // 1)
            rule = f"a class index from 0, below the limit of {MAX_CLASSES:,}"
        else:
            sound = (((labels >= 0) & (labels <= 1)) | (labels == UNKNOWN)).all(1)
            rule = "values from 0 to 1, or -1 for unknown"
        if not sound.all():
            raise UserError(f"{self.path}, image {np.argmin(sound)}: labels must be {rule}")

    def entries(self) -> Iterator[Entry]:
        images, labels = self._load()
        images = images[..., None] if images.ndim == 3 else images
        if labels.ndim == 2 and labels.shape[1] == 1 and labels.dtype.kind in "ui":
            labels = labels[:, 0]
        labels = labels.astype(np.uint8) if labels.dtype == bool else labels
        self._check(images, labels)
        self.single_label = labels.ndim == 1
        if not self.single_label:
            stated = self.options.classes or self.classes
            self.classes = self.classes or ClassList.of_size(labels.shape[1])
            if stated and len(stated.names) != labels.shape[1]:
                raise UserError(
                    f"{self.path} has {labels.shape[1]} label columns for "
                    f"{len(stated.names)} classes"
                )
        scale = 255 if images.dtype.kind in "bf" and images.max() <= 1 else 1
        for index, (pixels, row) in enumerate(zip(images, labels, strict=True)):
            where = f"{self.path}, image {index}"
            found: list[tuple[Tag, float]] = (
                [(int(row), 1.0)]
                if self.single_label
                else [(int(at), float(row[at])) for at in np.flatnonzero(row)]
            )
            stored = _as_bytes(pixels, scale, self.options.pixel_range, where)
            yield Entry(str(index), found, where, data=png_bytes(stored))
