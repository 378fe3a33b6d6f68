"""Runs `predict` or `extract_features`: writes the result file, and lists the unreadable images."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import xxhash

from polytag.data_processing.images.pixel_range import from_flag
from polytag.data_processing.sources.pictures import Pictures, find_pictures, with_boxes
from polytag.settings.commands import JobOptions
from polytag.settings.config import Config
from polytag.support.console import log
from polytag.support.errors import UsageError, UserError
from polytag.support.files import atomic_table, cache_folder, is_stream
from polytag.support.ownership import Kind, claim, table_kind
from polytag.support.replacement import replacing
from polytag.tagger.inference.batch_job import BatchJob
from polytag.tagger.inference.batches import Batches, Predicted
from polytag.tagger.inference.opening import OpenedModel, open_model
from polytag.tagger.inference.result_pieces import Note, Pieces, joined

_UNREADABLE_HEADER = ("name", "reason")
_UNREADABLE = table_kind("a list of unreadable images", _UNREADABLE_HEADER, tabs=True)
_FAILURES_SHOWN = 20


class _NothingReadable(UserError):
    pass


class ResultFormat(Protocol):
    outputs: Mapping[Path, Kind]

    def prepare(self, model: OpenedModel) -> object:
        """Returns whatever decides the bytes beside the model and the pictures.

        It comes first, and may change the model's description.
        """

    def encode(self, batch: Predicted) -> bytes: ...
    def write(self, chunks: Iterable[bytes], paths: list[Path]) -> None: ...


@contextlib.contextmanager
def _tidying(pieces: Pieces) -> Iterator[None]:
    """After a failure, the pieces stay for the next run if they are of any use."""
    try:
        yield
    except _NothingReadable:
        pieces.remove()
        raise
    except BaseException:
        pieces.remove_if_empty()
        raise


@dataclass
class ResultWriter:
    config: Config
    options: JobOptions
    form: ResultFormat
    find: Callable[[str, str], Pictures] = find_pictures

    def __post_init__(self) -> None:
        options, self._result = self.options, Path(self.options.result)
        self._pixel_range, self._piped = from_flag(options.pixel_range), is_stream(self._result)
        if not options.result:  # Sidecars are no one file. Only their pieces need a place.
            key = xxhash.xxh3_64_hexdigest(os.fsencode(os.path.abspath(options.images)))
            self._result, self._piped = cache_folder() / "sidecars" / key, False
        self._has_listing = bool(options.result) and not self._piped
        self._listing = self._result.with_name(self._result.name + ".unreadable.tsv")
        if options.task_index >= options.task_count:
            raise UsageError(f"--task_index must be from 0 to {options.task_count - 1}")
        if "://" in options.result:
            raise UsageError("--result must be a local or mounted file")
        if options.task_count > 1 and not self._has_listing:
            raise UsageError("with --task_count, --result must be a file that all tasks see")

    def _start(self) -> tuple[BatchJob, Pieces]:
        options, config, regions = self.options, self.config, bool(self.options.boxes)
        model = open_model(config.model_dir, config, regions)
        pixel_range = self._pixel_range or model.description.pixel_range
        model.description = about = dataclasses.replace(model.description, pixel_range=pixel_range)
        network = model.trained and model.trained.content()
        decisive = model.digest, network, vars(about.preprocessing), pixel_range, about.softmax
        pieces = Pieces(self._result, (*decisive, self.form.prepare(model), options.ten_crop))
        pictures = self.find(options.images, options.image_root)
        if regions:
            pictures = with_boxes(pictures, Path(options.boxes))
        batches = Batches(
            model.description, config.batch_size, pictures.readers, options.ten_crop, regions
        )
        return BatchJob(model.runtime, batches, pictures, self.form.encode), pieces

    def _write(self, made: Iterable[bytes | Note], paths: list[Path]) -> None:
        """The last of `paths` is for the list of unreadable images, if the result is a file."""
        images = failed = 0
        listing = paths.pop() if self._has_listing else None

        def chunks(stack: contextlib.ExitStack) -> Iterator[bytes]:
            nonlocal images, failed
            for each in made:
                if not isinstance(each, Note):
                    yield each
                    continue
                images += each.images
                for name, reason in each.unreadable:
                    if listing and not failed:
                        table = atomic_table(listing, *_UNREADABLE_HEADER, tabs=True)
                        write_row = stack.enter_context(table)
                    if listing:
                        write_row(name, reason)
                    if (failed := failed + 1) <= _FAILURES_SHOWN:
                        log.warning("%s: %s", name, reason)

        with contextlib.ExitStack() as stack:
            self.form.write(chunks(stack), paths)
        if not images:
            raise _NothingReadable(f"{self.options.images} holds no readable image")
        log.info("%d images, %d unreadable", images, failed)
        if listing and failed:
            log.warning("%s lists the %d unreadable images", self._listing, failed)

    def _share(self, outputs: Mapping[Path, Kind], job: BatchJob, pieces: Pieces) -> bool:
        """Returns whether this task was the last, and wrote the result."""
        with _tidying(pieces):
            own = job.make_pieces(pieces, self.options.task_index, self.options.task_count)
            if (found := job.all_pieces(pieces, own)) is None:
                return False
            with pieces.joining(found) as is_first:
                if is_first:
                    with replacing(outputs) as paths:
                        self._write(joined(found), paths)
                    pieces.remove()
                return is_first

    def run(self, inputs: Sequence[str] = ()) -> None:
        """Does this task's share, and writes the result if no other task is still at work."""
        outputs = {
            **self.form.outputs,
            **({self._listing: _UNREADABLE} if self._has_listing else {}),
        }
        inputs, task = (self.options.images, self.options.boxes, *inputs), self.options.task_index
        if self.options.task_count == 1:
            with replacing(outputs, inputs) as paths:
                job, pieces = self._start()
                with _tidying(pieces):
                    done = {} if self._piped else job.make_pieces(pieces, 0, 1)
                    self._write(job.straight() if self._piped else joined(done.values()), paths)
            pieces.remove()
        else:
            claim(outputs, inputs)
            if not self._share(outputs, *self._start()):
                log.info("task %d is done; the last task to finish writes %s", task, self._result)
                return
        if self.options.result:
            log.info("results are in %s", self._result)
