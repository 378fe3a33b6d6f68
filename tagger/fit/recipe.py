"""How `train.py` comes to make a fit."""

from polytag.settings.config import Config
from polytag.support.cli import UsageError
from polytag.support.console import log
from polytag.support.process import load_tensorflow
from polytag.tagger.datasets import training_split, validation_splits
from polytag.tagger.fit.budget import Budget
from polytag.tagger.model.fit_folder import FitFolder

_OF_ANY_FIT = {
    *("mode", "recipe", "minutes", "data_dir", "tfds_name", "tfds_data_dir", "eval_split"),
    *("class_num", "model_dir", "pretrain_ckpt", "image_size", "resize", "precision", "head"),
    *("loss", "scores", "prior_adjust", "num_preprocess_threads", "max_bad_records", "engine"),
    *("visiable_gpu", "num_gpus", "cpu_devices", "shrink"),
}


def is_a_fit(config: Config) -> bool:
    """Whether `train.py` is asked for a fit, or is run again on the folder of one."""
    again = "recipe" not in config.given and FitFolder(config.model_dir).holds_a_fit()
    fits = config.recipe == "auto" or config.head == "kernel" or again
    if "minutes" in config.given and not fits:
        raise UsageError("--minutes needs --recipe=auto")
    if fits and config.recipe not in ("auto", "none"):
        raise UsageError(f"--head=kernel takes no steps, so --recipe={config.recipe} cannot apply")
    return fits


def fit_records(config: Config) -> None:
    """`train.py --recipe=auto`. Validation splits are only measured, at the end."""
    budget = Budget(config.minutes)
    load_tensorflow()
    from polytag.tagger.fit.steps import Fit
    from polytag.tagger.model.trained_model import Classes

    split = training_split(config)
    if "class_num" in config.given:
        split = split.with_classes(Classes.unnamed(config.class_num).names, False, "--class_num")
    held_out = {
        name: other.with_classes(split.manifest.classes, split.manifest.named, str(split.folder))
        for name, other in validation_splits(config).items()
    }
    if idle := [f"--{name}" for name in sorted(config.given - _OF_ANY_FIT)]:
        log.info("only if there is time to fine-tune: %s", ", ".join(idle))
    with (folder := FitFolder(config.model_dir)).held():
        Fit(config, folder, budget).from_records(split, held_out)
