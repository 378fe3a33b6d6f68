"""Makes the most accurate tagger that the time allows, from images and their annotations.

  polytag fit --images PHOTOS --labels tags.csv --model_dir MODEL [--minutes 10]
  polytag fit --classes names.txt --model_dir MODEL

Without --labels, the sub-folders of --images are the classes. With only --classes, the names alone
make the model. Run again, it refits from cached features, and keeps the old model in
MODEL/previous.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags as absl_flags

from polytag import flags
from polytag.data_processing.conversion.earlier_output import converted_files
from polytag.data_processing.readers.base import Reader
from polytag.data_processing.readers.class_files import read_class_list
from polytag.data_processing.readers.split_names import SPLITS, split_meant
from polytag.data_processing.readers.text import TextFile
from polytag.data_processing.records.split import Split, open_split
from polytag.settings.checks import checked_config
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.errors import UserError, quoted
from polytag.support.process import load_tensorflow
from polytag.tagger.fit.budget import Budget
from polytag.tagger.model.fit_folder import FitFolder
from polytag.tools import reading

_BORROWED = {
    "model_dir": "Where the model goes, with its report and a copy of the images as records.",
    "minutes": "The time that it may take, without downloads. Default: 10.",
    "pretrain_ckpt": "The backbone: a Hugging Face name or a folder. Unset: the best that fits.",
    "image_size": "The side of the network's input. Unset: the best that fits.",
    "resize": "crop, center, squash or pad. Unset: squash.",
    "precision": "Of the training images' features. Unset: bfloat16 where it is clearly faster.",
    "head": "kernel rules out fine-tuning. Any other is the head that fine-tuning trains with.",
    "loss": "softmax makes a single-label model. Unset: as the labels are.",
    "batch_size": "Images per step of fine-tuning. Unset: 32 per device.",
    **dict.fromkeys(("shrink", "engine", "visiable_gpu", "num_gpus"), ""),
}


def _from_names(values: absl_flags.FlagValues, config: Config, budget: Budget) -> None:
    reading.refuse_edits(values, "edit the class list instead")
    listed = read_class_list(TextFile(Path(values.classes), values.encoding))
    if values.dry_run:
        print(f"{len(listed.names):,} classes, such as {quoted(listed.names[:5], 200)}")
        return
    with (folder := FitFolder(config.model_dir)).held():
        load_tensorflow()
        from polytag.tagger.fit.steps import Fit
        from polytag.tagger.model.trained_model import Classes

        classes = Classes(listed.names, parents=listed.parents)
        Fit(config, folder, budget).from_names(classes, reading.pixel_range(values))


def _converted(
    values: absl_flags.FlagValues, reader: Reader, records: Path
) -> tuple[Split, dict[str, Split]]:
    """The training split, and those to measure."""
    written = reading.to_records(values, reader, records, overwrite=True, stands_alone=True)
    reading.report(written)
    splits = {path.name: open_split(path) for path in written}
    if "train" not in splits:
        raise UserError(f"{reader.path} has no images to train on, only {', '.join(splits)}")
    for name in set(SPLITS) - set(splits):  # An earlier fit's.
        for path in converted_files(records.with_name(name)):
            path.unlink()
    training = splits.pop("train")
    return training, {name: each for name, each in splits.items() if any(each.manifest.positives)}


def _from_images(values: absl_flags.FlagValues, config: Config, budget: Budget) -> None:
    folder = FitFolder(config.model_dir)
    reader = reading.make_reader(values, records := folder.records / "train")
    if reader.path.is_dir() and folder.path.resolve().is_relative_to(reader.path.resolve()):
        raise UserError(f"{reader.path} would have the model among its labels; move --model_dir")
    if split_meant(values.split) == "test" and reader.keeps_splits():
        raise cli.UsageError("fit never trains on the test split; `evaluate` measures it")
    if values.dry_run:
        reading.to_records(values, reader, records, stands_alone=True)
        return
    with folder.held(with_records=True):
        training, held_out = _converted(values, reader, records)
        load_tensorflow()  # Only now, since conversion forks.
        from polytag.tagger.fit.steps import Fit

        Fit(config, folder, budget).from_records(training, held_out)


def main(argv: Sequence[str]) -> None:
    values = absl_flags.FlagValues()
    reading.define(values)
    values["split"].help = "The split to train on. Unset: train, and any others are only measured."
    flags.define(values, _BORROWED)
    for name, text in _BORROWED.items():
        values[name].help = text or values[name].help
    cli.parse(values, argv, __doc__, required=["model_dir"])
    config = checked_config(flags.given(values, _BORROWED) | {"recipe": "auto"})
    if not reading.names_images(values) and not values.classes:
        raise cli.UsageError("give --images, or only --classes; --help explains the flags")
    make = _from_images if reading.names_images(values) else _from_names
    make(values, config, Budget(config.minutes))


if __name__ == "__main__":
    sys.exit(cli.run(main))
