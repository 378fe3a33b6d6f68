"""The packages that a plain installation lacks, and the line that brings each."""

import contextlib
from collections.abc import Iterator

from polytag.support.errors import UserError


@contextlib.contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """For imports. `extra` is one of setup.py's, or "" for what polytag always comes with."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").startswith("polytag"):
            raise
        what = f'".[{extra}]"' if extra else "."
        raise UserError(
            f"{purpose} lacks a package ({error}). In polytag's folder, run: pip install {what}"
        ) from None
