"""`--recipe`: bundles of defaults. docs/fine-tuning.md has the measurements behind them."""

import math

from polytag.data_processing.records.manifest import Manifest
from polytag.losses import LOSSES
from polytag.models.backbones import BACKBONES
from polytag.models.heads.kernel_ridge import MAX_EXACT_CELLS, MAX_EXACT_IMAGES
from polytag.settings.config import Config

FINETUNE_WEIGHTS = "timm/resnet50.a1_in1k"


def allows_exemplars(data: Manifest) -> bool:
    return data.images <= MAX_EXACT_IMAGES and data.images * len(data.classes) <= MAX_EXACT_CELLS


def starting_weights(config: Config) -> Config:
    """Applied first, since the weights decide the architecture."""
    if config.recipe == "finetune":
        return config.with_defaults(pretrain_ckpt=FINETUNE_WEIGHTS)
    return config


def _from_scratch(config: Config, data: Manifest) -> Config:
    if not config.pretrain_ckpt:
        depth = 18 if data.images < 100_000 else 50
        config = config.with_defaults(architecture="standard", resnet_size=depth)
    return config.with_defaults(optimizer="adamw", lr_schedule="cosine", augment="crop")


def fine_tuning_epochs(images: int) -> int:
    """Small sets need more passes to get enough steps; large ones need fewer."""
    return min(30, max(4, round(10 * (4000 / images) ** 0.35)))


def apply_recipe(config: Config, data: Manifest) -> Config:
    if config.recipe == "none":
        return config
    if config.recipe == "scratch":
        return _from_scratch(config, data)
    own = dict(BACKBONES.create(config.architecture, {}).fine_tuning())
    rate, head_rate = own.pop("lr"), own.pop("head_lr")
    config = config.with_defaults(
        **own,
        optimizer="adamw",
        lr_schedule="cosine",
        augment="crop",
        exemplars=allows_exemplars(data),
        loss=config.loss if LOSSES.load(config.loss).single_label else "bce",
        lr=rate * math.sqrt(config.batch_size / 32),
        epochs=float(fine_tuning_epochs(data.images)),
    )
    return config.with_defaults(head_lr=config.lr * round(head_rate / rate, 6))
