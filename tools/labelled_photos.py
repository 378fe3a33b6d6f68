"""Turns the photos and annotations that a model is to be measured on into records."""

import contextlib
from pathlib import Path

from absl import flags as absl_flags

from polytag.data_processing.pixel_range import PixelRange, stored_pixel_range
from polytag.data_processing.records.manifest import REJECTED
from polytag.data_processing.records.split import Split, open_split
from polytag.support.console import log
from polytag.tools import reading
from polytag.training.model_folder import ModelFolder


def _range_of_model(model_dir: str) -> PixelRange | None:
    """Read before the model is, since conversion forks and TensorFlow must not have started."""
    with contextlib.suppress(OSError, ValueError):  # Loading the model reports the fault.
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
