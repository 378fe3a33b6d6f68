"""What the commands that use a trained model share: flags, loading, and the list of failures."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags as absl_flags

from polytag import flags
from polytag.data_processing.prediction_inputs import Picture, find_pictures, with_boxes
from polytag.settings.checks import checked_config
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.console import log, progress
from polytag.support.errors import UserError
from polytag.support.files import atomic_table, is_stream
from polytag.support.ownership import Kind, table_kind
from polytag.support.process import load_tensorflow
from polytag.support.replacement import replacing

if TYPE_CHECKING:
    from polytag.tagger.prediction import Rows
    from polytag.tagger.trained_model import TrainedModel

MODEL_FLAGS = ("model_dir", "weights", "scores", "image_size", "resize")
DEVICE_FLAGS = ("batch_size", "visiable_gpu", "num_gpus")
DATA_FLAGS = ("data_dir", "eval_split", "tfds_name", "tfds_data_dir")
# ML-Images' scripts pass these; here they are only checked against the model.
_DESCRIPTIVE = ("class_num", "resnet_size", "data_format", "pretrain_ckpt")
_UNREADABLE_HEADER = ("name", "reason")
_UNREADABLE = table_kind("a list of unreadable images", _UNREADABLE_HEADER, tabs=True)


class Command:
    """A command that takes some of `train.py`'s flags beside its own."""

    def __init__(self, *borrowed: str, pictures: bool = False) -> None:
        self.values = absl_flags.FlagValues()
        self.add = cli.Definer(self.values)
        self._unreadable: list[tuple[str, str]] = []
        self._options = (*MODEL_FLAGS, *borrowed, *(_DESCRIPTIVE if pictures else ()))
        flags.define(self.values, self._options)
        self.values["model_dir"].help = "A model folder, or an ML-Images checkpoint."
        self.values["image_size"].help = "The input's side. Unset: the model's."
        self.values["resize"].help = "crop, center, squash or pad. Unset: the model's."
        if "batch_size" in borrowed:
            self.values["batch_size"].help = "Images at a time. Unset: 32."
        if pictures:
            for name in _DESCRIPTIVE:
                self.values[name].help = "Accepted for ML-Images' scripts; not needed."
            self.add.text("images", "An image, a folder, a list of images, or a folder of records.")
            self.add.text("image_root", "The folder that a list's names are relative to.")

    def parse(self, argv: Sequence[str], about: str | None, *required: str) -> Config:
        cli.parse(self.values, argv, about, required=required)
        if not self.values.model_dir and "pretrain_ckpt" in self.values:
            self.values.model_dir = self.values.pretrain_ckpt
        if not self.values.model_dir:
            raise cli.UsageError("give --model_dir; --help explains the flags")
        self.config = checked_config(flags.given(self.values, self._options) | {"mode": "eval"})
        return self.config

    def load(self) -> "TrainedModel":
        load_tensorflow()
        from polytag.tagger.evaluation import model_for_use
        from polytag.training.engines.devices import set_up_devices

        self.devices = set_up_devices(self.config.general())
        return model_for_use(self.config)

    @contextlib.contextmanager
    def results(self, outputs: Mapping[Path, Kind], *inputs: str) -> Iterator[list[Path]]:
        """`replacing`, with the list of unreadable images beside `--result`."""
        result = Path(self.values.result)
        listing = result.with_name(result.name + ".unreadable.tsv")
        beside = {} if is_stream(result) else {listing: _UNREADABLE}
        with replacing({**outputs, **beside}, (self.values.images, *inputs)) as paths:
            yield paths[: len(outputs)]
            if beside and self._unreadable:
                with atomic_table(paths[-1], *_UNREADABLE_HEADER, tabs=True) as write:
                    for row in self._unreadable:
                        write(*row)
        if beside and self._unreadable:
            log.warning("%s lists the %d unreadable images", listing, len(self._unreadable))
        log.info("results are in %s", result)

    def infer(
        self, model: "TrainedModel", ten_crop: bool = False, boxes: str = ""
    ) -> Iterator[tuple[list[Picture], "Rows"]]:
        """Runs the model over `--images`, within `results`."""
        from polytag.settings.defaults import IMAGES_PER_DEVICE
        from polytag.tagger.prediction import Prediction
        from polytag.training.engines.failures import explained_failures

        pictures, total = find_pictures(self.values.images, self.values.image_root)
        if boxes:
            pictures, total = with_boxes(pictures, Path(boxes)), None
        inference = Prediction(model, self.devices, self.config.batch_size or IMAGES_PER_DEVICE)
        done = 0
        with progress(total=total, desc="images") as bar, explained_failures(self.config.model_dir):
            for batch, rows in inference.run(pictures, ten_crop, bool(boxes)):
                yield batch, rows
                done += len(batch)
                bar.update(len(batch))
        self._unreadable += inference.failures
        for name, reason in inference.failures[:20]:
            log.warning("%s: %s", name, reason)
        if not done:
            raise UserError(f"{self.values.images} holds no readable image")
        log.info("%d images, %d unreadable", done, len(inference.failures))
