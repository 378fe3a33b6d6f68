"""What every command shares: its own flags, `--help`, and errors without tracebacks."""

import difflib
import errno
import io
import math
import os
import re
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence

from absl import flags

from polytag.support.console import log, messages_shown
from polytag.support.errors import UserError, system_failure
from polytag.support.extras import needing
from polytag.support.limits import libraries_widened


class UsageError(UserError):
    """A mistake on the command line; exit status 2."""


class Definer:
    """Short ways to define absl flags on a command's own `FlagValues`."""

    def __init__(self, values: flags.FlagValues) -> None:
        self._values = values

    def text(self, name: str, about: str, default: str = "") -> None:
        flags.DEFINE_string(name, default, about, flag_values=self._values)

    def texts(self, name: str, about: str) -> None:
        flags.DEFINE_multi_string(name, [], f"{about} May be repeated.", flag_values=self._values)

    def switch(self, name: str, about: str) -> None:
        flags.DEFINE_boolean(name, False, about, flag_values=self._values)

    def integer(
        self, name: str, default: int | None, about: str, low: int = 0, high: int | None = None
    ) -> None:
        flags.DEFINE_integer(name, default, about, low, high, flag_values=self._values)

    def fraction(self, name: str, default: float | None, about: str) -> None:
        flags.DEFINE_float(name, default, about, 0, 1, flag_values=self._values)
        flags.register_validator(
            name, lambda x: x is None or not math.isnan(x), "not a number", self._values
        )

    def choice(self, name: str, default: str | None, options: Sequence[str], about: str) -> None:
        about += f" One of {', '.join(options)}."
        flags.DEFINE_enum(name, default, options, about, flag_values=self._values)


def help_text(values: flags.FlagValues, about: str, groups: Mapping[str, Sequence[str]]) -> str:
    lines = [about.strip()]
    for title, names in groups.items():
        lines += ["", f"{title}:"]
        for name in names:
            flag = values[name]
            shown = flag.default is not None and flag.default not in ("", []) and not flag.boolean
            default = f" Default: {flag.default}." if shown else ""
            lines.append(f"  --{name}")
            # absl puts an enum's options, which the help already has, in front.
            about = re.sub(r"^<.*?>: ", "", flag.help)
            lines += textwrap.wrap(
                f"{about}{default}", 96, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
    return "\n".join(lines)


def parse(
    values: flags.FlagValues,
    argv: Sequence[str],
    about: str | None,
    *,
    required: Sequence[str] = (),
    positional: int = 0,
    groups: Mapping[str, Sequence[str]] | None = None,
) -> list[str]:
    """Fills `values` from `argv` (no program name) and returns the other arguments."""
    if {"--help", "-h", "-help", "--helpfull"} & set(argv):
        print(help_text(values, about or "", groups or {"Flags": list(values)}))
        raise SystemExit(0)
    try:
        rest = values(["polytag", *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, list(values), n=1)
        hint = f"did you mean --{close[0]}?" if close else "--help lists the flags"
        raise UsageError(f"unknown flag --{error.flagname}; {hint}") from None
    except flags.Error as error:
        raise UsageError(str(error)) from None
    if len(rest) > positional:
        raise UsageError(f"unexpected argument {rest[positional]!r}; flags look like --name=value")
    if missing := [f"--{name}" for name in required if not values[name].value]:
        raise UsageError(f"give {' and '.join(missing)}; --help explains the flags")
    return rest


def _give_up_output() -> None:
    """Or Python would fail again, and loudly, when it flushes standard output at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@messages_shown()
@libraries_widened()
def run(main: Callable[[Sequence[str]], int | None], argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may hold what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = sys.argv[1:] if argv is None else argv
    try:
        with needing("", "this command"):
            status = main(argv) or 0
        sys.stdout.flush()
        return status
    except UserError as error:
        log.error("%s", error)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # The reader of our output, such as `head`, has had enough.
        _give_up_output()
        return 0
    except OSError as error:
        if error.filename is None and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.filename = "standard output"  # All other writes know their file.
            _give_up_output()
        log.error("%s", system_failure(error))
        return 1
    except MemoryError:
        paths = filter(os.path.exists, (argument.rpartition("=")[2] for argument in argv))
        log.error("out of memory, at work on %s", ", ".join(paths) or "the default paths")
        return 1
    except KeyboardInterrupt:
        log.error("interrupted")
        return 130
