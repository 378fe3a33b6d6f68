"""Joins the images of concurrent requests into batches."""

import contextlib
import queue
import threading
from concurrent.futures import Future

import numpy as np

from polytag.tagger.inference.runtime import Outputs, Runtime


class Batcher:
    """A free thread takes all waiting images, so batches grow with the load and none is late."""

    def __init__(self, runtime: Runtime, batch_size: int) -> None:
        self._runtime, self._batch_size = runtime, batch_size
        self._waiting: queue.SimpleQueue[tuple[np.ndarray, Future[Outputs]] | None]
        self._waiting = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, daemon=True) for _ in range(runtime.concurrency)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, pixels: np.ndarray) -> Future[Outputs]:
        """Returns a future of the image's outputs, as a batch of one."""
        self._waiting.put((pixels, result := Future[Outputs]()))
        return result

    def close(self) -> None:
        """Returns once all that was submitted is done."""
        self._waiting.put(None)
        for thread in self._threads:
            thread.join()

    def _run(self, batch: list[tuple[np.ndarray, Future[Outputs]]]) -> None:
        if not (batch := [entry for entry in batch if entry[1].set_running_or_notify_cancel()]):
            return
        try:
            found = self._runtime(np.stack([pixels for pixels, _ in batch]))
        except Exception as error:  # It belongs to these requests, and the thread goes on.
            for _, result in batch:
                result.set_exception(error)
        else:
            for row, (_, result) in enumerate(batch):
                result.set_result(Outputs(found.scores[row, None], found.features[row, None]))

    def _work(self) -> None:
        while True:
            taken = [self._waiting.get()]
            with contextlib.suppress(queue.Empty):
                while len(taken) < self._batch_size:
                    taken.append(self._waiting.get_nowait())
            self._run([entry for entry in taken if entry])
            if not all(taken):
                self._waiting.put(None)  # For the next thread.
                return
