"""The cells on which a model and the labels disagree most."""

from typing import NamedTuple

import numpy as np

from polytag.data_processing.records.examples import POSITIVE_FROM


class Disagreement(NamedTuple):
    margin: float  # Log-odds by which the score is on the wrong side of the class's threshold.
    split: str
    position: int
    class_index: int
    label: float
    score: float


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    clipped = np.clip(probabilities.astype(np.float64), 1e-12, 1 - 1e-12)
    return np.log(clipped / (1 - clipped))


class Disagreements:
    """Keeps the `most` worst false positives and the `most` worst misses of one split."""

    def __init__(self, split: str, thresholds: np.ndarray, most: int) -> None:
        self._split, self._thresholds, self._most, self._seen = split, thresholds, most, 0
        self.false_positives: list[Disagreement] = []
        self.misses: list[Disagreement] = []

    def add(self, scores: np.ndarray, labels: np.ndarray, logits: np.ndarray | None = None) -> None:
        """A sigmoid's `logits` keep apart the scores that round to 1."""
        predicted, positive = scores >= self._thresholds, labels >= POSITIVE_FROM
        kinds = (
            (self.false_positives, predicted & (labels == 0)),
            (self.misses, ~predicted & positive),
        )
        for found, wrong in kinds:
            cells = rows, columns = np.nonzero(wrong)
            odds = _log_odds(scores[cells]) if logits is None else logits[cells]
            margins = np.abs(odds - _log_odds(self._thresholds[columns]))
            floor = found[-1].margin if len(found) == self._most else -1
            worst = np.argsort(-margins)[: self._most]
            for at in worst[margins[worst] > floor]:
                cell = int(rows[at]), int(columns[at])
                place = (self._split, self._seen + cell[0], cell[1])
                found.append(
                    Disagreement(
                        float(margins[at]), *place, float(labels[cell]), float(scores[cell])
                    )
                )
            found.sort(reverse=True)
            del found[self._most :]
        self._seen += len(scores)
