"""Hard example mining over an epoch."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from polytag.settings.clock import kept_count
from polytag.settings.config import Config
from polytag.support.arrays import Arrays
from polytag.support.console import log, progress
from polytag.support.errors import UserError
from polytag.support.files import atomic_table, existing_folder
from polytag.support.ownership import claim, table_kind
from polytag.support.replacement import replacing
from polytag.tagger.datasets import training_split
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.trained_model import described_model
from polytag.training.checkpoints import Checkpoints
from polytag.training.hooks.base import Selector, StepResult
from polytag.training.resume import was_trained_on
from polytag.training.run import Run

SCORES, SEEN, EPOCH = "mining/scores", "mining/seen", "mining/epoch"
_HEADER = ("name", "error", "kept")


def hardest(scores: np.ndarray, ratio: float) -> np.ndarray:
    """Marks the highest scores. Of equal ones, the earlier image wins."""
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


def write_hardest(config: Config, path: Path) -> None:
    """Lists the training images by the error that the last checkpoint has for them."""
    claim(outputs := {path: table_kind("a list of hard images", _HEADER)})
    folder = TaggerFolder(existing_folder(config.model_dir, "--model_dir"))
    checkpoint = Checkpoints(folder.path).latest()
    if checkpoint is None or not checkpoint.values.get(EPOCH):
        raise UserError(
            f"{folder.path} has no scores: --ohem=epoch makes them from the second epoch on"
        )
    split, description = training_split(config), folder.read_description()
    model = described_model(description, folder)
    split = split.with_classes(model.classes.names, model.classes.named, f"the model {folder.path}")
    if not was_trained_on(description, split):
        raise UserError(f"{split.folder} is not the data that {folder.path} was trained on")
    log.info("using the scores of step %d", checkpoint.step)
    kept = hardest(scores := checkpoint.values[SCORES], model.config.ohem_ratio)
    names = [record.name for record in progress(split.read(), total=len(split), desc="names")]
    with replacing(outputs) as (aside,), atomic_table(aside, *_HEADER) as write:
        for at in np.argsort(-scores, kind="stable"):
            write(names[at], f"{scores[at]:.7g}", int(kept[at]))
