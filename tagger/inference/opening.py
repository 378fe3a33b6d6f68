"""Opens an export or a model folder. Only the latter imports TensorFlow."""

import os
from pathlib import Path

from polytag.api.tagger import LoadedTagger
from polytag.support.errors import DamagedError, UserError
from polytag.support.extras import needing
from polytag.support.replacement import Staging
from polytag.tagger.inference.litert_runtime import LiteRtRuntime
from polytag.tagger.inference.onnx_runtime import OnnxRuntime
from polytag.tagger.inference.runtime import Runtime
from polytag.tagger.model.description import (
    DESCRIPTION,
    FILES,
    FORMAT,
    Description,
    described,
    file_digest,
)

_AGAIN = "copy or export it again"


def export_folder(path: Path) -> Path | None:
    """The folder of the export that `path` means, which may be one of its files."""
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


def check_files(folder: Path, kind: str, digests: dict[str, str]) -> None:
    for name in FILES[kind]:
        if name in digests and not (folder / name).is_file():
            raise UserError(f"{folder / name} is missing; {_AGAIN}")
        if name in digests and file_digest(folder / name) != digests[name]:
            raise DamagedError(
                folder / name, f"it is not the file that {DESCRIPTION} lists", _AGAIN
            )


def open_export(folder: Path, gpu: bool = True) -> tuple[Description, Runtime]:
    content = FORMAT.read(folder / DESCRIPTION)
    if (kind := content["format"]) not in FILES:
        raise DamagedError(folder / DESCRIPTION, f"{kind!r} is no format", _AGAIN)
    if kind == "savedmodel":
        raise UserError(
            f"{folder} is a SavedModel, which is for tf.saved_model.load and TensorFlow Serving. "
            "Give the model folder, or an export with --format onnx"
        )
    description, path = described(content, folder / DESCRIPTION), folder / FILES[kind][0]
    check_files(folder, kind, content["files"])
    try:
        return description, OnnxRuntime(path, gpu) if kind == "onnx" else LiteRtRuntime(path)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each runtime has error types of its own.
        raise UserError(f"this version of the runtime cannot open {path}: {error}") from None


def load(path: str | os.PathLike[str]) -> LoadedTagger:
    """Opens a model folder, or an ONNX or LiteRT export. Raises UserError if it is none."""
    place = Path(path).expanduser()
    if folder := export_folder(place):
        return LoadedTagger(*open_export(folder))
    if not (place.exists() or Path(f"{place}.index").exists()):  # As ML-Images names checkpoints.
        raise UserError(f"{place} does not exist")
    with needing("", f"{place} is no export, and opening a model folder"):
        from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime, description_of
        from polytag.tagger.model.loading import load_model

    model = load_model(place)
    return LoadedTagger(description_of(model), TensorFlowRuntime(model, str(place)))
