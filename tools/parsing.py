"""Parses the command line of every command but `train`."""

from collections.abc import Sequence
from typing import Any

from absl import flags

from polytag.settings.command_flags import CommandFlags, Given
from polytag.support import cli, options


def flag_values(
    command: CommandFlags, argv: Sequence[str], about: str | None, positional: int = 0
) -> tuple[dict[str, Any], list[str]]:
    """Returns the flags' values, and the other arguments. One that is remembered has no default."""
    options.define(values := flags.FlagValues(), command.options, unset=command.borrowed)
    options.allow_empty(values, command.options if command.remembers else ())
    rest = cli.parse(values, argv, about, positional=positional)
    names = (name for name in command.options if values[name].present or not command.remembers)
    return options.given(values, names), rest


def parse(command: CommandFlags, argv: Sequence[str], about: str | None) -> Given:
    return command.check(flag_values(command, argv, about)[0])


def parse_for_pictures(command: CommandFlags, argv: Sequence[str], about: str | None) -> Given:
    """ML-Images' scripts name the model with --pretrain_ckpt."""
    values = flag_values(command, argv, about)[0]
    model_dir = values.get("model_dir") or values.get("pretrain_ckpt")
    return command.check(values | {"model_dir": model_dir, "pretrain_ckpt": None})
