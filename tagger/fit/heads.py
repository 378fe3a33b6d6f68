"""A fit's third step: the head, and all that follows from its out-of-fold scores.

It is a function of arrays, which touches no file and builds no graph or variable.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from polytag.data_processing.records.labels import POSITIVE_FROM
from polytag.evaluation.estimate import MOST_ERROR, Estimate, as_test_sets, estimate, too_few_labels
from polytag.evaluation.figures import Figures
from polytag.evaluation.prior_tuning import PriorTrials
from polytag.evaluation.ranking import prior_offsets
from polytag.evaluation.score_counts import ScoreCounts
from polytag.evaluation.structure import Structure
from polytag.evaluation.table import ScoreTable
from polytag.evaluation.thresholds import expected_best, tune_thresholds
from polytag.models.heads.base import FittedHead
from polytag.models.heads.examples import Examples, ListedShare
from polytag.models.heads.missing_tags import listed_share
from polytag.models.tag_structure import structured_logits
from polytag.support.arrays import evenly
from polytag.support.console import progress
from polytag.support.errors import UserError
from polytag.support.machine_limits import cores
from polytag.support.parallel import parallel_map
from polytag.tagger.evaluate.measurement import Scored, measure
from polytag.tagger.evaluate.out_of_fold import MOST_STORED_CELLS, as_scores
from polytag.tagger.model.trained_model import TrainedModel

_MOST_RANKED_CELLS = 20_000_000
_MOST_CLOSED_SHARE = 0.1  # Of the tags. Their AP is too low by as much as labels are missing.
_MOST_SEARCHED_CELLS, _FULL_SHARE = 2_000_000, 0.85  # For the signs of missing tags.
_MOST_THREADS = 16  # Each holds a few batches of scores.


def _is_positive(cells: np.ndarray) -> np.ndarray:
    return cells >= POSITIVE_FROM


def scored_rows(rows: np.ndarray, classes: int) -> np.ndarray:
    """Returns as many of the rows as figures, the report and the model folder take."""
    return evenly(rows, MOST_STORED_CELLS // classes)


class SolvedHead:
    """Fits `head`. Without a `prior` adjustment it chooses one, unless scores are a softmax.

    The figures come from `rows`, which are among the validation rows. If they are only a sample,
    the thresholds and each tag's AP come from the counts of all of those.
    """

    def __init__(
        self,
        head: FittedHead,
        examples: Examples,
        softmax: bool,
        prior: float | None,
        structure: Structure | None = None,
    ) -> None:
        self.fit, self.labels, self._softmax = head.fit(examples), examples.labels, softmax
        self._structure = structure or Structure()
        own = self.fit.validation_rows
        # Rows outside these are scored by only a part of the head.
        self.validation_rows = examples.validation_rows if own is None else own
        self.rows = scored_rows(self.validation_rows, head.class_num)
        self.positives = self.labels.totals(_is_positive).astype(int).tolist()
        self.known = self.labels.totals(lambda cells: cells >= 0).astype(int).tolist()
        self.chose_prior = prior is None and not softmax and self.fit.filled_in is None
        self.prior_adjust = self._best_prior_adjust() if self.chose_prior else prior or 0.0
        offsets = prior_offsets(self.positives, self.known, self.prior_adjust)
        self.measurement = measure(
            self.batches(self.rows), offsets, self.labels.groups[self.rows], self._structure
        )
        self.listed: ListedShare | None = self.fit.listed
        if examples.missing_tags is not None and not self.listed and self.fit.filled_in is None:
            raise UserError("--missing_tags needs a head that allows for them, such as kernel")
        self.measurement.evaluator.table.lacks_tags(self.listed and self.listed.value)
        self.estimate = self._estimate()

    @functools.cached_property
    def _groups_with_tag(self) -> np.ndarray:
        is_all = len(self.validation_rows) == len(self.labels)
        labels = self.labels if is_all else self.labels.take(self.validation_rows)
        return labels.groups_with(_is_positive)

    def _population(self) -> ScoreCounts:
        counts = ScoreCounts.empty(self._groups_with_tag, self._structure)

        def count(rows: np.ndarray) -> tuple[np.ndarray, int]:
            scores, _, labels, _ = self._scored(rows)
            return counts.places(scores, labels, self._structure), len(rows)

        # Rows of one fold share their coefficients, and so make one product of matrices.
        rows = self.validation_rows
        parts = self.labels.in_parts(rows[np.argsort(self.labels.folds[rows], kind="stable")])
        with progress(total=len(rows), desc="counting scores") as bar:
            for places, images in parallel_map(count, parts, min(cores(), _MOST_THREADS), ahead=1):
                counts.add(places, images)
                bar.update(images)
        return counts

    @functools.cached_property
    def table(self) -> ScoreTable:
        """Returns the scores of `rows`. Only a head that is saved pays for their population."""
        table = self.measurement.evaluator.table
        if len(self.rows) < len(self.validation_rows):
            table.population = self._population()
        return table

    @functools.cached_property
    def thresholds(self) -> np.ndarray:
        """The known labels of a class that was filled in cannot tell its false positives."""
        found = tune_thresholds(self.table)[0]
        if self.fit.filled_in is not None:
            classes = np.setdiff1d(
                np.flatnonzero(self.fit.filled_in), self._structure.chosen_classes
            )
            scores = np.concatenate([batch.scores[:, classes] for batch in self.batches(self.rows)])
            found[classes] = [expected_best(column) for column in scores.T]
        return found

    def _scored(self, rows: np.ndarray) -> Scored:
        logits = self.fit.out_of_fold(rows)
        if structure := self._structure:
            logits = structured_logits(logits, structure.one_of, structure.parents).numpy()
        return Scored(as_scores(logits, self._softmax), logits, self.labels.dense(rows))

    def batches(self, rows: np.ndarray) -> Iterator[Scored]:
        """Yields the out-of-fold scores of these rows."""
        with progress(total=len(rows), desc="scoring") as bar:
            for part in self.labels.in_parts(rows):
                yield self._scored(part)
                bar.update(len(part))

    def mean_average_precision(self, rows: np.ndarray) -> float:
        return measure(self.batches(rows)).metrics()["mAP"]

    def _best_prior_adjust(self) -> float:
        rows = evenly(self.rows, _MOST_RANKED_CELLS // self.labels.class_num)
        trials = PriorTrials(self.positives, self.known, self.labels.folds[rows])
        for batch in self.batches(rows):
            trials.add(batch.logits, batch.labels)
        return trials.result().strength

    def seems_to_lack_tags(self) -> ListedShare | None:
        """Returns the share that is listed, if even the surest tags often are not."""
        classes = self.labels.class_num
        if self.fit.filled_in is not None:
            return None
        if self.listed or self._softmax or not (free := ~self._structure.grouped(classes)).any():
            return None
        found = self._scored(evenly(self.rows, _MOST_SEARCHED_CELLS // classes))
        share = listed_share(found.logits[:, free], found.labels[:, free])
        return share if share.is_level and share.value + 3 * share.error < _FULL_SHARE else None

    def _estimate(self) -> Estimate | str:
        """Returns what to expect on new photos, or else why that cannot be told."""
        validation, figures = self.labels.take(self.rows), Figures(self.measurement.metrics())
        if cause := too_few_labels(self._groups_with_tag, self.labels.groups[self.validation_rows]):
            count = len(self.validation_rows)
            among = (
                f" among the {count} photos that judge the model"
                if count < len(self.labels)
                else ""
            )
            return f"there are too few labels for an estimate{among}: {cause}"
        if (closed := validation.closed) is not None and closed.mean() > _MOST_CLOSED_SHARE:
            return (
                f"hardly any label says that a tag is absent, for {closed.sum()} of {len(closed)} "
                "tags. They were learned against the photos that do not list them, which may have "
                "them too"
            )
        if figures.known_part:
            return f"it can be measured only on {figures.known_part}, and those are no fair sample"
        width = figures.metrics["mAP_high"] - figures.metrics["mAP_low"]
        shares = self.measurement.evaluator.table.listed_shares
        if listed := self.listed:
            if not listed.is_level:
                return "tags are missing, and the model's own mistakes cannot be told from those"
            from_share = 4 * listed.error * figures.metrics["mAP"] / listed.value
            width = math.hypot(width, from_share) / listed.value
        if width > 2 * MOST_ERROR:
            return f"there are too few labels for an estimate: it could be off by {width / 2:.2f}"
        sets = (self._scored(self.rows[part]) for part in as_test_sets(validation.groups))
        pairs = ((each.scores, each.labels) for each in sets)
        return estimate(pairs, width / 2, len(self.rows), shares)


def solve_head(model: TrainedModel, examples: Examples) -> SolvedHead:
    """Takes only the settings of `model`, and none of its weights."""
    head = model.head
    assert isinstance(head, FittedHead)
    stated = model.config.explicit().get("prior_adjust")
    return SolvedHead(
        head, examples, model.model_fn.softmax_scores, stated, model.describe().structure
    )
