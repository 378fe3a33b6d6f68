"""A fit from top to bottom. Reading photos forks, so TensorFlow comes only after the first step."""

import dataclasses
from collections.abc import Callable

from polytag.data_processing.conversion.label_edits import Editor, LabelEdits
from polytag.data_processing.images.pixel_range import from_flag
from polytag.data_processing.sources.annotations import Annotations
from polytag.settings.command_flags import Stated
from polytag.settings.commands import FitOptions
from polytag.settings.config import Config, with_tuples
from polytag.support.console import log
from polytag.support.errors import UsageError, quoted
from polytag.support.process import load_tensorflow
from polytag.tagger.fit import job_array
from polytag.tagger.fit.budget import Budget, in_words
from polytag.tagger.fit.labels import training_data
from polytag.tagger.fit.remembered import Request, recall
from polytag.tagger.fit.stored_data import remove_unused_copies
from polytag.tagger.fit.summary import FitResult
from polytag.tagger.model.description import Classes
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.memory import STORED, Memory
from polytag.training.cluster import Cluster
from polytag.training.team import Team

_OF_RECORDS = ("data_dir", "tfds_name", "tfds_data_dir", "eval_split", "class_num")
_OF_ANY_FIT = {
    *("mode", "recipe", "minutes", "data_dir", "tfds_name", "tfds_data_dir", "eval_split"),
    *("class_num", "model_dir", "pretrain_ckpt", "image_size", "resize", "precision", "head"),
    *("loss", "scores", "prior_adjust", "num_preprocess_threads", "max_bad_records", "engine"),
    *("visiable_gpu", "num_gpus", "cpu_devices", "shrink", "colour_profiles"),
    *("task_index", "task_count"),
}


def _on_all_machines(config: Config, lead: Callable[[Team], FitResult | None]) -> FitResult | None:
    """Only the chief gets a result."""
    job_array.check_task(config)
    cluster = Cluster.from_environment() if config.task_count == 1 else Cluster()
    team = Team(config.general(), TaggerFolder(config.model_dir).work, cluster)
    return team.run(lambda: lead(team))


def fit(
    config: Config,
    annotations: Annotations,
    options: FitOptions,
    stated: Stated,
    only_solves: bool = False,
) -> FitResult | None:
    """Learns from what the flags name, and from what the folder remembers.

    With `only_solves` it takes no gradient step. It returns None on a worker that is not the chief,
    and in a task of a job array.
    """

    def lead(team: Team) -> FitResult | None:
        request = recall(config, annotations, options, stated)
        return _as_asked(dataclasses.replace(request, only_solves=only_solves), team)

    return _on_all_machines(config, lead)


def refit(config: Config) -> None:
    """Solves the head for all that the folder remembers, on this machine, and trains nothing."""
    request = recall(config, Annotations(), FitOptions(), Stated())
    _as_asked(dataclasses.replace(request, only_solves=True), Team(config.general()))


def _as_asked(request: Request, team: Team) -> FitResult | None:
    folder = TaggerFolder(request.config.model_dir)
    if request.recalled:
        log.info("remembered: %s", " ".join(request.recalled))
    if request.annotations.has_images or request.has_stored_labels or request.is_labelled:
        return _fit(request, team, from_records=False)
    if request.is_fresh or request.annotations.class_list() or not folder.holds_a_fit():
        return _fit_names(request, team)
    if folder.has_records():
        log.info("%s remembers no source, so it is refitted from its records", folder.path)
        return _fit(request, team, from_records=False)
    return _fit(_on_the_same_records(request, folder), team, from_records=True)


def fit_records(config: Config) -> FitResult | None:
    """Does as `fit`, on the records that `config` names. The folder's target stays."""
    folder = TaggerFolder(config.model_dir)
    request = Request(config, Annotations(), Memory(), folder.read_target(), Memory())
    request.changed = [f"trained on the records in {config.tfds_name or config.data_dir}"]
    return _on_all_machines(config, lambda team: _fit(request, team, from_records=True))


