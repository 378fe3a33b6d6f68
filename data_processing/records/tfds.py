"""A prepared TensorFlow Datasets data set, read in place from its TFRecord files."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.records import examples, tfds_labels
from polytag.data_processing.records.split import Split, index_files
from polytag.support.errors import UserError
from polytag.support.process import load_tensorflow

_LABEL_KEYS = ("labels", "label", "objects/label")


class PreparedDataset:
    """`name` is a TFDS name under `data_dir` (default: TFDS's own), or a prepared folder."""

    def __init__(self, name: str, data_dir: str = "") -> None:
        load_tensorflow()
        import tensorflow_datasets as tfds  # Slow to import, and rarely needed.

        self._name = name
        try:
            if (Path(name) / "dataset_info.json").exists():
                self._info = tfds.builder_from_directory(name).info
            else:
                # `tfds.builder` would ask a cloud bucket about data sets that are not prepared.
                reader = tfds.core.read_only_builder.builder_from_files
                self._info = reader(name, data_dir=data_dir or None).info
        except (ValueError, OSError) as error:
            raise UserError(
                f"the TFDS data set {name} is not prepared in {data_dir or 'the default folder'} "
                f"({str(error).strip().splitlines()[0][:200]}); `tfds build` prepares it"
            ) from None
        if self._info.file_format and self._info.file_format.value != "tfrecord":
            raise UserError(f"prepare {name} with --file_format=tfrecord")
        self.splits = list(self._info.splits)

    def _feature(self, key: str) -> Any:
        feature = self._info.features
        try:
            for part in key.split("/"):
                feature = feature[part]
        except (KeyError, TypeError):
            return None
        return feature

    def _layout(self, key: str) -> str:
        """Its features tell a data set's form, whatever its name."""
        forms = [form for form, k in tfds_labels.KEYS.items() if self._feature(k) is not None]
        if tfds_labels.TENTHS in forms:
            kind = np.dtype(self._feature(tfds_labels.KEYS[tfds_labels.TENTHS]).np_dtype).kind
            forms.remove(tfds_labels.TENTHS if kind == "f" else tfds_labels.CONFIDENCES)
        fits = (
            form
            for form in forms
            if key == ("labels" if form == tfds_labels.DIFFICULT else "objects/label")
        )
        return examples.TFDS + ":".join([key, *itertools.islice(fits, 1)])

    def open(self, split_name: str, max_bad_records: int = 0) -> Split:
        if split_name not in self.splits:
            raise UserError(
                f"{self._name} has no split {split_name!r}, only {', '.join(self.splits)}"
            )
        key = next((k for k in _LABEL_KEYS if getattr(self._feature(k), "num_classes", None)), "")
        image = self._feature("image")
        if not key or not hasattr(image, "encoding_format"):
            raise UserError(f"{self._name} needs an `image` and one of {', '.join(_LABEL_KEYS)}")
        names = list(self._feature(key).names)
        files = [Path(path) for path in self._info.splits[split_name].filepaths]
        split = index_files(files, self._layout(key), len(names), max_bad_records)
        if not len(split):
            raise UserError(f"the split {split_name!r} of {self._name} is empty")
        split.manifest = dataclasses.replace(
            split.manifest, classes=names, named=True, channels=1 if image.shape[-1] == 1 else 3
        )
        return split
