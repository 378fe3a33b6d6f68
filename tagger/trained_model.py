"""A trained tagger, loaded from wherever it is kept."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.data_processing.pipeline.preprocessing import Preprocessing
from polytag.evaluation.ranking import prior_offsets
from polytag.models import importing
from polytag.models.heads import exemplars
from polytag.models.network import Network
from polytag.settings.config import Config, stored_config
from polytag.support.arrays import Arrays
from polytag.support.errors import UserError
from polytag.support.files import existing_folder, read_versioned, write_json
from polytag.tagger.model_fn import Tagger
from polytag.training.model_folder import ModelFolder, read_weights, weights_step

_THRESHOLDS_VERSION = 1


@dataclass(frozen=True)
class Classes:
    names: list[str]
    named: bool = True  # False if the names are only indices.
    parents: list[int] = field(default_factory=list)
    positives: list[int] = field(default_factory=list)  # In the training set.
    known: list[int] = field(default_factory=list)

    @classmethod
    def unnamed(cls, count: int) -> "Classes":
        return cls([str(index) for index in range(count)], named=False)


@dataclass
class TrainedModel:
    network: Network
    config: Config
    classes: Classes
    weights: Arrays
    engine: str = ""
    step: int = -1
    thresholds: np.ndarray | None = None
    skipped: int = 0  # Tensors of the source that are no weights of the network.

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.config.image_size, self.network.channels, self.config.resize)

    @property
    def model_fn(self) -> Tagger:
        return Tagger(self.network, self.config, exemplars.count(self.weights))

    def without_exemplars(self) -> "TrainedModel":
        return dataclasses.replace(self, weights=exemplars.without(self.weights))

    def ranking_offsets(self) -> np.ndarray | float:
        """Added to the logits when an image's classes are ranked."""
        if not self.config.prior_adjust:
            return 0.0
        if not self.classes.positives:
            raise UserError("--prior_adjust needs class frequencies, which imported weights lack")
        return prior_offsets(self.classes.positives, self.classes.known, self.config.prior_adjust)

    def description(self) -> dict[str, Any]:
        return {
            "network": dataclasses.asdict(self.network),
            "preprocessing": dataclasses.asdict(self.preprocessing),
            "classes": vars(self.classes),
        }

    def save_thresholds(self, folder: ModelFolder, thresholds: np.ndarray, **notes: Any) -> None:
        content = {"format_version": _THRESHOLDS_VERSION, "step": self.step} | notes
        content["prior_adjust"] = self.config.prior_adjust
        write_json(folder.thresholds, content | {"thresholds": thresholds.tolist()})


def described_network(description: dict[str, Any], folder: ModelFolder) -> tuple[Network, Classes]:
    if "network" not in description:
        raise UserError(
            f"{folder.path} holds a model_fn's own network; use polytag.predict with it"
        )
    try:
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in description["network"].items()
        }
        return Network(**fields), Classes(**description["classes"])
    except (TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{folder.description} is damaged: {error}") from None


def _from_folder(folder: ModelFolder, which: str) -> TrainedModel:
    description = folder.read_description()
    network, classes = described_network(description, folder)
    config = stored_config(description["flags"], description["given"])
    path = folder.weights_file(which)
    model = TrainedModel(
        network, config, classes, read_weights(path), description["engine"], weights_step(path)
    )
    # Exemplars and thresholds of other weights would mislead.
    if folder.exemplars.exists() and weights_step(folder.exemplars) == model.step:
        model.weights |= read_weights(folder.exemplars)
    if folder.thresholds.exists():
        tuned = read_versioned(folder.thresholds, _THRESHOLDS_VERSION, ("step", "thresholds"))
        if len(tuned["thresholds"]) != network.class_num:
            raise UserError(f"{folder.thresholds} does not have {network.class_num} thresholds")
        if tuned["step"] == model.step:
            model.thresholds = np.asarray(tuned["thresholds"], np.float32)
            model.config = dataclasses.replace(config, prior_adjust=tuned.get("prior_adjust", 0.0))
    return model


def _imported(weights: Arrays, tensors: int, source: str, multi_label: bool) -> TrainedModel:
    network = importing.recognise(weights, source)
    config = Config(loss="adaptive" if multi_label else "softmax", resize="center")
    classes = Classes.unnamed(network.class_num)
    return TrainedModel(network, config, classes, weights, skipped=tensors - len(weights))


def _checkpoint_prefix(path: Path) -> str:
    """The TensorFlow 1 checkpoint that `path` means, or ""."""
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
        shapes = reader.get_variable_to_shape_map()
        weights = {
            name: reader.get_tensor(name) for name in importing.without_training_state(shapes)
        }
    except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
        raise UserError(f"cannot read the checkpoint {prefix}: {str(error)[:200]}") from None
    return _imported(weights, len(shapes), prefix, multi_label="Variable_1" in shapes)


def _from_safetensors(path: Path, source: str) -> TrainedModel:
    tensors = read_weights(path)
    weights = importing.from_torch(tensors) if "conv1.weight" in tensors else tensors
    model = _imported(weights, len(tensors), source, multi_label=False)
    if (settings := path.with_name("config.json")).exists():
        try:
            stated = json.loads(settings.read_text(encoding="utf-8")).get("pretrained_cfg", {})
        except (ValueError, AttributeError) as error:
            raise UserError(f"{settings} is damaged: {error}") from None
        normalisation: dict[str, Any] = {
            k: tuple(stated[k]) for k in ("mean", "std") if k in stated
        }
        model.network = dataclasses.replace(model.network, **normalisation)
    return model


def _download(name: str) -> Path:
    import huggingface_hub  # Slow to import, and rarely needed.

    try:
        huggingface_hub.hf_hub_download(name, "config.json")
        return Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # The hub's client passes on its HTTP library's errors.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"{name} is no local path, and Hugging Face did not serve it: {cause}"
        ) from None


def load_model(model_dir: str | Path, which: str = "auto") -> TrainedModel:
    """Loads a polytag model folder or an ML-Images checkpoint."""
    folder = ModelFolder(model_dir)
    if folder.description.exists():
        return _from_folder(folder, which)
    if prefix := _checkpoint_prefix(folder.path):
        return _from_mlimages(prefix)
    existing_folder(model_dir, "the model folder")
    raise UserError(f"{model_dir} holds no model: it has no model.json and no ML-Images checkpoint")


def load_pretrained(source: str) -> TrainedModel:
    """Also takes a safetensors file or a Hugging Face name."""
    path = Path(source).expanduser()
    if (path / "model.safetensors").is_file():
        path /= "model.safetensors"
    folder = ModelFolder(path.parent)
    if path in (folder.last, folder.best) and folder.description.exists():
        return _from_folder(folder, "best" if path == folder.best else "last")
    if path.is_dir() or _checkpoint_prefix(path):
        return load_model(path)
    if path.is_file():
        return _from_safetensors(path, source)
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and path.suffix != ".safetensors"
    if is_name and not path.parent.is_dir():
        return _from_safetensors(_download(source), source)
    raise UserError(f"--pretrain_ckpt {source} does not exist")
