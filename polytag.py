"""polytag's public Python API (docs/api.md) and the `polytag` command.

Names are imported on first use, so that the command starts without TensorFlow.
"""

import importlib
import importlib.machinery
import os
import sys
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "train": "training.api",
    "evaluate": "training.api",
    "predict": "training.api",
    "Spec": "training.spec",
    "Params": "training.spec",
    "TRAIN": "training.spec",
    "EVAL": "training.spec",
    "PREDICT": "training.spec",
    "Hook": "training.hooks",
    "convert_arrays": "data_processing.api",
    "UserError": "support.errors",
}
__all__ = [*_PUBLIC, "main"]
_PACKAGES = ("data_processing", "evaluation", "losses", "models", "support", "tools", "training")


def _refuse_shadows(names: tuple[str, ...]) -> None:
    """The package names are generic, and a user's own `models.py` would be found first."""
    home = os.path.dirname(os.path.realpath(__file__))
    for name in names:
        found = getattr(sys.modules.get(name), "__spec__", None)
        found = found or importlib.machinery.PathFinder.find_spec(name)
        origin = os.path.realpath(found.origin) if found and found.origin else None
        own = (os.path.join(home, name, "__init__.py"), os.path.join(home, f"{name}.py"))
        if origin and origin not in own:
            raise ImportError(f"{origin} hides polytag's own `{name}`; rename it or move it away")


_refuse_shadows(_PACKAGES)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'polytag' has no attribute {name!r}")
    if _PUBLIC[name].startswith("training."):
        importlib.import_module("support.runtime").load_tensorflow()
    return getattr(importlib.import_module(_PUBLIC[name]), name)


def main() -> int:
    """`polytag COMMAND [flags]`."""
    _refuse_shadows(("flags", "train"))
    return importlib.import_module("tools.commands").dispatch(sys.argv[1:], __version__)


if __name__ == "__main__":
    sys.exit(main())
