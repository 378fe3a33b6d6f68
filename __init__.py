"""polytag's public Python API (docs/api.md) and the `polytag` command.

The repository's root is the package. Names are imported on first use, so that the command starts
without TensorFlow.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from polytag.api.conversion import convert_arrays as convert_arrays
    from polytag.api.fitting import fit as fit
    from polytag.api.tagger import Tagger as Tagger
    from polytag.api.tagger import load as load
    from polytag.support.errors import UserError as UserError

__version__ = "0.1.0"

_PUBLIC = {
    "fit": "api.fitting",
    "load": "api.tagger",
    "Tagger": "api.tagger",
    "train": "api.training",
    "evaluate": "api.training",
    "predict": "api.training",
    "Spec": "training.step.model_fn",
    "Params": "training.step.model_fn",
    "TRAIN": "training.step.model_fn",
    "EVAL": "training.step.model_fn",
    "PREDICT": "training.step.model_fn",
    "Hook": "training.hooks.base",
    "StepResult": "training.hooks.base",
    "Run": "training.run",
    "convert_arrays": "api.conversion",
    "UserError": "support.errors",
}
__all__ = [*_PUBLIC, "main"]


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Importing train.py must not put that module in the place of the function `train`."""
        if not (name in _PUBLIC and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'polytag' has no attribute {name!r}")
    return getattr(importlib.import_module(f"polytag.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_PUBLIC]


def main() -> int:
    """`polytag COMMAND [flags]`."""
    return importlib.import_module("polytag.tools.commands").dispatch(sys.argv[1:], __version__)
