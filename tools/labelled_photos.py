"""The labelled photos or records that a command is to use a model on."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from absl import flags as absl_flags

from polytag.data_processing.images.pixel_range import PixelRange, stored_pixel_range
from polytag.data_processing.records.manifest import REJECTED
from polytag.data_processing.records.split import Split, holds_records, open_split
from polytag.evaluation.matching import by_name
from polytag.support import cli
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.tagger.inference.opening import export_folder
from polytag.tagger.model.description import DESCRIPTION, FORMAT
from polytag.tools import reading
from polytag.tools.model_command import Command
from polytag.training.model_folder import ModelFolder

if TYPE_CHECKING:
    from polytag.tagger.evaluate.out_of_fold import StoredScores


def define_reading(command: Command, **renamed: str) -> absl_flags.FlagValues:
    """Gives `command` the flags that it lacks, and returns them as `reading` names them."""
    reading.define(values := absl_flags.FlagValues())
    values["split"].help = "The split to use. Unset: test, or else the most held out one."
    values["pixel_range"].help = "LOW,HIGH, as in `convert`. Unset: the model's."
    for name in list(values):
        if name != "dry_run" and (own := renamed.get(name, name)) not in command.values:
            command.values[own] = values[name]
    values["model_dir"] = command.values["model_dir"]
    values.mark_as_parsed()  # The command parses them.
    return values


def _range_of_model(model_dir: str) -> PixelRange | None:
    """Read before the model is, since conversion forks and TensorFlow must not have started."""
    with contextlib.suppress(OSError, ValueError):  # Loading the model reports the fault.
        if export := export_folder(Path(model_dir).expanduser()):
            return stored_pixel_range(FORMAT.read(export / DESCRIPTION))
        return stored_pixel_range(ModelFolder(model_dir).read_description())
    return None


def converted(values: absl_flags.FlagValues, scratch: Path) -> dict[str, Split]:
    reader = reading.make_reader(values, records := scratch / "test")
    chosen = reading.pixel_range(values) or _range_of_model(values.model_dir)
    manifest = reading.to_records(values, reader, records, pixel_range=chosen, only_split="last")[
        records
    ]
    log.info("%s", reading.summary(manifest))
    if manifest.counts["rejected"]:
        log.warning("%s", "\n".join((records / REJECTED).read_text("utf-8").splitlines()[1:21]))
    return {reader.path.name: open_split(records)}


class Chosen(NamedTuple):
    name: str
    split: Split
    places: np.ndarray | None  # As in `Matched`; None if its classes are the model's.


class LabelledSource:
    """For a command with `DATA_FLAGS`: its records, or `--images`, or else a fit's own photos."""

    def __init__(self, command: Command) -> None:
        self._command, self._annotations = command, define_reading(command)
        self._converted: dict[str, Split] = {}

    @property
    def input_files(self) -> list[str]:
        return reading.input_files(self._annotations)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """The model must be loaded only within it."""
        if not reading.names_images(self._annotations):
            reading.refuse_edits(self._annotations, "for records, give it to `convert`")
            yield
            return
        if self._command.config.given & {"data_dir", "tfds_name"}:
            raise cli.UsageError("give either --images or --data_dir")
        with tempfile.TemporaryDirectory() as scratch:
            self._converted = converted(self._annotations, Path(scratch))
            yield

    def _means_own_photos(self, prefers_them: bool) -> bool:
        from polytag.tagger.model.fit_folder import FitFolder

        config = self._command.config
        if self._converted or config.given & {"data_dir", "tfds_name", "eval_split"}:
            return False
        usual = Path(config.data_dir)
        has_usual = not prefers_them and (holds_records(usual) or holds_records(usual / "val"))
        return not has_usual and FitFolder(config.model_dir).holds_a_fit()

    def for_model(self, stored: "StoredScores", prefers_own: bool = False) -> Chosen:
        """Records at `--data_dir`'s default go before a fit's photos, unless `prefers_own`."""
        from polytag.tagger.evaluate.measurement import splits_for
        from polytag.tagger.fit.results import SPLIT
        from polytag.tagger.model.fit_folder import FitFolder
        from polytag.tagger.model.own_records import own_splits

        model, config = stored.model, self._command.config
        for name, split in self._converted.items():
            (matched := by_name(model.classes, split)).warn()
            return Chosen(name, split, matched.places)
        if not self._means_own_photos(prefers_own):
            return Chosen(*next(iter(splits_for(model, config).items())), None)
        training = own_splits(model, FitFolder(config.model_dir))[0]
        if training is None or not len(covered := stored.covered(training)):
            raise UserError(
                f"{config.model_dir} has no records with out-of-sample scores; give --images with "
                "--labels, or --data_dir"
            )
        return Chosen(SPLIT, covered, None)
