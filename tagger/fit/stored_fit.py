"""A saved fit's regression, which can be solved again without some of its photos."""

import dataclasses

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.models.heads import kernel
from polytag.models.heads.examples import Examples, Labels
from polytag.models.heads.kernel_ridge import solver
from polytag.models.heads.missing_tags import filled_in
from polytag.models.heads.partial_labels import partial_classes, with_chances
from polytag.tagger.evaluate.measurement import Labelled
from polytag.tagger.evaluate.out_of_fold import OutOfFoldScores
from polytag.tagger.fit.labels import read_labels
from polytag.tagger.fit.trained_heads import TrainedHeads
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.inference.opening import OpenedModel
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.trained_model import TrainedModel


class StoredFit:
    """Takes a fit with a kernel head, some or all of its training photos, and its backbone."""

    def __init__(self, opened: OpenedModel, training: Split, frozen: FrozenFeatures) -> None:
        stored, self._model, head = OutOfFoldScores(opened), frozen.model, frozen.model.head
        assert isinstance(head, kernel.Kernel)
        self.is_judged = stored.rows_of(training) >= 0  # A fine-tuned backbone knows the others.
        self.trained = TrainedHeads.kept_in(TaggerFolder(opened.path), self._model.weights)
        self.means, self._ridge = frozen.of(training)[0], stored.fit["ridge"]
        self.labels = dataclasses.replace(read_labels(training), groups=stored.groups_of(training))
        learned = self._as_learned(opened, training, stored.fit.get("listed_share"))
        examples = Examples(frozen.pooled(self.means), learned, np.arange(0), described=self.means)
        self._problem = head.problem(examples, stored.fit)

    def _as_learned(self, opened: OpenedModel, training: Split, share: float | None) -> Labels:
        """The head may have learned from labels that were filled in."""
        labels, model = self.labels, self._model
        partial = partial_classes(labels, kernel.NAME_KERNEL in model.weights)
        if not (share or partial.any()):
            return labels
        scored = OutOfFoldScores(opened, frozen=True).score(Labelled("train", training))
        chances = np.concatenate([batch.scores for batch in scored])
        labels = with_chances(labels, partial, chances[:, partial])
        if not share:
            return labels
        is_whole = model.classes.structure().grouped(labels.class_num) | partial
        return filled_in(labels, chances, np.where(is_whole, 1, share))

    def solved_on(self, rows: np.ndarray) -> TrainedModel:
        """Returns the model with the regression of these rows alone. Its settings stay."""
        problem = self._problem.take(rows)
        weights = kernel.regression_weights(problem, solver(problem)(self._ridge))
        return dataclasses.replace(self._model, weights=self._model.weights | weights)
