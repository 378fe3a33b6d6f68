"""The flags of `train.py`, by topic. Types, ranges and defaults are in `training/config.py`."""

from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

from absl import flags

from polytag.settings.checks import check_flags, check_watched_metric
from polytag.settings.config import FIELDS, Config, make_config
from polytag.support import cli
from polytag.support.console import log
from polytag.support.errors import UserError

GROUPS = {
    "Run": {
        "mode": "Train (resuming if the model folder has a run), or evaluate.",
        "engine": "auto takes the folder's engine, else tf.estimator where TensorFlow has it.",
        "recipe": "finetune sets the best known fine-tuning settings; explicit flags win.",
        "model_dir": "Where checkpoints, weights, history and metrics go.",
        "log_dir": "Where TensorBoard's files go. Unset: MODEL_DIR/logs.",
        "random_seed": "Seeds the weights, the data order, augmentation and the loss's draws.",
    },
    "Data": {
        "data_dir": "Holds train/ and optionally val/, or the training shards themselves.",
        "tfds_name": "A prepared TFDS data set, by name or folder, in place of --data_dir.",
        "tfds_data_dir": "Where TFDS keeps its data sets. Unset: TFDS's default.",
        "eval_split": "Validation splits under --data_dir, separated by commas. Unset: val.",
        "class_num": "The number of classes. Unset: that of the records.",
        "batch_size": "Images per optimizer step, over all devices. Unset: 32 per device.",
        "image_size": "The side of the network's square input.",
        "image_channels": "Unset: 1 for grey arrays trained from scratch, else 3.",
        "augment": "mlimages crops, flips, rotates and jitters colour; light only crops and flips.",
        "resize": "How a whole image becomes a square: its central 80 % (crop), the central square "
        "at 224/256 (center), stretched (squash), or with black bars (pad). Unset: crop under "
        "--augment=mlimages, else squash.",
        "min_crop_area": "The smallest training crop. Unset: 0.7, but 0.05 for single-label "
        "training under --augment=mlimages.",
        "shuffle_buffer": "Encoded images mixed at a time. Unset: 2048 or 16 batches, whichever is "
        "more; for large images what fits 32 MB, but at least 8 batches.",
        "num_preprocess_threads": "Images decoded at a time. Unset: one per core.",
        "max_bad_records": "Check every record first, and skip up to this many bad ones per split.",
    },
    "Network": {
        "architecture": "ML-Images' pre-activation ResNet, or the standard one (v1.5).",
        "resnet_size": "Depth.",
        "batch_norm_decay": "Momentum of the moving statistics. Unless given, it ramps up to the "
        "default, so that short runs evaluate properly.",
        "batch_norm_epsilon": "Added to the variance.",
        "sync_batch_norm": "Take batch statistics over all devices.",
        "head": "The classifier on top of the feature map.",
        "csra_lambda": "Weight of the csra head's attention.",
        "csra_temperature": "Sharpness of the csra head's attention.",
        "cosine_scale": "Scale of the cosine head. Unset: 20, or 64 under arcface.",
        "vpl": "Mix recent features into the cosine head's class weights while training.",
        "vpl_start": "The step at which VPL starts. Unset: a quarter of the run.",
        "vpl_max_age": "Steps for which VPL uses a stored feature.",
        "vpl_weight": "Share of the stored feature.",
    },
    "Fine-tuning": {
        "pretrain_ckpt": "Starting weights: a model folder, an ML-Images checkpoint, a safetensors "
        "file, or a Hugging Face name such as timm/resnet50.a1_in1k.",
        "freeze_stages": "Freeze the stem and this many stages; 4 trains only the head.",
        "freeze_batch_norm": "Normalise with the moving statistics, and leave them as they are.",
        "head_lr": "The head's rate where the rest has --lr. Unset: --lr.",
        "ema_decay": "The model is a moving average of the weights with this decay; 0 is off.",
        "exemplars": "After training, add a second opinion from each image's likeness to the "
        "training images, unless it lowers validation mAP. For up to 16,000 images.",
    },
    "Loss and mining": {
        "loss": "Unset: adaptive, or softmax for records with one integer label.",
        "mask_thres": "The confidence from which a class counts as present.",
        "neg_select": "The chance that the adaptive loss uses an absent class.",
        "pos_weight": "Weight of positives in adaptive, bce and focal. Unset: 12, 1 and 1.",
        "focal_gamma": "The focal loss's exponent.",
        "asl_gamma_pos": "The asymmetric loss's exponent for positives.",
        "asl_gamma_neg": "The asymmetric loss's exponent for negatives.",
        "asl_margin": "The asymmetric loss ignores negatives that score below this.",
        "arcface_margin": "ArcFace's margin, in radians.",
        "ohem": "Hard example mining: the hardest images of each epoch, or of each batch.",
        "ohem_ratio": "The share of images that mining keeps.",
        "ohem_reuse": "Epoch mining reuses training's errors, and scores only skipped images.",
    },
    "Optimizer": {
        "optimizer": "mom and sgdw use momentum; sgdw and adamw decouple the weight decay.",
        "opt_momentum": "Momentum of mom and sgdw.",
        "weight_decay": "Unset: 1e-4, or 0.05 for adamw.",
        "clip_norm": "The largest global norm of the gradient; 0 is off.",
        "grad_accum_steps": "Compute each batch in this many portions, to save memory.",
    },
    "Length and learning rate": {
        "max_iter": "The step to reach.",
        "epochs": "The length in epochs instead. With neither: 30.",
        "lr_schedule": "The rate's course after the warm-up.",
        "lr": "The peak rate. Unset: 0.1 x batch / 256, or 0.003 x sqrt(batch / 256) for adam and "
        "adamw, with the batch counted up to 256.",
        "lr_min": "The floor of cosine and exponential. Unset: --lr / 1000.",
        "warmup": "Warm-up in steps. Unset: 5 % of the run, or 10 % for adam and adamw.",
        "warmup_epochs": "Warm-up in epochs instead.",
        "lr_warmup": "piecewise: the first rate. Unset: --lr / 10.",
        "lr_warmup_decay_step": "piecewise: steps per warm-up stair. Unset: eight stairs.",
        "lr_warmup_decay_factor": "piecewise: the rise per stair. Unset: what reaches --lr.",
        "lr_decay_step": "piecewise: steps between drops. Unset: 45 % of the run.",
        "lr_decay_epochs": "piecewise: epochs between drops instead.",
        "lr_decay_factor": "piecewise and milestones: the factor of each drop.",
        "lr_cycle_steps": "cosine: steps of the first cycle. Unset: one cycle for the whole run.",
        "lr_cycle_epochs": "cosine: epochs of the first cycle instead.",
        "lr_cycle_growth": "cosine: each cycle is this many times longer than the last.",
        "lr_peak_decay": "cosine: each peak is this share of the last.",
        "lr_cooldown_steps": "cosine: steps at --lr_min after each cycle.",
        "lr_cooldown_epochs": "cosine: epochs at --lr_min instead.",
        "lr_per_epoch": "cosine: change the rate once per epoch.",
        "lr_decay_rate": "exponential: the rate falls by exp(-this) per epoch.",
        "lr_milestones": "milestones: the epochs at which the rate drops, separated by commas.",
    },
    "Saving, watching and stopping": {
        "snapshot": "Steps between checkpoints. Unset: whole epochs, within 100 to 5000 steps.",
        "max_to_keep": "Checkpoints to keep; 0 keeps all.",
        "log_interval": "Steps between summaries. Unset: 2 % of the run, at most 100.",
        "test_interval": "Steps between validations. Unset: each epoch.",
        "keep_best": "Keep the weights with the best METRIC or SPLIT/METRIC, such as mAP.",
        "early_stop_patience": "Stop after this many validations without a new best; 0 is off.",
        "ask_continue": "At each epoch's end ask whether to go on, and wait this many seconds.",
        "signal_exit_status": "The exit status of a run that SIGTERM or Ctrl-C stopped.",
        "profile_steps": "Trace N steps, or the steps FIRST,LAST, for TensorBoard's profiler.",
    },
    "Using a model": {
        "weights": "auto takes the best weights if the run kept them, else the last.",
        "scores": "auto takes softmax for single-label models and sigmoid for the rest.",
        "prior_adjust": "Rank an image's tags by logit - this x log(class frequency), which helps "
        "rare tags into the top k. Unset: the model's value, at first 0.",
    },
    "Hardware": {
        "visiable_gpu": "GPU ids, separated by commas. Unset: all.",
        "num_gpus": "Use the first N GPUs; 0 uses the CPU.",
        "cpu_devices": "Without a GPU, split the CPU into logical devices, to try out mirroring.",
        "data_format": "The layout on GPUs. Weights are the same in all.",
        "precision": "Of the backbone while training. Weights, head and loss stay float32.",
        "xla": "Compile the forward and backward pass with XLA.",
    },
}
ALIASES = {
    "visible_gpu": "visiable_gpu",
    "weight_decay_rate": "weight_decay",
    "batch_norm_elipson": "batch_norm_epsilon",
}
SWITCHES = {
    "restore": "Implied by --pretrain_ckpt.",
    "FixBlock2": "The same as --freeze_stages=2.",
    "with_bbox": "No effect.",
}
NO_EFFECT = (
    "file_shuffle_buffer",
    "test_iter",
    "prof_interval",
    "tmp_model_dir",
    "epoch_iter",
    "drop_rate",
    "piclist",
    "interval",
    "start",
)
HELP = {name: text for group in GROUPS.values() for name, text in group.items()}


