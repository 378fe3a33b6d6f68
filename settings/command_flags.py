"""Turns a command's flags, from a command line or from Python, into the library's dataclasses."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from polytag.flags import OPTIONS
from polytag.settings.checks import checked_config
from polytag.support.errors import UsageError
from polytag.support.options import parsed

Group = TypeVar("Group")


@dataclass(frozen=True)
class Stated:
    """Names the options that were given, for a command that `remembers` the others."""

    given: frozenset[str] = frozenset()
    cleared: frozenset[str] = frozenset()  # A repeated option may be among both.


class Given(dict[type, Any]):
    """Holds an instance of each of a command's dataclasses, and a `Config`, under its class."""

    def __getitem__(self, group: type[Group]) -> Group:
        return super().__getitem__(group)


@dataclass
class CommandFlags:
    """A command has the options of its `groups`, and those that it has `borrowed` of train.py's.

    Of two options with one name the later is left out, unless it is `renamed`.
    """

    groups: Sequence[Any]
    borrowed: Sequence[str] = ()
    helps: Mapping[str, str] = field(default_factory=dict)  # In place of the options' own.
    required: Sequence[str] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    without: Sequence[str] = ()
    implied: Mapping[str, Any] = field(default_factory=dict)  # Options of train.py that it sets.
    remembers: bool = False  # An option keeps its value unless it is given, or given empty.

    def __post_init__(self) -> None:
        self.options = {name: OPTIONS[name] for name in self.borrowed}
        self._fields: dict[type, dict[str, str]] = {group: {} for group in self.groups}
        for group, fields in self._fields.items():
            for item in dataclasses.fields(group):
                name = item.name
                name = self.renamed.get(name, name) if name in self.options else name
                if item.metadata and name not in (*self.options, *self.without):
                    self.options[name], fields[name] = item.metadata["option"], item.name
        for name, text in self.helps.items():
            self.options[name] = dataclasses.replace(self.options[name], help=text)

    def check(self, settings: Mapping[str, Any]) -> Given:
        """Raises UsageError for a wrong name or value. None and "" leave an option unset."""
        aliases = {option.alias: name for name, option in self.options.items() if option.alias}
        values, cleared = {}, set()
        for name, value in settings.items():
            if (name := aliases.get(name, name)) not in self.options:
                close = difflib.get_close_matches(name, self.options, n=1)
                hint = f"did you mean {close[0]}?" if close else f"see {', '.join(self.options)}"
                raise UsageError(f"there is no option {name}; {hint}")
            parts = value if isinstance(value, list | tuple) else [value]
            is_empty = not parts or any(type(part) is str and not part for part in parts)
            if self.remembers and is_empty:
                cleared.add(name)
                value = value or None
            if value is not None and (found := parsed(name, self.options[name], value)) != "":
                values[name] = found
        if missing := [f"--{name}" for name in self.required if name not in values]:
            raise UsageError(f"give {' and '.join(missing)}; --help explains the flags")
        borrowed = {name: values[name] for name in self.borrowed if name in values}
        config = checked_config({**borrowed, **self.implied})
        given = Given({type(config): config, Stated: Stated(frozenset(values), frozenset(cleared))})
        for group, fields in self._fields.items():
            given[group] = group(**{own: values[n] for n, own in fields.items() if n in values})
        return given
