"""The errors that reach users as one line, without a traceback."""

import re


class UserError(ValueError):
    """Bad input or settings. The message names the file, the place and the cause."""


class DivergedError(UserError):
    """Training produced a non-finite loss or weight."""


def quoted(text: object, limit: int = 60) -> str:
    """Shows a user's value in a message: escaped, and cut if it is long."""
    shown = repr(text)
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def op_cause(error: Exception) -> str:
    """A TensorFlow error's first line, without the names of its op."""
    return re.sub(r"\{\{.*?\}\} ?| \[Op:.*", "", str(error).strip().partition("\n")[0])
