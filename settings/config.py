"""The settings of a run: one frozen, typed object. `flags.py` documents each field."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from polytag.data_processing.limits import MAX_CLASSES
from polytag.support.errors import UserError


def _number(default: Any, low: float = 0, high: float = math.inf, **marks: bool) -> Any:
    """`auto`: derived when unset. `zero_unsets`: 0 means unset. `open`: `low` is excluded."""
    return field(default=default, metadata={"low": low, "high": high, **marks})


def _auto(default: Any) -> Any:
    return field(default=default, metadata={"auto": True})


def _interval(default: Any = 0) -> Any:
    return _number(default, auto=True, zero_unsets=True)


@dataclass(frozen=True)
class Config:
    mode: Literal["train", "eval"] = "train"
    engine: Literal["auto", "native", "estimator"] = "auto"
    recipe: Literal["none", "finetune"] = "none"
    model_dir: str = "./out/checkpoint/"
    log_dir: str = ""
    random_seed: int = _number(1234, 0, 2**32 - 1)

    data_dir: str = "./data/train/"
    tfds_name: str = ""
    tfds_data_dir: str = ""
    eval_split: tuple[str, ...] = ()
    class_num: int = _number(0, 1, MAX_CLASSES, auto=True)
    batch_size: int = _number(0, 1, auto=True)
    image_size: int = _number(224, 8, 8192)
    image_channels: Literal[1, 3] = _auto(3)
    augment: Literal["mlimages", "light", "none"] = "mlimages"
    resize: Literal["crop", "center", "squash", "pad"] = _auto("crop")
    min_crop_area: float = _number(0.7, 0, 1, auto=True, open=True)
    shuffle_buffer: int = _interval(2048)
    num_preprocess_threads: int = _interval()
    max_bad_records: int = _number(0)

    architecture: Literal["mlimages", "standard"] = "mlimages"
    resnet_size: Literal[18, 34, 50, 101, 152, 200] = 101
    batch_norm_decay: float = _number(0.997, 0, 1)
    batch_norm_epsilon: float = _number(1e-5, 0, 1, open=True)
    sync_batch_norm: bool = False
    head: Literal["linear", "csra", "cosine"] = "linear"
    csra_lambda: float = _number(0.1)
    csra_temperature: float = _number(1.0, open=True)
    cosine_scale: float = _number(20.0, open=True, auto=True)
    vpl: bool = False
    vpl_start: int = _number(0, auto=True)
    vpl_max_age: int = _number(200)
    vpl_weight: float = _number(0.15, 0, 1)

    pretrain_ckpt: str = ""
    freeze_stages: Literal[0, 1, 2, 3, 4] = 0
    freeze_batch_norm: bool = False
    head_lr: float = _number(0.0, open=True, auto=True)
    ema_decay: float = _number(0.0, 0, 1)
    exemplars: bool = False

    loss: Literal["adaptive", "bce", "focal", "asl", "softmax", "arcface"] = _auto("adaptive")
    mask_thres: float = _number(0.7, 0, 1, open=True)
    neg_select: float = _number(0.3, 0, 1)
    pos_weight: float = _number(12.0, open=True, auto=True)
    focal_gamma: float = _number(2.0)
    asl_gamma_pos: float = _number(0.0)
    asl_gamma_neg: float = _number(4.0)
    asl_margin: float = _number(0.05, 0, 1)
    arcface_margin: float = _number(0.5, 0, math.pi / 2)
    ohem: Literal["none", "epoch", "batch"] = "none"
    ohem_ratio: float = _number(0.8, 0, 1, open=True)
    ohem_reuse: bool = False

    optimizer: Literal["mom", "sgd", "sgdw", "adam", "adamw"] = "mom"
    opt_momentum: float = _number(0.9, 0, 1)
    weight_decay: float = _number(1e-4, auto=True)
    clip_norm: float = _number(0.0)
    grad_accum_steps: int = _number(1, 1, 256)

    max_iter: int = _number(0, 1, auto=True)
    epochs: float = _number(0.0, open=True, auto=True)
    lr_schedule: Literal["piecewise", "cosine", "exponential", "milestones"] = "piecewise"
    lr: float = _number(0.0, auto=True)
    lr_min: float = _number(0.0, auto=True)
    warmup: int = _number(0, auto=True)
    warmup_epochs: float = _number(0.0, auto=True)
    lr_warmup: float = _number(0.0, auto=True)
    lr_warmup_decay_step: int = _interval()
    lr_warmup_decay_factor: float = _number(1.0, open=True, auto=True)
    lr_decay_step: int = _interval()
    lr_decay_epochs: float = _interval(0.0)
    lr_decay_factor: float = _number(0.1, open=True)
    lr_cycle_steps: int = _interval()
    lr_cycle_epochs: float = _interval(0.0)
    lr_cycle_growth: float = _number(2.0, 1)
    lr_peak_decay: float = _number(0.5, 0, 1)
    lr_cooldown_steps: int = _number(0)
    lr_cooldown_epochs: float = _number(0.0)
    lr_per_epoch: bool = False
    lr_decay_rate: float = _number(0.1)
    lr_milestones: tuple[int, ...] = ()

    snapshot: int = _interval()
    max_to_keep: int = _number(5)
    log_interval: int = _interval()
    test_interval: int = _interval()
    keep_best: str = ""
    early_stop_patience: int = _number(0)
    ask_continue: float = _number(0.0)
    signal_exit_status: int = _number(0, 0, 255)
    profile_steps: tuple[int, ...] = ()

    weights: Literal["auto", "best", "last"] = "auto"
    scores: Literal["auto", "sigmoid", "softmax"] = "auto"
    prior_adjust: float = _number(0.0, auto=True)

    visiable_gpu: tuple[int, ...] = ()
    num_gpus: int = _number(0, auto=True)
    cpu_devices: int = _number(1, 1, 64)
    data_format: Literal["NHWC", "NCHW", "channels_last", "channels_first"] = "NHWC"
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    xla: bool = False

    # The fields that the user set. Defaults and recipes never touch them.
    given: frozenset[str] = frozenset()

    @property
    def single_label(self) -> bool:
        return self.loss in ("softmax", "arcface")

    @property
    def softmax_scores(self) -> bool:
        return self.single_label if self.scores == "auto" else self.scores == "softmax"

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS}

    def explicit(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS if name in self.given}

    def with_defaults(self, **values: Any) -> "Config":
        """Sets those of the fields that the user did not."""
        return dataclasses.replace(self, **{k: v for k, v in values.items() if k not in self.given})


FIELDS = {item.name: item for item in dataclasses.fields(Config) if item.name != "given"}
# Two ways to say one thing.
ALTERNATIVES = (
    ("max_iter", "epochs"),
    ("warmup", "warmup_epochs"),
    ("lr_decay_step", "lr_decay_epochs"),
    ("lr_cycle_steps", "lr_cycle_epochs"),
    ("lr_cooldown_steps", "lr_cooldown_epochs"),
)


def _checked(name: str, value: Any) -> Any:
    kind, marks = FIELDS[name].type, FIELDS[name].metadata
    options = typing.get_args(kind)
    if typing.get_origin(kind) is Literal:
        for option in options:
            if str(option).lower() == str(value).lower():
                return option
        raise ValueError(f"must be one of {', '.join(map(str, options))}")
    if typing.get_origin(kind) is tuple:
        parts = value if isinstance(value, list | tuple) else str(value).split(",")
        texts = [str(part).strip() for part in parts if str(part).strip()]
        if options[0] is int and not all(text.isdecimal() for text in texts):
            raise ValueError("must be whole numbers from 0, separated by commas")
        return tuple(options[0](text) for text in texts)
    if kind is str:
        return str(value)
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError("must be true or false")
        return value
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise ValueError("must be a number") from None
    if not math.isfinite(number) or (kind is int and number != int(number)):
        raise ValueError("must be a whole number" if kind is int else "must be finite")
    if number < marks["low"] or (marks.get("open") and number == marks["low"]):
        raise ValueError(f"must be {'above' if marks.get('open') else 'at least'} {marks['low']}")
    if number > marks["high"]:
        raise ValueError(f"must be at most {marks['high']}")
    return int(number) if kind is int else number


def make_config(settings: Mapping[str, Any]) -> Config:
    """Checks each setting by itself. `checks.py` checks how they combine."""
    values = {}
    for name, value in settings.items():
        if name not in FIELDS:
            raise UserError(f"unknown setting {name!r}; `polytag train --help` lists them")
        try:
            checked = _checked(name, value)
        except ValueError as error:
            raise UserError(f"--{name}={value} {error}") from None
        if checked != 0 or not FIELDS[name].metadata.get("zero_unsets"):
            values[name] = checked
    for first, second in ALTERNATIVES:
        if first in values and second in values:
            raise UserError(f"give --{first} or --{second}, not both")
    return Config(**values, given=frozenset(values))


def stored_config(values: Mapping[str, Any], given: Mapping[str, Any]) -> Config:
    """A resolved config back from JSON."""
    known: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in values.items() if k in FIELDS
    }
    return Config(**known, given=frozenset(given))
