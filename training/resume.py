"""What a run inherits from its model folder, and which changes it must refuse."""

from typing import Any

from polytag.settings.config import ALTERNATIVES, FIELDS, Config, make_config
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.training.model_folder import ModelFolder

# These decide the variables, their meaning, or which image comes at which step.
FIXED = (
    "architecture",
    "resnet_size",
    "class_num",
    "image_size",
    "image_channels",
    "resize",
    "batch_norm_epsilon",
    "head",
    "vpl",
    "freeze_stages",
    "freeze_batch_norm",
    "loss",
    "optimizer",
    "ema_decay",
    "batch_size",
    "random_seed",
    "shuffle_buffer",
    "ohem",
    "ohem_ratio",
    "ohem_reuse",
    "keep_best",
    "pretrain_ckpt",
    "recipe",
)
# These describe one launch, so the next does not inherit them.
_PER_LAUNCH = (
    "mode",
    "engine",
    "model_dir",
    "data_dir",
    "tfds_name",
    "tfds_data_dir",
    "visiable_gpu",
    "num_gpus",
    "cpu_devices",
    "data_format",
    "num_preprocess_threads",
    "profile_steps",
    "ask_continue",
    "weights",
)


def previous_run(folder: ModelFolder) -> dict[str, Any] | None:
    """The description of the run to resume. None if the folder holds nothing to lose."""
    if folder.path.exists() and not folder.path.is_dir():
        raise UserError(f"--model_dir {folder.path} is a file, not a folder")
    has_checkpoints = any(folder.path.glob("checkpoints/step-*"))
    if has_checkpoints and folder.description.exists():
        return folder.read_description()
    if has_checkpoints or folder.last.exists() or any(folder.path.glob("*.index")):
        raise UserError(
            f"{folder.path} holds a model that cannot be resumed. To train on from it, give it as "
            "--pretrain_ckpt, with a new --model_dir"
        )
    return None


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def inherit(config: Config, previous: dict[str, Any], folder: ModelFolder) -> Config:
    """Flags that this launch leaves unset keep the values of the run."""
    stored, new = previous["flags"], config.explicit()
    changed = [name for name in new if name in stored and _plain(new[name]) != stored[name]]
    if refused := [f"--{n}={new[n]} (the run has {stored[n]!r})" for n in changed if n in FIXED]:
        raise UserError(
            f"cannot resume {folder.path} with {', '.join(refused)}. Restore the flags, or use a "
            f"new --model_dir, with --pretrain_ckpt={folder.path} to keep the weights"
        )
    for name in changed:
        if name not in _PER_LAUNCH:
            log.info("--%s changes from %s to %s", name, stored[name], new[name])
    old = {name: previous["given"][name] for name in previous["given"] if name in FIELDS}
    old |= {name: stored[name] for name in FIXED if name in stored and name not in old}
    superseded = {name for pair in ALTERNATIVES if new.keys() & pair for name in pair}
    kept = {k: v for k, v in old.items() if k not in superseded and k not in _PER_LAUNCH}
    if not kept.get("class_num"):  # A user's own model has none.
        kept.pop("class_num", None)
    return make_config(kept | new)
