"""Scores a split with a fit's out-of-sample logits, for the images that have any.

On its own training images the kernel head only repeats their labels.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from polytag.data_processing.records.split import Split
from polytag.evaluation.figures import FIT, SETTINGS
from polytag.evaluation.matching import label_batches
from polytag.settings.config import Config
from polytag.support.console import log
from polytag.tagger.evaluate.measurement import score_split
from polytag.tagger.model.fit_folder import FitFolder
from polytag.tagger.model.trained_model import TrainedModel

Batch = dict[str, Any]  # As `score_split` yields them. Those made here have no true losses.


@dataclass
class StoredScores:
    model: TrainedModel
    stored: np.ndarray  # Empty for a model without any.

    @classmethod
    def of(cls, model: TrainedModel, config: Config, frozen: bool = False) -> "StoredScores":
        """`frozen` takes those of a fine-tuned model's starting backbone, which all images have."""
        folder, found = FitFolder(config.model_dir), None
        fit = folder.read_fit()
        is_same = fit and fit["digests"].get(folder.last.name) == model.digest()
        if fit and is_same and not config.given & {"image_size", "resize"}:
            own = folder.held_out if fit.get("fine_tuned") and not frozen else folder.out_of_sample
            found = folder.read_keyed(own)
        return cls(model, np.zeros(0, [("image_xxh3", "<u8")]) if found is None else found)

    def rows_of(self, split: Split) -> np.ndarray:
        """For each image, its stored row or -1."""
        if not len(keys := np.array(self.stored["image_xxh3"])):
            return np.full(len(split), -1)
        order, wanted = np.argsort(keys), split.fingerprints()
        rows = order.take(np.searchsorted(keys, wanted, sorter=order), mode="clip")
        return np.where(keys[rows] == wanted, rows, -1)

    def covered(self, split: Split) -> Split:
        return split.subset(np.flatnonzero(self.rows_of(split) >= 0))

    def judge(self, split: Split) -> TrainedModel:
        """The model, with the choices that `outputs` of this split are flattered by."""
        choices, rows = dict(self.model.choices), self.rows_of(split)
        rest = split.subset(np.flatnonzero(rows < 0))
        if FIT in choices and (rows >= 0).any() and not (len(rest) and rest.overlaps(choices[FIT])):
            choices[SETTINGS] = choices.pop(FIT)
        return dataclasses.replace(self.model, choices=choices)

    def _unscored(self, split: Split, places: np.ndarray | None) -> Iterator[Batch]:
        for labels in label_batches(split, places, self.model.config.class_num):
            blank = {"logits": np.zeros_like(labels), "scores": np.zeros_like(labels)}
            yield {"predictions": blank, "labels": labels, "losses": {"loss": np.zeros(1)}}

    def outputs(
        self, config: Config, split: Split, places: np.ndarray | None = None
    ) -> Iterator[Batch]:
        """The network runs only if some image has no stored logits."""
        rows = self.rows_of(split)
        if count := int((rows >= 0).sum()):
            log.info("%d of the %d images are scored without their own labels", count, len(rows))
        is_whole, waiting = count == len(rows), iter(rows)
        for batch in (
            self._unscored(split, places)
            if is_whole
            else score_split(self.model, config, split, places)
        ):
            own = np.fromiter(itertools.islice(waiting, len(batch["labels"])), int)
            if (has := own >= 0).any():
                found = {name: batch["predictions"][name].copy() for name in ("logits", "scores")}
                logits = found["logits"][has] = self.stored["logits"][own[has]].astype(np.float32)
                softmax = self.model.model_fn.softmax_scores
                found["scores"][has] = (
                    special.softmax(logits, 1) if softmax else special.expit(logits)
                )
                batch = batch | {"predictions": found}
            yield batch
