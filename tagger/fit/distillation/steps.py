"""A distillation from top to bottom: the teacher's outputs, the training, and the evaluation."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from polytag.data_processing.sources.pictures import find_pictures
from polytag.settings.checks import native_only
from polytag.settings.commands import DEVICE_FLAGS, DistillOptions
from polytag.settings.config import Config
from polytag.support.console import log
from polytag.support.errors import UsageError, UserError
from polytag.support.files import make_folder, remove_tree
from polytag.support.json_formats import JsonFormat
from polytag.tagger.fit.budget import Budget, in_words
from polytag.tagger.fit.distillation import training
from polytag.tagger.fit.distillation.evaluation import StudentEvaluator, cost_of
from polytag.tagger.fit.distillation.finishing import finished
from polytag.tagger.fit.distillation.head_start import with_trained_head
from polytag.tagger.fit.distillation.student import STUDENT_WEIGHTS, student_of
from polytag.tagger.fit.distillation.student_folder import (
    RUN,
    WORK,
    check_ground,
    has_training,
    save_student,
    working_in,
)
from polytag.tagger.fit.distillation.summary import Cost, DistillResult
from polytag.tagger.fit.distillation.teacher import Teacher
from polytag.tagger.fit.distillation.transfer_set import (
    HELD_OUT,
    TRAINING,
    Gathered,
    gather,
)
from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.loading import load_pretrained
from polytag.tagger.model.memory import as_place
from polytag.training.cluster import Cluster
from polytag.training.engines import choose_engine, make_engine
from polytag.training.team import Team

_PLAN = JsonFormat(
    "a distillation's plan",
    1,
    {"request": dict, "gathered": dict, "teacher_cost": [float], "steps": int, "minutes": float},
)
# A run that is resumed may change these flags.
_FREE = ("model_dir", "minutes", "engine", "cpu_devices", *DEVICE_FLAGS[1:])
# Time is kept for evaluating the student, and for a machine that slows down.
_RESERVED_SECONDS, _RESERVED_SHARE = 40, 0.03


def _plan(
    teacher: Teacher, config: Config, options: DistillOptions, work: Path, budget: Budget
) -> dict[str, Any]:
    """Returns that of the unfinished run with the same request, or else has the teacher work."""
    pictures = find_pictures(options.images) if options.images else None
    if not (pictures or teacher.photos):
        raise UserError(f"{config.model_dir} has no photos at hand to teach with; give --images")
    request = {name: str(value) for name, value in config.explicit().items() if name not in _FREE}
    request |= {"teacher": teacher.opened.digest, "images": as_place(options.images)}
    if (path := work / "plan.json").exists():
        if (plan := _PLAN.read(path, f"delete {work}"))["request"] == request:
            log.info("going on with the unfinished student in %s", work.parent)
            return plan | ({} if plan["minutes"] == config.minutes else {"steps": 0})
        if has_training(work) and not options.overwrite:
            raise UserError(
                f"{work.parent} holds an unfinished student of another teacher or other flags; "
                "give the same ones to go on, or --overwrite to start again"
            )
    remove_tree(work)
    make_folder(work)
    gathered = gather(teacher, pictures, work, budget)
    teacher.unload()
    cost = cost_of(teacher.opened.runtime, teacher.description, teacher.size_in_bytes)
    plan = {"request": request, "gathered": gathered._asdict(), "teacher_cost": list(cost)}
    _PLAN.write(path, plan := plan | {"steps": 0, "minutes": config.minutes})
    return plan


def _lead(team: Team, config: Config, options: DistillOptions) -> DistillResult:
    folder, budget = TaggerFolder(options.output), Budget(config.minutes)
    check_ground(folder, config.model_dir, options.overwrite)
    with budget.paused():
        devices = team.join()
        source = config.pretrain_ckpt or STUDENT_WEIGHTS
        pretrained = load_pretrained(source).without_exemplars()
    name = choose_engine(config.general(), "", native_only(config, team.workers))
    engine = team.engine or make_engine(name, devices, team.cluster)
    teacher = Teacher(config.model_dir, devices, team)
    run = str(folder.path.absolute() / WORK / RUN)
    student = student_of(
        teacher, pretrained, dataclasses.replace(config, model_dir=run, pretrain_ckpt=source)
    )
    with working_in(folder) as work:
        plan = _plan(teacher, config, options, work, budget)  # 1. The teacher's outputs
        teacher.unload()
        gathered = Gathered(**plan["gathered"])
        stored = training.StoredSets(work.absolute(), gathered.digests, not gathered.unmeasured)
        sets = {name: stored.read(name, student.config.class_num) for name in gathered.digests}
        log.info("%s learns from %d photos", student.backbone, len(sets[TRAINING].images))

        def keep_steps(steps: int) -> None:
            _PLAN.write(work / "plan.json", plan | {"steps": steps, "minutes": config.minutes})

        student = with_trained_head(student, sets[TRAINING], engine, work / "head")  # 2. Training
        timing = budget, _RESERVED_SECONDS + _RESERVED_SHARE * budget.seconds
        trained = training.train(team, engine, student, stored, timing, plan["steps"], keep_steps)
        start = functools.partial(TensorFlowRuntime, source=options.output, devices=devices.names)
        # 3. Calibration, thresholds and figures
        student = finished(student.weights, trained, start, sets[TRAINING], sets.get(HELD_OUT))
        runtime = start(student)
        evaluator = StudentEvaluator(teacher, student, runtime)
        evaluated = evaluator.evaluate(sets[TRAINING], sets.get(HELD_OUT), gathered.unmeasured)
        size = sum(value.nbytes for value in evaluated.model.weights.values())
        costs = Cost(*plan["teacher_cost"]), cost_of(runtime, student.describe(), size)
        save_student(folder, teacher, evaluated, sets, costs)  # 4. The model folder
    log.info("took %s of %s", in_words(budget.used), in_words(budget.seconds))
    return DistillResult(folder.path, gathered.own, gathered.unlabelled, costs, evaluated.quality)


def distill(config: Config, options: DistillOptions) -> DistillResult | None:
    """`config.model_dir` is the teacher. It returns None on a worker that is not the chief."""
    if "://" in options.output:
        raise UsageError("--output must be a local or mounted folder; mount the bucket")
    work = TaggerFolder(options.output).path / WORK
    team = Team(config.general(), work, Cluster.from_environment())
    return team.run(lambda: _lead(team, config, options))
