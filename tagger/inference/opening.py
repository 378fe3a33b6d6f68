"""Opens a model folder, a checkpoint or an export. ONNX and LiteRT need no TensorFlow."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polytag.data_processing.records.seen_images import SeenImages
from polytag.evaluation.familiarity import FEWEST_GROUPS, Familiarity
from polytag.evaluation.figures import FIT
from polytag.support.errors import DamagedError, UsageError, UserError, op_cause
from polytag.support.extras import needing
from polytag.support.files import file_digest
from polytag.support.process import load_tensorflow
from polytag.support.replacement import Staging
from polytag.tagger.inference.litert_runtime import LiteRtRuntime
from polytag.tagger.inference.onnx_runtime import OnnxRuntime
from polytag.tagger.inference.runtime import Runtime
from polytag.tagger.model.description import Description
from polytag.tagger.model.export_format import DESCRIPTION, FAMILIARITY, FILES, FORMAT, described

if TYPE_CHECKING:
    from polytag.settings.config import Config
    from polytag.tagger.model.trained_model import TrainedModel
    from polytag.training.engines.devices import Devices

_AGAIN = "copy or export it again"
# These flags may differ from a model's own while it is used, and the next must agree with them.
_CHANGES = ("image_size", "resize", "scores", "prior_adjust")
_CHECKED = ("class_num", "resnet_size", "head", "architecture")


@dataclass
class OpenedModel:
    path: str
    description: Description
    origin: dict[str, Any]  # Says in a result which weights these are.
    digest: str  # Of the weights, or of an export's files.
    start_runtime: Callable[[], Runtime]
    config: Any  # The `Config` that it was opened with. `load` has none, since that needs absl.
    trained: "TrainedModel | None" = None  # An export has none.

    @functools.cached_property
    def runtime(self) -> Runtime:
        return self.start_runtime()

    @functools.cached_property
    def seen(self) -> SeenImages | None:
        """Its training images, or None if it does not say."""
        if not self.trained:
            return SeenImages.read(export_folder(self.path) or Path(self.path))
        from polytag.tagger.model.own_records import seen_images

        return seen_images(self.trained, self.path)

    @functools.cached_property
    def familiarity(self) -> Familiarity | None:
        """A fit has its own. Any other model's is made from its training images, if at hand."""
        if not self.trained:
            return _exported_familiarity(export_folder(self.path) or Path(self.path))
        from polytag.tagger.inference.training_features import familiarity_of

        return Familiarity.among(self.trained.weights) or familiarity_of(self.trained, self.path)

    @functools.cached_property
    def heatmap_runtime(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """Takes one model input, and gives [rows, columns, classes]. An export has none."""
        if not self.trained:
            return None
        from polytag.tagger.inference.tensorflow_runtime import heatmap_function

        return heatmap_function(self.trained)

    def needed_familiarity(self) -> Familiarity:
        if self.familiarity:
            return self.familiarity
        source = "its training images in their place" if self.trained else "a model from `fit`"
        raise UserError(
            f"{self.path} cannot tell which photos are unfamiliar. That needs {source}, with at "
            f"least {FEWEST_GROUPS} different scenes"
        )

    @property
    def choices(self) -> dict[str, str]:
        """What images have chosen of the model, including its weights, each with a sample."""
        own = self.trained.choices if self.trained else self.seen.chosen_on if self.seen else {}
        return {**own, **({FIT: self.seen.sample} if self.seen else {})}


def export_folder(place: str) -> Path | None:
    """Returns the folder of the export that `place` means, which may be one of its files."""
    path = Path(place).expanduser()
    if path.is_file() and path.name in (DESCRIPTION, *(names[0] for names in FILES.values())):
        path = path.parent
    if not path.is_dir():
        return None
    Staging(path, "export").recover()
    if (path / DESCRIPTION).exists():
        return path
    has_network = any((path / names[0]).exists() for names in FILES.values())
    if has_network and not (path / "model.json").exists():
        raise UserError(f"{path / DESCRIPTION} is missing; copy all files of an export together")
    return None


def _verified_digest(folder: Path, names: Sequence[str], listed: Mapping[str, str]) -> str:
    """Version 1 lists its files without digests, and needs none but those that TensorFlow reads."""
    found = []
    for name in filter(listed.__contains__, names):
        if (folder / name).is_file():
            found.append(file_digest(folder / name))
            if listed[name] not in ("", found[-1]):
                raise DamagedError(
                    folder / name, f"it is not the file that {DESCRIPTION} lists", _AGAIN
                )
        elif listed[name]:
            raise UserError(f"{folder / name} is missing; {_AGAIN}")
    return " ".join(found)


def _exported_familiarity(folder: Path) -> Familiarity | None:
    if not _verified_digest(folder, [FAMILIARITY], FORMAT.read(folder / DESCRIPTION)["files"]):
        return None
    with np.load(folder / FAMILIARITY) as arrays:
        return Familiarity.among(arrays)


def start_devices(config: "Config") -> "Devices":
    load_tensorflow()
    from polytag.training.engines.devices import set_up_devices

    return set_up_devices(config.general())


def _refuse_flags(config: "Config", model: OpenedModel, shares_devices: bool) -> None:
    """An export has its scores fixed, and only a SavedModel runs on TensorFlow's devices."""
    if fixed := sorted(config.given & {*_CHANGES, *_CHECKED[1:], "weights"}):
        raise UsageError(f"--{fixed[0]} is for a model folder, and {model.path} is an export")
    gpus = [name for name in ("visiable_gpu", "num_gpus") if getattr(config, name)]
    if gpus and not shares_devices and model.origin["export"] != "savedmodel":
        raise UsageError(f"--{gpus[0]} chooses TensorFlow's GPUs, and {model.path} runs without it")
    if config.class_num not in (0, classes := len(model.description.classes.names)):
        raise UserError(f"--class_num={config.class_num}, but {model.path} has {classes}")


def _export_runtime(kind: str, path: Path, about: Description, config: "Config | None") -> Runtime:
    if kind != "savedmodel":
        on_cpu = config is not None and config.explicit().get("num_gpus") == 0
        return OnnxRuntime(path, not on_cpu) if kind == "onnx" else LiteRtRuntime(path, about)
    with needing("", f"{path.parent} is a SavedModel, and running one"):
        load_tensorflow()
        from polytag.tagger.inference.saved_model_runtime import SavedModelRuntime
    if config:
        start_devices(config)
    return SavedModelRuntime(path.parent, about.preprocessing)


def _open_export(place: str, folder: Path, config: "Config | None") -> OpenedModel:
    content = FORMAT.read(folder / DESCRIPTION)
    if (kind := content["format"]) not in FILES:
        raise DamagedError(folder / DESCRIPTION, f"{kind!r} is no format", _AGAIN)
    description, path = described(content, folder / DESCRIPTION), folder / FILES[kind][0]

    def start() -> Runtime:
        try:
            return _export_runtime(kind, path, description, config)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # Each runtime has error types of its own.
            raise UserError(f"this runtime cannot open {path}: {op_cause(error)}") from None

    weights = content["weights"] if isinstance(content.get("weights"), dict) else {}
    origin = {"step": weights.get("step"), "weights": weights or None, "export": kind}
    digest = _verified_digest(folder, FILES[kind], content["files"])
    return OpenedModel(place, description, origin, digest, start, config)


def open_trained(place: str, config: "Config | None" = None, regions: bool = False) -> OpenedModel:
    """Opens a model folder or a checkpoint. With `regions`, its runtime scores boxes."""
    with needing("", f"{place} is no export, and opening a model folder"):
        load_tensorflow()
        from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime
        from polytag.tagger.model.loading import load_model

    devices, given = (start_devices(config).names, config.explicit()) if config else ([], {})
    changes = {name: given[name] for name in _CHANGES if name in given}
    model = load_model(place, given.get("weights", "auto"), **changes)
    for name in _CHECKED:
        if given.get(name, own := getattr(model.config, name)) != own:
            raise UserError(f"--{name}={given[name]}, but {place} has {own}")
    start = functools.partial(TensorFlowRuntime, model, place, devices, regions)
    origin = {"step": model.step, "weights": (weights := model.provenance())}
    return OpenedModel(place, model.describe(), origin, weights["digest"], start, config, model)


def open_model(
    place: str, config: "Config | None" = None, regions: bool = False, shares_devices: bool = False
) -> OpenedModel:
    """`config` has the devices and the flags that change a model. An export refuses what it cannot
    serve, but lets the devices pass if it `shares_devices` with another model.
    """
    if not (folder := export_folder(place)):
        return open_trained(place, config, regions)
    if regions:
        raise UsageError(f"--boxes is for a model folder, and {place} is an export")
    model = _open_export(place, folder, config)
    if config:
        _refuse_flags(config, model, shares_devices)
    return model
