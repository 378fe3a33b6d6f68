"""Loads a model from a model folder, an ML-Images checkpoint, a safetensors file or the hub."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import tensorflow as tf

from polytag.models.backbones import BACKBONES
from polytag.models.backbones.siglip_dinov2 import SECOND, SigLIPWithDINOv2
from polytag.models.heads.base import BIAS, HEAD
from polytag.settings.config import stored_config
from polytag.support.arrays import Arrays
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import existing_folder
from polytag.tagger.model import hub
from polytag.tagger.model.derived import read_model
from polytag.tagger.model.description import Classes
from polytag.tagger.model.export_format import DESCRIPTION
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.weights_file import read_weights

_MLIMAGES_TRAINING_STATE = re.compile(r"global_step|Variable(_\d+)?|.*/Momentum")


def recognise(tensors: Arrays, source: str, hub_config: Any, loss: str = "softmax") -> TrainedModel:
    """Returns the model that these tensors fill exactly, with or without a linear head."""
    for name in BACKBONES:
        try:
            if found := BACKBONES.load(name).recognise(tensors, hub_config):
                break
        except UserError as error:
            raise UserError(f"{source}: {error}") from None
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise UserError(
                f"{source} is not the {name} network that its config.json describes: {error!r}"
            ) from None
    else:
        asked = hub_config.get("model_type") or hub_config.get("architecture")
        what = f"is a {asked} model, and so" if asked else "has no config.json, and its tensors are"
        raise UserError(f"{source} {what} none of the backbones {', '.join(BACKBONES)}")
    backbone, weights = found
    classes = Classes.unnamed(len(weights.get(BIAS, ())))
    settings = {
        "architecture": name,
        "class_num": len(classes.names),
        "loss": loss,
        "resize": "center",
        "shrink": "jpeg",
        "colour_profiles": False,
    }
    config = stored_config({**settings, **backbone.defaults(), **vars(backbone)}, {})
    model = TrainedModel(backbone, config, classes, weights, imported=True)
    needed = {
        n: v[0] for n, v in model.trace()[0].items() if classes.names or not n.startswith(HEAD)
    }
    shapes = {n: value.shape for n, value in weights.items()}
    if odd := sorted(n for n in needed.keys() | shapes.keys() if needed.get(n) != shapes.get(n)):
        state = "missing" if odd[0] not in shapes else "unexpected or of another shape"
        raise UserError(
            f"{source} does not fit the {backbone}: {odd[0]} is {state} "
            f"({len(odd)} differences in all)"
        )
    model.skipped = max(0, len(tensors) - len(weights))
    return model


def _checkpoint_prefix(path: Path) -> str:
    """Returns the TensorFlow 1 checkpoint that `path` means, or ""."""
    if path.is_dir():
        # ML-Images' `checkpoint` file holds absolute paths, which a copied folder outlives.
        indexes = sorted(
            path.glob("*.index"), key=lambda p: [int(n) for n in re.findall(r"\d+", p.name)]
        )
        return str(indexes[-1].with_suffix("")) if indexes else ""
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    return prefix if Path(prefix + ".index").exists() else ""


def _from_mlimages(prefix: str) -> TrainedModel:
    try:
        reader = tf.train.load_checkpoint(prefix)
        names = reader.get_variable_to_shape_map()
        weights = {
            n: reader.get_tensor(n) for n in names if not _MLIMAGES_TRAINING_STATE.fullmatch(n)
        }
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        raise UserError(f"cannot read the checkpoint {prefix}: {str(error)[:200]}") from None
    model = recognise(weights, prefix, {}, "adaptive" if "Variable_1" in names else "softmax")
    model.weights_file = Path(prefix).name
    model.skipped += len(names) - len(weights)
    return model


def _from_safetensors(path: Path, source: str) -> TrainedModel:
    return recognise(read_weights(path), source, hub.read_config(path))


def load_model(model_dir: str | Path, which: str = "auto", **changes: Any) -> TrainedModel:
    """Loads a polytag model folder or an ML-Images checkpoint. `changes` override its flags."""
    folder = TaggerFolder(model_dir)
    folder.recover()
    if folder.description.exists():
        model = read_model(folder, which, changes)
        for reason in folder.ignored:
            log.warning("not used: %s", reason)
        return model
    if prefix := _checkpoint_prefix(folder.path):
        log.info("using the checkpoint %s", prefix)
        model = _from_mlimages(prefix)
        model.config = dataclasses.replace(model.config, **changes)
        return model
    existing_folder(model_dir, "the model folder")
    if (folder.path / DESCRIPTION).exists():
        raise UserError(f"{model_dir} is an export; this needs the model folder that it came from")
    raise UserError(f"{model_dir} holds no model: it has no model.json and no ML-Images checkpoint")


def parts_of(source: str) -> list[str]:
    """FIRST+SECOND names two backbones, unless it is a path."""
    return [source] if Path(source).expanduser().exists() else source.split("+", 1)


def _joined(first: TrainedModel, second: TrainedModel) -> TrainedModel:
    backbone = SigLIPWithDINOv2.of(first.backbone, second.backbone)
    weights = {
        prefix + name: value
        for prefix, part in (("", first), (SECOND, second))
        for name, value in part.weights.items()
        if not name.startswith(HEAD)
    }
    config = stored_config({"architecture": "siglip_dinov2", **backbone.defaults()}, {})
    return TrainedModel(backbone, config, Classes.unnamed(0), weights, imported=True)


def load_pretrained(source: str) -> TrainedModel:
    """Loads what `load_model` does, a safetensors file, a Hugging Face name, or two of these."""
    if len(parts := parts_of(source)) == 2 and all(parts):
        return _joined(*map(load_pretrained, parts))
    path = Path(source).expanduser()
    if (path / "model.safetensors").is_file():
        path /= "model.safetensors"
    folder = TaggerFolder(path.parent)
    if path in (folder.last, folder.best) and folder.description.exists():
        return read_model(folder, "best" if path == folder.best else "last")
    if path.is_dir() or _checkpoint_prefix(path):
        return load_model(path)
    if path.is_file():
        return _from_safetensors(path, source)
    if hub.is_hub_name(source):
        return _from_safetensors(hub.download_weights(source), source)
    raise UserError(f"--pretrain_ckpt {source} does not exist")
