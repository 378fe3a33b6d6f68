"""Settings that cannot work together, refused before any work starts."""

from collections.abc import Mapping
from typing import Any

from polytag.evaluation.names import METRIC_NAMES
from polytag.settings.config import Config, make_config
from polytag.support.errors import UsageError, UserError


def native_only(config: Config, workers: int) -> list[str]:
    """The settings in use that the estimator engine lacks."""
    used = {
        "--xla": config.xla,
        "--grad_accum_steps": config.grad_accum_steps > 1,
        "--precision=float16": config.precision == "float16",
        "--ohem=epoch across machines": config.ohem == "epoch" and workers > 1,
    }
    return [name for name, on in used.items() if on]


def check_flags(config: Config) -> None:
    """What can be told from the flags alone."""
    gpus, given = config.visiable_gpu, config.given
    if len(set(gpus)) < len(gpus):
        raise UserError("--visiable_gpu names a GPU twice")
    if gpus and "num_gpus" in given and config.num_gpus != len(gpus):
        raise UserError(f"--num_gpus={config.num_gpus} but --visiable_gpu lists {len(gpus)}")
    if config.engine == "estimator" and (names := native_only(config, 1)):
        raise UserError(f"{', '.join(names)} needs --engine=native")
    if config.ohem == "batch" and config.grad_accum_steps > 1:
        raise UserError("--ohem=batch ranks the whole batch at once; --grad_accum_steps splits it")
    steps = config.profile_steps
    if len(steps) > 2 or steps == (0,) or (len(steps) == 2 and steps[0] > steps[1]):
        raise UserError("--profile_steps takes a number of steps, or FIRST,LAST")
    if config.tfds_name and "data_dir" in given:
        raise UserError("give --data_dir or --tfds_name (with --tfds_data_dir), not both")
    if "://" in config.model_dir:
        raise UserError("--model_dir must be a local or mounted folder; mount the bucket")


def check_watched_metric(config: Config) -> None:
    metric = config.keep_best.rpartition("/")[2]
    if metric and metric not in METRIC_NAMES:
        raise UserError(f"--keep_best={config.keep_best}: choose from {', '.join(METRIC_NAMES)}")


def check_resolved(config: Config, replicas: int) -> None:
    """What depends on the defaults and the devices."""
    check_flags(config)
    if config.precision == "int8":
        raise UserError("--precision=int8 is for a frozen backbone, and so needs --recipe=auto")
    if config.vpl and config.head != "cosine":
        raise UserError("--vpl needs --head=cosine")
    if config.ohem_reuse and config.ohem != "epoch":
        raise UserError("--ohem_reuse needs --ohem=epoch")
    if config.lr_schedule == "milestones" and not config.lr_milestones:
        raise UserError("--lr_schedule=milestones needs --lr_milestones")
    if config.lr_min > config.lr:
        raise UserError(f"--lr_min={config.lr_min} is above --lr={config.lr}")
    if config.head_lr != config.lr and not config.lr:
        raise UserError("--head_lr needs --lr above 0; --freeze_stages=4 trains only the head")
    if config.batch_size % (replicas * config.grad_accum_steps):
        raise UserError(
            f"--batch_size={config.batch_size} is the global batch, and must be a multiple of "
            f"{replicas} devices x {config.grad_accum_steps} accumulation steps"
        )
    exchanges = {
        "--sync_batch_norm": config.sync_batch_norm,
        "--ohem=batch": config.ohem == "batch",
    }
    enclosing = {"--xla": config.xla, "--grad_accum_steps": config.grad_accum_steps > 1}
    for inner, outer in ((a, b) for a in exchanges for b in enclosing):
        if replicas > 1 and exchanges[inner] and enclosing[outer]:
            raise UserError(
                f"{inner} exchanges values between devices in mid-pass, which {outer} rules out"
            )


def checked_config(given: Mapping[str, Any]) -> Config:
    """The config of a command line, whose mistakes are usage errors."""
    try:
        config = make_config(given)
        check_flags(config)
        check_watched_metric(config)
    except UserError as error:
        raise UsageError(str(error)) from None
    return config
