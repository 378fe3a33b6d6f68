"""Whether a model folder holds a run to resume."""

from typing import Any

from polytag.support.errors import UserError
from polytag.training.model_folder import ModelFolder


def earlier_run(folder: ModelFolder) -> dict[str, Any] | None:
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


def check_same_data(folder: ModelFolder, digest: str) -> None:
    if (earlier := earlier_run(folder)) and earlier.get("data") != digest:
        raise UserError(
            f"the training data is not what {folder.path} was trained on. Use a new --model_dir, "
            f"with --pretrain_ckpt={folder.path} to keep the weights"
        )
