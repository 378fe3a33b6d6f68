"""A fit from top to bottom. Conversion forks, so TensorFlow comes only after the first step."""

from polytag.data_processing.images.pixel_range import from_flag
from polytag.data_processing.sources.annotations import Annotations
from polytag.settings.config import Config
from polytag.support.console import log
from polytag.support.errors import UsageError
from polytag.support.process import load_tensorflow
from polytag.tagger.fit.budget import Budget, in_words
from polytag.tagger.fit.labels import training_data
from polytag.tagger.fit.summary import FitResult
from polytag.tagger.model.description import Classes
from polytag.tagger.model.folder import TaggerFolder

_OF_ANY_FIT = {
    *("mode", "recipe", "minutes", "data_dir", "tfds_name", "tfds_data_dir", "eval_split"),
    *("class_num", "model_dir", "pretrain_ckpt", "image_size", "resize", "precision", "head"),
    *("loss", "scores", "prior_adjust", "num_preprocess_threads", "max_bad_records", "engine"),
    *("visiable_gpu", "num_gpus", "cpu_devices", "shrink"),
}


def fit(config: Config, annotations: Annotations | None = None) -> FitResult:
    """Without `annotations`, it learns from the records that `config` names."""
    if annotations and not annotations.has_images:
        return _fit_names(config, annotations)
    if idle := [f"--{name}" for name in sorted(config.given - _OF_ANY_FIT)]:
        log.info("only if there is time to fine-tune: %s", ", ".join(idle))
    folder, budget = TaggerFolder(config.model_dir), Budget(config.minutes)
    with training_data(config, annotations, folder, budget) as data:  # 1. Labels
        load_tensorflow()
        from polytag.tagger.fit import features, fine_tuning, heads, planning, saving, scenes

        plan = planning.Planner(config, folder, budget).plan(data)
        found = features.compute_features(plan, data, budget)  # 2. Features
        found = scenes.grouped_by_scene(found)
        head = heads.solve_head(plan.model, found.examples)  # 3. The head
        best = fine_tuning.improve(saving.Version(found, head), config, folder, budget)
        result = saving.save_version(best, folder)  # 4. A saved version
    log.info("took %s of %s", in_words(budget.used), in_words(budget.seconds))
    return result


def listed_classes(annotations: Annotations) -> Classes:
    """Returns the classes of a fit that has nothing but their names."""
    annotations.refuse_edits("edit the class list instead")
    if not (listed := annotations.class_list()):
        raise UsageError("give --images, or only --classes; --help explains the flags")
    return Classes(listed.names, parents=listed.parents)


def _fit_names(config: Config, annotations: Annotations) -> FitResult:
    classes, pixel_range = listed_classes(annotations), from_flag(annotations.pixel_range)
    with (folder := TaggerFolder(config.model_dir)).held():
        load_tensorflow()
        from polytag.tagger.fit import planning, saving

        plan = planning.Planner(config, folder, Budget(config.minutes)).for_names_alone(classes)
        plan.model.pixel_range = pixel_range
        return saving.save_from_names(plan, folder)


def is_a_fit(config: Config) -> bool:
    """Says whether `train.py` is asked for a fit, or is run again on the folder of one."""
    from polytag.models.heads.base import is_fitted

    again = "recipe" not in config.given and TaggerFolder(config.model_dir).holds_a_fit()
    fits = config.recipe == "auto" or is_fitted(config.head) or again
    if "minutes" in config.given and not fits:
        raise UsageError("--minutes needs --recipe=auto")
    if fits and config.recipe not in ("auto", "none"):
        raise UsageError(f"--head={config.head} takes no steps, as --recipe={config.recipe} needs")
    return fits
