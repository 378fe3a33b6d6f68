"""Working values for unset flags, from the data and the hardware."""

import dataclasses
import math

from polytag.data_processing.records.manifest import Manifest
from polytag.settings.clock import Clock
from polytag.settings.config import Config
from polytag.tagger.recipes import apply_recipe

IMAGES_PER_DEVICE = 32
DEFAULT_EPOCHS = 30
_WINDOW_BYTES = 32 << 20


def for_tagging(config: Config, data: Manifest, replicas: int) -> Config:
    """Fills in everything, for polytag's own network."""
    config = config.with_defaults(
        class_num=len(data.classes),
        image_channels=config.image_channels if config.pretrain_ckpt else data.channels,
        loss="softmax" if data.single_label else "adaptive",
        batch_size=_batch_size(config, data.images, replicas),
    )
    config = apply_recipe(config, data)
    angular = config.loss == "arcface"
    if angular or config.vpl:
        config = config.with_defaults(head="cosine")
    single_label_area = 0.05 if config.augment == "mlimages" and config.single_label else 0.7
    config = config.with_defaults(
        cosine_scale=64.0 if angular else 20.0,
        pos_weight=12.0 if config.loss == "adaptive" else 1.0,
        resize="crop" if config.augment == "mlimages" else "squash",
        min_crop_area=single_label_area,
    )
    config = for_any_model(config, data.images, replicas)
    # Two windows of encoded images are in memory at a time, so large photos get smaller ones.
    fitting = _WINDOW_BYTES * data.images // sum(shard["bytes"] for shard in data.shards)
    window = min(config.shuffle_buffer, max(8 * config.batch_size, fitting))
    return config.with_defaults(shuffle_buffer=window)


def _batch_size(config: Config, images: int, replicas: int) -> int:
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
        head_lr=config.head_lr or config.lr,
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
        config = config.with_defaults(batch_size=_batch_size(config, images, replicas))
    clock = Clock.of(config, images)
    config = _rates(_length(config, clock), clock)
    epoch = clock.first_epoch
    return config.with_defaults(
        shuffle_buffer=max(2048, 16 * config.batch_size),
        vpl_start=config.max_iter // 4,
        snapshot=min(5000, epoch * math.ceil(100 / epoch)),
        log_interval=min(100, max(1, config.max_iter // 50)),
    )
