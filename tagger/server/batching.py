"""Joins the images of concurrent requests into batches."""

import contextlib
import queue
import threading
from concurrent.futures import Future

import numpy as np

from polytag.tagger.inference.runtime import Network


class Batcher:
    """A free lane takes all that waits: batches grow with the load, and no image is held back."""

    def __init__(self, network: Network, batch_size: int) -> None:
        self._network, self._batch_size = network, batch_size
        self._waiting: queue.SimpleQueue[tuple[np.ndarray, Future[np.ndarray]] | None]
        self._waiting = queue.SimpleQueue()
        self._lanes = [
            threading.Thread(target=self._work, daemon=True) for _ in range(network.lanes)
        ]
        for lane in self._lanes:
            lane.start()

    def submit(self, square: np.ndarray) -> Future[np.ndarray]:
        """The image's scores."""
        self._waiting.put((square, result := Future[np.ndarray]()))
        return result

    def close(self) -> None:
        """Returns once all that was submitted is done."""
        self._waiting.put(None)
        for lane in self._lanes:
            lane.join()

    def _run(self, batch: list[tuple[np.ndarray, Future[np.ndarray]]]) -> None:
        if not (batch := [entry for entry in batch if entry[1].set_running_or_notify_cancel()]):
            return
        try:
            scores, _ = self._network(np.stack([square for square, _ in batch]))
        except Exception as error:  # It belongs to these requests, and the lane goes on.
            for _, result in batch:
                result.set_exception(error)
        else:
            for (_, result), row in zip(batch, scores, strict=True):
                result.set_result(row)

    def _work(self) -> None:
        while True:
            taken = [self._waiting.get()]
            with contextlib.suppress(queue.Empty):
                while len(taken) < self._batch_size:
                    taken.append(self._waiting.get_nowait())
            self._run([entry for entry in taken if entry])
            if not all(taken):
                self._waiting.put(None)  # For the next lane.
                return
