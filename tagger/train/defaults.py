"""Working values for the tagger's unset options, from the data and the hardware."""

from polytag.data_processing.records.manifest import Manifest
from polytag.losses import LOSSES
from polytag.settings.config import Config
from polytag.settings.defaults import default_batch_size, for_any_model
from polytag.tagger.train.recipes import apply_recipe

_WINDOW_BYTES = 128 << 20


def for_tagging(config: Config, data: Manifest, replicas: int) -> Config:
    """Fills in everything, for polytag's own network."""
    config = config.with_defaults(
        class_num=len(data.classes),
        image_channels=config.image_channels if config.pretrain_ckpt else data.channels,
        loss="softmax" if data.single_label else "adaptive",
        batch_size=default_batch_size(config, data.images, replicas),
    )
    config = apply_recipe(config, data)
    loss, full_recipe = LOSSES.load(config.loss), config.augment == "mlimages"
    config = config.with_defaults(
        head=loss.needs_head or ("cosine" if config.vpl else config.head),
        pos_weight=1.0,
        resize="crop" if full_recipe else "squash",
        min_crop_area=0.05 if full_recipe and loss.single_label else 0.7,
    ).with_defaults(**loss.defaults)
    config = for_length(config, data.images, replicas)
    # Two windows of encoded images are in memory at a time, so large photos get smaller ones.
    fitting = _WINDOW_BYTES * data.images // sum(shard["bytes"] for shard in data.shards)
    window = min(config.shuffle_buffer, max(8 * config.batch_size, fitting))
    return config.with_defaults(shuffle_buffer=window)


def for_length(config: Config, images: int, replicas: int) -> Config:
    """Fills in the length and the rates, and the tagger's options that follow from them."""
    config = for_any_model(config, images, replicas)
    return config.with_defaults(head_lr=config.head_lr or config.lr, vpl_start=config.max_iter // 4)
