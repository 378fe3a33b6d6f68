"""Finds the training and validation splits that the flags mean."""

from pathlib import Path

from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.records.split import Split, holds_records, open_split
from polytag.data_processing.records.tfds import PreparedDataset
from polytag.settings.config import Config
from polytag.support.errors import UserError
from polytag.support.files import existing_location


def training_split(config: Config) -> Split:
    if config.tfds_name:
        dataset = PreparedDataset(config.tfds_name, config.tfds_data_dir)
        return dataset.open("train", config.max_bad_records)
    root = existing_location(config.data_dir, "--data_dir")
    if not (root / "train").is_dir() and not holds_records(root):
        raise UserError(
            f"--data_dir {root} has no train folder and no *.tfrecords; `polytag convert` "
            "writes them"
        )
    return open_split(root / "train" if (root / "train").is_dir() else root, config.max_bad_records)


def validation_splits(config: Config, required: bool = False) -> dict[str, Split]:
    """Returns those of `--eval_split`, or else the usual one, if it is there or `required`."""
    if config.tfds_name:
        dataset = PreparedDataset(config.tfds_name, config.tfds_data_dir)
        usual = tuple(name for name in ("validation", "val") if name in dataset.splits)
        names = config.eval_split or usual[:1] or (("validation",) if required else ())
        return {name: dataset.open(name, config.max_bad_records) for name in names}
    root = existing_location(config.data_dir, "--data_dir")
    if not config.eval_split and not (root / "val").is_dir():
        if not required:
            return {}
        if not holds_records(root):
            raise UserError(f"{root / 'val'} does not exist; --eval_split names another split")
        return {root.resolve().name: open_split(root, config.max_bad_records)}
    names = config.eval_split or ("val",)
    return {Path(name).name: open_split(root / name, config.max_bad_records) for name in names}


def named_splits(config: Config) -> tuple[Split, dict[str, Split]]:
    """Returns the training split with `--class_num` classes, and the others with the same."""
    split = training_split(config)
    if "class_num" in config.given:
        split = split.with_classes(ClassList.of_size(config.class_num).names, False, "--class_num")
    own = split.manifest.classes, split.manifest.named, str(split.folder)
    return split, {name: s.with_classes(*own) for name, s in validation_splits(config).items()}
