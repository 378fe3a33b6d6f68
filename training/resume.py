"""Whether a model folder holds a run to resume, and whether a run may write there."""

from pathlib import Path
from typing import Any

from polytag.data_processing.pipeline.order import BlockOrder, Order
from polytag.data_processing.records.identity import Identified
from polytag.data_processing.records.split import Split
from polytag.settings.config import TrainingConfig
from polytag.support.errors import UserError
from polytag.support.ownership import Kind, claim
from polytag.training.checkpoints import POINTER, Checkpoints
from polytag.training.model_folder import DESCRIPTION, HISTORY, ModelFolder
from polytag.training.weights_file import WEIGHTS, read_notes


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


def was_trained_on(description: dict[str, Any], data: Identified) -> bool:
    """A run of version 1 has recorded no content, and gets it when it is first resumed."""
    content = description["content"]
    return description["data"] == data.digest() and (not content or data.has_content(content))


def _is_own_or_wrecked(path: Path) -> bool:
    try:
        read_notes(path)
    except UserError:
        return True
    return WEIGHTS.holds(path)


def check_ground(folder: ModelFolder, data: Identified, keeps_best: bool) -> dict[str, Any] | None:
    """Refuses other data than the folder's run had, and other people's files under its names.

    Returns the description of the run to resume.
    """
    earlier, checkpoints = earlier_run(folder), Checkpoints(folder.path)
    if earlier and not was_trained_on(earlier, data):
        raise UserError(
            f"the training data is not what {folder.path} was trained on. Use a new --model_dir, "
            f"with --pretrain_ckpt={folder.path} to keep the weights"
        )
    if checkpoints.root.exists() and not checkpoints.root.is_dir():
        raise UserError(f"{checkpoints.root} is a file, not a folder")
    weights = Kind(WEIGHTS.noun, _is_own_or_wrecked) if earlier else WEIGHTS
    outputs = {folder.description: DESCRIPTION.kind, folder.history: HISTORY.kind}
    outputs |= {checkpoints.pointer: POINTER, folder.last: weights}
    claim(outputs | ({folder.best: weights} if keeps_best else {}))
    return earlier


def choose_order(config: TrainingConfig, data: Identified, earlier: dict[str, Any] | None) -> Order:
    """A run keeps the order that it began with."""
    settings = len(data), config.batch_size, config.random_seed, config.shuffle_buffer
    if isinstance(data, Split) and (not earlier or earlier["order"] == BlockOrder.name):
        return BlockOrder(*settings, data.stretches())
    return Order(*settings)
