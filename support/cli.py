"""What every command shares: its own flags, `--help`, and errors without tracebacks."""

import difflib
import errno
import io
import os
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence

from absl import flags

from polytag.support.console import bars_closed_on_failure, log, messages_shown
from polytag.support.errors import UsageError, UserError, system_failure
from polytag.support.extras import needing
from polytag.support.limits import libraries_widened
from polytag.support.process import keep_to_quota
from polytag.support.tf32 import tf32


def help_text(values: flags.FlagValues, about: str, groups: Mapping[str, Sequence[str]]) -> str:
    lines = [about.strip()]
    for title, names in groups.items():
        lines += ["", f"{title}:"]
        for name in names:
            text = textwrap.fill(values[name].help, 90)
            lines += [f"  --{name}", textwrap.indent(text, " " * 6)]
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
@tf32.kept_off()
def run(main: Callable[[Sequence[str]], int | None], argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may hold what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = sys.argv[1:] if argv is None else argv
    keep_to_quota()
    try:
        with bars_closed_on_failure(), needing("", "this command"):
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
