"""What the commands that use a trained model share: flags and loading."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import flags as absl_flags

from polytag import flags
from polytag.settings.checks import checked_config
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.process import load_tensorflow

if TYPE_CHECKING:
    from polytag.tagger.model.trained_model import TrainedModel

MODEL_FLAGS = ("model_dir", "weights", "scores", "image_size", "resize")
DEVICE_FLAGS = ("batch_size", "visiable_gpu", "num_gpus")
DATA_FLAGS = ("data_dir", "eval_split", "tfds_name", "tfds_data_dir")


class Command:
    """A command that takes some of `train.py`'s flags beside its own."""

    def __init__(self, *borrowed: str) -> None:
        self.values = absl_flags.FlagValues()
        self.add = cli.Definer(self.values)
        self._options = (*MODEL_FLAGS, *borrowed)
        flags.define(self.values, self._options)
        self.values["model_dir"].help = "A model folder, or an ML-Images checkpoint."
        self.values["image_size"].help = "The input's side. Unset: the model's."
        self.values["resize"].help = "crop, center, squash or pad. Unset: the model's."
        if "batch_size" in borrowed:
            self.values["batch_size"].help = "Images at a time. Unset: 32."

    def parse(self, argv: Sequence[str], about: str | None, *required: str) -> Config:
        cli.parse(self.values, argv, about, required=required)
        if not self.values.model_dir and "pretrain_ckpt" in self.values:
            self.values.model_dir = self.values.pretrain_ckpt
        if not self.values.model_dir:
            raise cli.UsageError("give --model_dir; --help explains the flags")
        self.config = checked_config(flags.given(self.values, self._options) | {"mode": "eval"})
        return self.config

    def start_devices(self) -> None:
        load_tensorflow()
        from polytag.training.engines.devices import set_up_devices

        self.devices = set_up_devices(self.config.general())

    def load(self, other: str = "") -> "TrainedModel":
        """The model of `--model_dir` with the flags that change it, or else the `other` one."""
        self.start_devices()
        from polytag.tagger.evaluate.measurement import model_for_use
        from polytag.tagger.model.loading import load_model

        return load_model(other) if other else model_for_use(self.config)
