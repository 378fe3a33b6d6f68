"""Defines the flags of a benchmark."""

from collections.abc import Sequence

from absl import flags


def _with_default(about: str, default: object) -> str:
    return about if default in ("", None) else f"{about} Default: {default}."


class Definer:
    """Short ways to define absl flags on a benchmark's own `FlagValues`."""

    def __init__(self, values: flags.FlagValues) -> None:
        self._values = values

    def text(self, name: str, about: str, default: str = "") -> None:
        flags.DEFINE_string(name, default, _with_default(about, default), flag_values=self._values)

    def integer(
        self, name: str, default: int | None, about: str, low: int = 0, high: int | None = None
    ) -> None:
        flags.DEFINE_integer(
            name, default, _with_default(about, default), low, high, flag_values=self._values
        )

    def choice(self, name: str, default: str | None, options: Sequence[str], about: str) -> None:
        about = _with_default(about, default)
        flags.DEFINE_enum(name, default, options, about, flag_values=self._values)