def describe(name: str) -> str:
    """A flag's help, with its choices and its default."""
    kind, default = FIELDS[name].type, FIELDS[name].default
    text = HELP[name]
    if get_origin(kind) is Literal:
        text += f" One of {', '.join(map(str, get_args(kind)))}."
    if not FIELDS[name].metadata.get("auto") and kind is not bool and default not in ("", ()):
        text += f" Default: {default}."
    return text


def define(values: flags.FlagValues, names: Sequence[str]) -> None:
    """Defines flags of `train.py` on another command's `values` too."""
    for name in names:
        definer = flags.DEFINE_boolean if FIELDS[name].type is bool else flags.DEFINE_string
        definer(name, None, describe(name), flag_values=values)
    for alias, name in ALIASES.items():
        if name in names:
            flags.DEFINE_alias(alias, name, flag_values=values)
            values[alias].help = f"The same as --{name}."


def config_from(values: flags.FlagValues, names: Sequence[str], **more: Any) -> Config:
    given = {name: values[name].value for name in names if values[name].value is not None}
    try:
        config = make_config(given | more)
        check_flags(config)
        check_watched_metric(config)
    except UserError as error:
        raise cli.UsageError(str(error)) from None
    return config


def parse(argv: Sequence[str], about: str | None = "") -> Config:
    values = flags.FlagValues()
    define(values, list(HELP))
    for name, text in SWITCHES.items():
        flags.DEFINE_boolean(name, None, text, flag_values=values)
    for name in NO_EFFECT:
        flags.DEFINE_string(name, None, "No effect.", flag_values=values)
    groups = {title: list(group) for title, group in GROUPS.items()}
    groups["Kept for ML-Images' scripts"] = [*ALIASES, *SWITCHES, *NO_EFFECT]
    cli.parse(values, argv, about, groups=groups)

    if values["FixBlock2"].value and values["freeze_stages"].value not in (None, "2"):
        raise cli.UsageError("--FixBlock2 means --freeze_stages=2; give only one of them")
    if values["restore"].value and not values["pretrain_ckpt"].value:
        raise cli.UsageError("--restore needs --pretrain_ckpt; a run resumes by itself")
    config = config_from(
        values, list(HELP), **{"freeze_stages": 2} if values["FixBlock2"].value else {}
    )
    if idle := [f"--{name}" for name in (*NO_EFFECT, "with_bbox") if values[name].present]:
        log.info("no effect in polytag: %s", ", ".join(idle))
    return config
