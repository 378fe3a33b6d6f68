"""Lets the chief of a cluster hand parts of its work to the other workers.

The chief alone decides. It puts a call into the folder that all share, and announces it in a sum of
`tf.distribute`, for which the others wait. All then do their share, and add up the results.
"""

import contextlib
import dataclasses
import logging
import pickle
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from polytag.settings.config import TrainingConfig
from polytag.support.console import log
from polytag.support.errors import UserError, WorkerLost, op_cause
from polytag.support.files import atomic_open, file_digest
from polytag.support.process import load_tensorflow
from polytag.training.cluster import Cluster

if TYPE_CHECKING:
    from polytag.training.engines.base import Engine
    from polytag.training.engines.devices import Devices

_CALL, _DONE, _FAILED = "call", "done", "failed"
_MESSAGE_BYTES = 1024
Result = TypeVar("Result")


@dataclass
class Team:
    """Without a cluster it is this machine alone."""

    config: TrainingConfig = field(default_factory=TrainingConfig)
    folder: Path = Path()  # All workers see it.
    cluster: Cluster = field(default_factory=Cluster)

    def __post_init__(self) -> None:
        self.engine: Engine | None = None  # It spans the cluster, once that is joined.
        self._watch = contextlib.ExitStack()

    @property
    def workers(self) -> int:
        return self.cluster.workers

    def _devices(self) -> "Devices":
        load_tensorflow()
        from polytag.training.engines.devices import set_up_devices

        one_cpu = dataclasses.replace(self.config, cpu_devices=1)  # As a cluster's strategy has.
        return set_up_devices(one_cpu if self.workers > 1 else self.config)

    def join(self) -> "Devices":
        """Sets up this machine's devices, and waits for the others. It must precede any op."""
        if self.engine:
            return self.engine.devices
        devices = self._devices()
        if self.workers > 1:
            from polytag.training.engines import make_engine

            log.info("waiting for the other %d of %d workers", self.workers - 1, self.workers)
            self._watch.enter_context(self.cluster.watched())
            self.engine = make_engine("native", devices, self.cluster)
        return devices

    def share(self, positions: np.ndarray) -> np.ndarray:
        return np.array_split(positions, self.workers)[self.cluster.index]

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Every worker must call it, with floats of the same shape."""
        import tensorflow as tf

        assert self.engine
        try:
            return self.engine.sum_over_workers(values)
        except tf.errors.OpError as error:
            self._leave()
            raise WorkerLost(op_cause(error)) from None

    def _leave(self) -> None:
        """Goes on alone, since the workers are no longer at the same sum."""
        self.cluster, self.engine = Cluster(), None
        self._watch.close()

    def _announced(self, message: str = "") -> str:
        """Returns the chief's message to every worker."""
        own = message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
        summed = self.sum(np.frombuffer(own, np.uint8).astype(np.float32))
        return summed.astype(np.uint8).tobytes().rstrip(b"\0").decode(errors="ignore")

    @contextlib.contextmanager
    def together(self, function: Callable[..., object], *arguments: Any) -> Iterator[None]:
        """The others call `function(team, *arguments)` meanwhile. The block must make its sums."""
        with atomic_open(path := self.folder / f"{_CALL}-{uuid.uuid4().hex}", "wb") as stream:
            pickle.dump((function, arguments), stream)
        try:
            self._announced(f"{_CALL} {path.name} {file_digest(path)}")
            yield
            self.sum(np.zeros(1))
        except BaseException:
            self._leave()
            raise
        finally:
            path.unlink(missing_ok=True)

    def _answer(self, name: str, digest: str) -> None:
        # The digest also keeps a file that is not the chief's from being run.
        if not (path := self.folder / name).exists() or file_digest(path) != digest:
            raise UserError(f"the chief's files are not in {self.folder}; share one --model_dir")
        with path.open("rb") as stream:
            function, arguments = pickle.load(stream)
        function(self, *arguments)
        self.sum(np.zeros(1))

    def follow(self) -> None:
        """Answers the chief's calls until it has finished. Raises UserError if it has failed."""
        log.info(
            "worker %d waits for the chief at %s", self.cluster.index, self.cluster.addresses[0]
        )
        log.setLevel(logging.WARNING)
        self._devices()  # A card that cannot work is refused now, and not hours later.
        self.cluster.await_chief()
        with self._watch:
            self.join()
            while (message := self._announced().partition(" "))[0] == _CALL:
                self._answer(*message[2].split())
        if message[0] == _FAILED:
            raise UserError(f"the chief has failed: {message[2]}")

    @contextlib.contextmanager
    def led(self) -> Iterator[None]:
        """Is for the chief. At the end it lets the others go, and tells them of a failure."""
        with self._watch:
            try:
                yield
            except Exception as error:
                if self.workers > 1:
                    log.warning("telling the other workers to stop: %s", error)
                    self._dismiss(f"{_FAILED} {error}")
                raise
            if self.workers > 1:
                self._dismiss(_DONE)

    def run(self, lead: Callable[[], Result]) -> Result | None:
        """The chief calls `lead`, and gets its result. The other workers wait for it, and help."""
        if not self.cluster.is_chief:
            self.follow()
            return None
        with self.led():
            return lead()

    def _dismiss(self, message: str) -> None:
        self.join()
        with contextlib.suppress(WorkerLost):
            self._announced(message)
