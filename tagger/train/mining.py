"""Hard example mining, within a batch and over an epoch."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from polytag.settings.clock import kept_count
from polytag.support.arrays import Arrays
from polytag.training.hooks.base import Selector, StepResult
from polytag.training.run import Run
from polytag.training.step.replica import Replica

SCORES, SEEN, EPOCH = "mining/scores", "mining/seen", "mining/epoch"


def image_errors(scores: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Each image's mean absolute error over its known labels."""
    known = tf.cast(labels >= 0, tf.float32)
    errors = tf.reduce_sum(known * tf.abs(scores - labels), 1)
    return tf.stop_gradient(errors / tf.maximum(tf.reduce_sum(known, 1), 1.0))


def hardest_in_batch(errors: tf.Tensor, ratio: float, replica: Replica) -> tuple[tf.Tensor, int]:
    """Marks this replica's images among the global batch's hardest, and counts all those."""
    everyone = replica.gather(errors)
    count = kept_count(everyone.shape[0], ratio)
    chosen = tf.math.top_k(everyone, count).indices
    kept = tf.scatter_nd(chosen[:, None], tf.ones([count]), everyone.shape)
    return replica.own_rows(kept) > 0, count


def hardest(scores: np.ndarray, ratio: float) -> np.ndarray:
    """A mask of the highest scores; of equal ones, the earlier image wins."""
    keep = np.zeros(len(scores), bool)
    keep[np.argsort(-scores, kind="stable")[: kept_count(len(scores), ratio)]] = True
    return keep


class EpochMiner(Selector):
    """Chooses each epoch's images. `score(weights, positions)` runs the forward passes."""

    def __init__(
        self, images: int, ratio: float, score: Callable[[Arrays, np.ndarray], np.ndarray]
    ) -> None:
        self.share, self._score = ratio, score
        self.state = {
            SCORES: np.zeros(images, np.float32),
            SEEN: np.zeros(images, bool),  # Scored by this epoch's training steps.
            EPOCH: np.array(0, np.int64),
        }
        self._training_errors = np.zeros(images, np.float32)
        self.state["mining/training_errors"] = self._training_errors

    def after_step(self, run: Run, result: StepResult) -> None:
        if "error" in result.reported:
            real = result.reported["position"] >= 0
            positions = result.reported["position"][real]
            self._training_errors[positions] = result.reported["error"][real]
            self.state[SEEN][positions] = True

    def select(self, run: Run) -> np.ndarray:
        """Scores the images with the current weights, unless a checkpoint brought the scores."""
        scores, seen = self.state[SCORES], self.state[SEEN]
        if self.state[EPOCH] != run.epoch:
            scores[seen] = self._training_errors[seen]
            if len(unseen := np.flatnonzero(~seen)):
                scores[unseen] = self._score(run.weights(averaged=False), unseen)
            seen[:], self.state[EPOCH][...] = False, run.epoch
        return hardest(scores, self.share)
