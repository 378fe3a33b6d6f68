"""Working values for the unset options of any run."""

import dataclasses
import math

from polytag.flags import OPTIONS
from polytag.settings.clock import Clock
from polytag.settings.config import Config
from polytag.support.console import log

IMAGES_PER_DEVICE = 32
DEFAULT_EPOCHS = 30
_ALWAYS_SHOWN = ("batch_size", "max_iter", "lr", "warmup", "weight_decay")


def default_batch_size(config: Config, images: int, replicas: int) -> int:
    parts = replicas * config.grad_accum_steps
    return parts * max(1, min(IMAGES_PER_DEVICE, images // parts))


def _length(config: Config, clock: Clock) -> Config:
    if "max_iter" in config.given:
        return dataclasses.replace(config, epochs=clock.epoch_at(config.max_iter))
    epochs = config.epochs or DEFAULT_EPOCHS
    return dataclasses.replace(config, epochs=epochs, max_iter=max(1, clock.step_at(epochs)))


def _rates(config: Config, clock: Clock) -> Config:
    scale = config.batch_size / 256
    adam = config.optimizer.startswith("adam")
    config = config.with_defaults(
        lr=config.lr or (0.003 * math.sqrt(min(scale, 1)) if adam else 0.1 * min(scale, 1)),
        weight_decay=0.05 if config.optimizer == "adamw" else 1e-4,
    )
    if "warmup_epochs" in config.given:
        warmup = clock.step_at(config.warmup_epochs)
    elif config.lr_per_epoch or config.lr_schedule in ("exponential", "milestones"):
        warmup = clock.step_at(config.epochs // 20)
    else:
        warmup = round(config.max_iter * (0.1 if adam else 0.05))
    config = config.with_defaults(
        warmup=warmup,
        lr_min=config.lr / 1000,
        lr_warmup=config.lr / 10,
        lr_decay_step=clock.step_at(config.lr_decay_epochs) or math.ceil(0.45 * config.max_iter),
    )
    config = config.with_defaults(lr_warmup_decay_step=max(1, config.warmup // 8))
    stairs = max(1, math.ceil(config.warmup / config.lr_warmup_decay_step))
    rise = config.lr / config.lr_warmup if config.lr and config.lr_warmup else 1.0
    return config.with_defaults(lr_warmup_decay_factor=rise ** (1 / stairs))


def for_any_model(config: Config, images: int, replicas: int) -> Config:
    """Fills in the batch, the length, the rates and the intervals."""
    if not config.batch_size:
        config = config.with_defaults(batch_size=default_batch_size(config, images, replicas))
    clock = Clock.of(images, config.batch_size, config.ohem_ratio if config.ohem == "epoch" else 1)
    config = _rates(_length(config, clock), clock)
    epoch = clock.first_epoch
    return config.with_defaults(
        shuffle_buffer=max(2048, 16 * config.batch_size),
        snapshot=min(5000, epoch * math.ceil(100 / epoch)),
        log_interval=min(100, max(1, config.max_iter // 50)),
    )


def log_derived(config: Config) -> None:
    values = config.values()
    unused: tuple[str, ...] = ("lr_warmup", "lr_decay_step")
    if config.lr_schedule == "piecewise":
        unused = ("lr_min",)
    unused += ("head_lr",) if config.head_lr == config.lr else ()
    unused += () if config.vpl else ("vpl",)
    derived = [
        f"--{name}={value:.4g}" if isinstance(value, float) else f"--{name}={value}"
        for name, value in values.items()
        if name not in config.given
        and not name.startswith(unused)
        and (name in _ALWAYS_SHOWN or value != OPTIONS[name].default)
    ]
    log.info("values for unset flags: %s", " ".join(derived))
