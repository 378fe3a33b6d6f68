"""Each worker scores a share of a validation set, and the chief joins the shares.

They travel through the model folder, which all workers share: an Estimator's workers can exchange
nothing outside its graph, and a large set's scores would not fit a GPU's memory.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polytag.support.console import log
from polytag.support.errors import system_failure
from polytag.support.files import atomic_open, entries, remove_tree
from polytag.tagger.evaluate.measurement import Measurement
from polytag.training.cluster import Cluster

Scorer = Callable[[np.ndarray], Measurement]  # It takes positions.
_LEAST_PATIENCE_SECONDS, _POLL_SECONDS = 60, 0.05


def shares(images: int, batch_size: int, workers: int) -> list[np.ndarray]:
    """Returns each worker's positions: whole batches, as one alone would make them, or none."""
    batches = -(-images // batch_size)
    ends = [min(images, batch_size * -(-batches * (n + 1) // workers)) for n in range(workers)]
    return np.split(np.arange(images), ends[:-1])


@dataclass
class SharedValidation:
    model_dir: Path
    cluster: Cluster
    batch_size: int

    @property
    def _folder(self) -> Path:
        return self.model_dir / ".validation"

    def _path(self, key: str, share: np.ndarray) -> Path:
        return self._folder / f"{key}-{share[0]}-{share[-1]}"

    def _write(self, path: Path, found: Measurement) -> None:
        with atomic_open(path, "wb") as stream:
            stream.write(json.dumps(found.loss).encode() + b"\n")
            found.evaluator.write(stream)

    def _arrives(self, path: Path, deadline: float) -> bool:
        # A listing is fresh where a network file system may remember that a name was absent.
        while path.name not in entries(self._folder):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def contribute(self, key: str, images: int, score: Scorer) -> None:
        """Every worker but the chief calls this. `key` names the weights and the set."""
        if len(own := shares(images, self.batch_size, self.cluster.workers)[self.cluster.index]):
            found = score(own)
            try:
                self._write(self._path(key, own), found)
            except OSError as error:
                log.warning("the chief has to validate alone: %s", system_failure(error))

    def join(self, key: str, images: int, score: Scorer) -> Measurement:
        """The chief calls this, and also scores any share that is long overdue."""
        own, *others = shares(images, self.batch_size, self.cluster.workers)
        began = time.monotonic()
        evaluator, loss = score(own)
        total, now = (loss or 0.0) * len(own), time.monotonic()
        deadline = now + max(_LEAST_PATIENCE_SECONDS, now - began)
        for worker, share in enumerate(others, 1):
            if not len(share):
                continue
            if not self._arrives(path := self._path(key, share), deadline):
                log.warning("worker %d has not sent its share of the validation", worker)
                self._write(path, score(share))
            with path.open("rb") as stream:
                total += json.loads(stream.readline()) * len(share)
                evaluator.append(stream)
        return Measurement(evaluator, total / images)

    def tidy(self) -> None:
        remove_tree(self._folder)
