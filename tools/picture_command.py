"""What `predict` and `extract_features` share: the pictures, the tasks, and the failures."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from polytag.data_processing.sources.pictures import Picture, find_pictures, with_boxes
from polytag.settings.config import Config
from polytag.settings.defaults import IMAGES_PER_DEVICE
from polytag.support import cli
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import atomic_table, is_stream
from polytag.support.ownership import Kind, claim, table_kind
from polytag.support.replacement import replacing
from polytag.tagger.inference.result_pieces import Note, Pieces, joined
from polytag.tools import reading
from polytag.tools.model_command import DEVICE_FLAGS, Command

if TYPE_CHECKING:
    from polytag.tagger.inference.batch_job import BatchJob
    from polytag.tagger.model.trained_model import TrainedModel

# ML-Images' scripts pass these; here they are only checked against the model.
_DESCRIPTIVE = ("class_num", "resnet_size", "data_format", "pretrain_ckpt")
_UNREADABLE_HEADER = ("name", "reason")
_UNREADABLE = table_kind("a list of unreadable images", _UNREADABLE_HEADER, tabs=True)
_FAILURES_SHOWN = 20


class _NothingReadable(UserError):
    pass


class ResultFormat(Protocol):
    def prepare(self, model: "TrainedModel") -> object:
        """Called first. Returns whatever decides the bytes, beside the model and the pictures."""

    def encode(self, pictures: list[Picture], rows: Any) -> bytes: ...
    def write(self, chunks: Iterable[bytes], paths: list[Path]) -> None: ...


class PictureCommand(Command):
    def __init__(self, *borrowed: str) -> None:
        super().__init__(*DEVICE_FLAGS, *borrowed, *_DESCRIPTIVE)
        for name in _DESCRIPTIVE:
            self.values[name].help = "Accepted for ML-Images' scripts; not needed."
        add = self.add
        add.text("images", "An image, a folder, a list or records, on a disk or in a bucket.")
        add.text("image_root", "The folder that a list's names are relative to.")
        reading.define_pixel_range(add, "the model's")
        add.integer("task_index", 0, "This machine's number in a job array, from 0.")
        add.integer("task_count", 1, "The number of machines in the job array.", low=1)

    def parse(self, argv: Sequence[str], about: str | None, *required: str) -> Config:
        config, values = super().parse(argv, about, "images", "result", *required), self.values
        self._result, self._pixel_range = Path(values.result), reading.pixel_range(values)
        self._listing = self._result.with_name(self._result.name + ".unreadable.tsv")
        if values.task_index >= values.task_count:
            raise cli.UsageError(f"--task_index must be from 0 to {values.task_count - 1}")
        if "://" in values.result:
            raise cli.UsageError("--result must be a local or mounted file")
        if values.task_count > 1 and is_stream(self._result):
            raise cli.UsageError("with --task_count, --result must be a file that all tasks see")
        return config

    def _start(self, form: ResultFormat, ten_crop: bool, boxes: str) -> tuple["BatchJob", Pieces]:
        model = self.load()
        model.pixel_range = self._pixel_range or model.pixel_range
        from polytag.tagger.inference.batch_job import BatchJob
        from polytag.tagger.inference.batches import Prediction

        chosen = form.prepare(model), ten_crop, model.config.scores, model.config.loss
        pictures = find_pictures(self.values.images, self.values.image_root)
        if boxes:
            pictures = with_boxes(pictures, Path(boxes))
        batch_size = self.config.batch_size or IMAGES_PER_DEVICE
        prediction = Prediction(model, self.devices, batch_size, pictures.readers)
        pieces = Pieces(self._result, (model.digest(), model.description(), chosen))
        return BatchJob(prediction, pictures, form.encode, ten_crop, bool(boxes)), pieces

    def _write(self, form: ResultFormat, made: Iterable[bytes | Note], paths: list[Path]) -> None:
        """The last of `paths` is for the list of unreadable images, unless the result is a pipe."""
        images = failed = 0
        listing = None if is_stream(self._result) else paths.pop()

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
            form.write(chunks(stack), paths)
        if not images:
            raise _NothingReadable(f"{self.values.images} holds no readable image")
        log.info("%d images, %d unreadable", images, failed)
        if listing and failed:
            log.warning("%s lists the %d unreadable images", self._listing, failed)

    @contextlib.contextmanager
    def _explained(self, pieces: Pieces) -> Iterator[None]:
        """After a failure, the pieces stay for the next run if they are of any use."""
        from polytag.training.engines.failures import explained_failures

        try:
            with explained_failures(self.config.model_dir):
                yield
        except _NothingReadable:
            pieces.remove()
            raise
        except BaseException:
            pieces.remove_if_empty()
            raise

    def _share(
        self, form: ResultFormat, outputs: Mapping[Path, Kind], job: "BatchJob", pieces: Pieces
    ) -> bool:
        """Whether this task was the last, and wrote the result."""
        with self._explained(pieces):
            own = job.make_pieces(pieces, self.values.task_index, self.values.task_count)
            if (found := job.all_pieces(pieces, own)) is None:
                return False
            with pieces.joining(found) as is_first:
                if is_first:
                    with replacing(outputs) as paths:
                        self._write(form, joined(found), paths)
                    pieces.remove()
                return is_first

    def run(
        self,
        form: ResultFormat,
        outputs: Mapping[Path, Kind],
        inputs: Sequence[str] = (),
        ten_crop: bool = False,
        boxes: str = "",
    ) -> None:
        """Does this task's share, and writes `outputs` if no other task is still at work."""
        outputs = {**outputs, **({} if is_stream(self._result) else {self._listing: _UNREADABLE})}
        inputs = self.values.images, boxes, *inputs
        start = functools.partial(self._start, form, ten_crop, boxes)
        if self.values.task_count == 1:
            with replacing(outputs, inputs) as paths:
                job, pieces = start()
                with self._explained(pieces):
                    piped = is_stream(self._result)
                    made = (
                        job.straight() if piped else joined(job.make_pieces(pieces, 0, 1).values())
                    )
                    self._write(form, made, paths)
            pieces.remove()
        else:
            claim(outputs, inputs)
            if not self._share(form, outputs, *start()):
                task = self.values.task_index
                log.info("task %d is done; the last task to finish writes %s", task, self._result)
                return
        log.info("results are in %s", self._result)