def _on_the_same_records(request: Request, folder: TaggerFolder) -> Request:
    given = with_tuples(folder.read_description()["given"])
    if not (places := {name: given[name] for name in _OF_RECORDS if name in given}):
        raise UsageError(f"{folder.path} remembers no images; give --images, or only --classes")
    request.with_files().refuse_edits("for records, give it to `convert`")
    config = dataclasses.replace(request.config, **places, given=request.config.given.union(places))
    log.info("remembered: %s", " ".join(f"--{name}={value}" for name, value in places.items()))
    return dataclasses.replace(request, config=config)


def _fit(request: Request, team: Team, from_records: bool) -> FitResult | None:
    if (config := request.config).task_count > 1:
        job_array.compute_share(request, from_records)
        return None
    if idle := [f"--{name}" for name in sorted(config.given - _OF_ANY_FIT)]:
        log.info("only if there is time to fine-tune: %s", ", ".join(idle))
    folder, budget = TaggerFolder(config.model_dir), Budget(config.minutes)
    with training_data(request, folder, budget, from_records) as data:  # 1. Labels
        load_tensorflow()
        from polytag.tagger.fit import interruption, planning, saving, search

        planner = planning.Planner(config, folder, budget, request.memory.missing_tags, team)
        found = search.Search(planner, data)
        try:
            best = found.run(request.only_solves)  # 2. Features, and 3. heads, while they improve
        except KeyboardInterrupt:
            interruption.save_if_better(found.best, folder, request, found.unfinished)
            raise
        result = saving.save_version(best, folder, request)  # 4. A saved version
        remove_unused_copies(folder)
    log.info("took %s of %s", in_words(budget.used), in_words(budget.seconds))
    return result


def dry_run(
    config: Config, annotations: Annotations, options: FitOptions, stated: Stated
) -> list[str]:
    """Says how a fit would understand its annotations, without reading an image."""
    request = recall(config, annotations, options, stated)
    lines = [f"remembered: {' '.join(request.recalled)}"] if request.recalled else []
    if request.has_stored_labels:
        raise UsageError("--dry_run needs annotations; `export_labels` writes the stored ones")
    if (annotations := request.with_files()).has_images:
        return lines + annotations.preview("train")
    names = _listed_classes(annotations).names
    return [*lines, f"{len(names):,} classes, such as {quoted(names[:5], 200)}"]


def _listed_classes(annotations: Annotations) -> Classes:
    """Returns the classes of a fit that has nothing but their names."""
    annotations.refuse_edits("edit the class list instead", but="one_of")
    if not (listed := annotations.class_list()):
        raise UsageError("give --images, or only --classes; --help explains the flags")
    (editor := Editor(LabelEdits(one_of=annotations.one_of), listed)).choose_groups({}, ())
    one_of, parents = editor.classes.one_of, listed.parents
    return Classes(listed.names, parents=parents, one_of=one_of, implies_parents=bool(parents))


def _fit_names(request: Request, team: Team) -> FitResult:
    config, annotations = request.config, request.with_files()
    if config.task_count > 1:
        raise UsageError("a job array needs --images and their annotations, or records")
    classes, pixel_range = _listed_classes(annotations), from_flag(annotations.pixel_range)
    request.memory.sources = []  # Without photos there is no store.
    if request.memory.flags.get("classes") == STORED:
        del request.memory.flags["classes"]
    with (folder := TaggerFolder(config.model_dir)).held():
        load_tensorflow()
        from polytag.tagger.fit import planning, saving

        planner = planning.Planner(config, folder, Budget(config.minutes), team=team)
        plan = planner.for_names_alone(classes)
        plan.model.pixel_range = pixel_range
        return saving.save_from_names(plan, folder, request)


def is_a_fit(config: Config) -> bool:
    """Says whether `train.py` is asked for a fit, or is run again on the folder of one."""
    from polytag.models.heads.base import is_fitted

    again = "recipe" not in config.given and TaggerFolder(config.model_dir).holds_a_fit()
    fits = config.recipe == "auto" or is_fitted(config.head) or again
    if (own := config.given & {"minutes", "task_index", "task_count"}) and not fits:
        raise UsageError(f"--{min(own)} needs --recipe=auto")
    if fits and config.recipe not in ("auto", "none"):
        raise UsageError(f"--head={config.head} takes no steps, as --recipe={config.recipe} needs")
    return fits
