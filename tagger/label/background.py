"""The page's long work, in threads: reading photos, computing features, and saving a version."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from polytag.settings.config import Config
from polytag.support.cache_bound import claim_rows
from polytag.support.console import log
from polytag.support.errors import UserError, system_failure
from polytag.support.process import load_tensorflow, return_freed_memory, return_large_blocks
from polytag.tagger.fit.steps import refit
from polytag.tagger.label.actions import Actions
from polytag.tagger.label.collection import Collection
from polytag.tagger.label.scanning import Scanner
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.label_store import STORE_FILE, LabelStore

if TYPE_CHECKING:
    from polytag.tagger.label.networks import Network

NO_SEARCH = "none"
READING, FEATURES, SEARCH, SAVING = (
    "Reading photos",
    "Computing features",
    "Preparing search",
    "Saving",
)
PAUSE_SECONDS = 0.1
_FEWEST_TO_MEASURE = 8  # Photos, on which the machine's speed is measured.


class Progress(NamedTuple):
    what: str
    done: int = 0
    total: int = 0  # 0 if that is not known.


def cause_of(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError):
        return system_failure(error)
    log.exception("this is a fault in polytag", exc_info=error)
    return "out of memory" if isinstance(error, MemoryError) else f"an unexpected {error!r}"


class Background:
    """A job that fails leaves its cause in `failures`, and the page goes on without it."""

    def __init__(
        self,
        config: Config,
        search: str,
        scanner: Scanner,
        collection: Collection,
        actions: Actions,
    ) -> None:
        self._config, self._search, self._folder = config, search, TaggerFolder(config.model_dir)
        self._scanner, self._collection, self._actions = scanner, collection, actions
        self.stopping, self._threads = threading.Event(), list[threading.Thread]()
        self.wake = threading.Event()  # It is set when the reviews of the tags may have work.
        self._running: set[str] = set()
        self.failures: dict[str, str] = {}
        self.network: Network | None = None
        self.searcher: Network | None = None  # It reads texts, and may be the same.
        self.will_search = search != NO_SEARCH

    def start(self, what: str, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except Exception as error:
                self.failures[what] = cause_of(error)
                log.error("%s failed: %s", what.lower(), self.failures[what])
            finally:
                self._running.discard(what)

        self._running.add(what)
        self.failures.pop(what, None)
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(thread := threading.Thread(target=run, name=what, daemon=True))
        thread.start()

    def begin(self) -> None:
        self.start(READING, self._read)
        self.start(FEATURES, self._compute)

    def stop(self, seconds: float) -> None:
        """Waits so long for the jobs to end. One that has not may be killed without loss."""
        self.stopping.set()
        self.wake.set()
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    @property
    def is_at_work(self) -> bool:
        return bool(self._running)

    def _read(self) -> None:
        with LabelStore.opened(self._folder.path) as store:
            for _ in self._scanner.batches(store, self._collection):
                if self.stopping.is_set():
                    return
        with self._actions.lock:  # Photos with labels may have moved, gone or come back.
            self._actions.forget()
        if not self._collection.shown.any():
            name, cause = next(iter(self._scanner.problems.items()), ("", ""))
            raise UserError(f"no file is a photo that can be read, such as {name}: {cause}")

    def _keep_up(self, networks: list["Network"], until_done: bool) -> None:
        """Adds the features of each photo that comes, to one network after the other."""
        is_settled = False
        while not self.stopping.is_set():
            is_reading = READING in self._running
            if any(network.add_features() for network in networks):
                is_settled = False
                continue
            if not (is_reading or is_settled):
                is_settled, keys = True, self._collection.keys[: len(self._collection)]
                for network in networks:
                    network.features.settle()
                claimed = {network.frozen.cache.path: keys for network in networks}
                claim_rows(self._folder.path / STORE_FILE, claimed)
                return_freed_memory()
                if until_done:
                    return
            self.stopping.wait(PAUSE_SECONDS * (1 if is_reading else 10))

    def _compute(self) -> None:
        load_tensorflow()
        return_large_blocks()  # The rows that are set aside for photos then take no memory yet.
        from polytag.tagger.label import networks

        while READING in self._running and self._collection.shown.sum() < _FEWEST_TO_MEASURE:
            self.stopping.wait(PAUSE_SECONDS)
        if not (photos := int(self._collection.shown.sum())):
            return
        parts = self._folder, self._collection
        main = networks.main_network(self._config, *parts, max(photos, self._scanner.total))
        self.network, self.searcher = main, main if main.reads else None
        self.will_search |= main.reads
        return_freed_memory()
        self._keep_up([main], until_done=True)
        if self.will_search and not main.reads and not self.stopping.is_set():
            try:
                self.searcher = networks.search_network(self._config, self._search, *parts)
            except (UserError, OSError) as error:
                self.failures[SEARCH], self.will_search = cause_of(error), False
        self._keep_up(list(dict.fromkeys([main, self.searcher or main])), until_done=False)

    def save(self) -> None:
        """Starts a refit, unless one is running."""

        def job() -> None:
            devices = self._config.given & {"model_dir", "recipe", "visiable_gpu", "num_gpus"}
            refit(dataclasses.replace(self._config, pretrain_ckpt="", given=devices))
            return_freed_memory()

        if not self.network:
            raise UserError("the backbone is not ready yet; your labels are safe meanwhile")
        with self._actions.lock:
            if SAVING not in self._running:
                self.start(SAVING, job)

    def progress(self) -> list[Progress]:
        """Returns the jobs that are at work."""
        shown, found = self._collection.shown, []
        keys, total = self._collection.keys[: len(shown)], int(shown.sum())
        if READING in self._running:
            found.append(Progress(READING, self._scanner.done, self._scanner.total))
            total = max(total, self._scanner.total)
        if FEATURES in self._running and not self.network:
            found.append(Progress("Loading the backbone, which is downloaded the first time"))
        elif FEATURES in self._running:
            jobs = [(FEATURES, self.network), (SEARCH, self.searcher)][: 1 + self.will_search]
            for what, network in jobs:
                done = int((network.features.has(keys) & shown).sum()) if network else 0
                if done < total or not (network and network.features.is_settled):
                    found.append(Progress(what, done, total))
                    break
        return found + [Progress(SAVING)] * (SAVING in self._running)
