"""Typed absl flags that are also the fields of a frozen dataclass, so that each is written once."""

import dataclasses
import enum
import math
import pkgutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from absl import flags

from polytag.support.errors import UsageError, quoted


class Scope(enum.Enum):
    """What a resumed run does with an option."""

    KEPT = "keeps its value unless it is given again"
    FIXED = "refuses a change"
    LAUNCH = "does not remember it"


@dataclass(frozen=True)
class Option:
    parser: flags.ArgumentParser
    default: Any
    help: str
    scope: Scope = Scope.KEPT
    zero_unsets: bool = False
    instead_of: str = ""  # The option that says the same thing in another unit.
    alias: str = ""
    group: str = ""
    tagger_only: bool = False

    def could_be(self, value: Any) -> bool:
        """Whether a stored value has the option's type. Derived values need not be in its range."""
        if isinstance(self.default, float):
            return type(value) in (int, float) and math.isfinite(value) and value >= 0
        if isinstance(value, tuple) and not all(isinstance(item, str | int) for item in value):
            return False
        return type(value) is type(self.default) and (type(value) is not int or value >= 0)

    def describe(self) -> str:
        """The help, the range and the default, unless the help says what "Unset" means."""
        derived = "Unset" in self.help or self.instead_of
        shown = not (derived or isinstance(self.default, bool) or self.default in ("", (), None))
        default = f" Default: {self.default}." if shown else ""
        return self.help + self.parser.syntactic_help + default


class Group:
    """The options of one topic. `declared` collects those of all groups, in order."""

    declared: ClassVar[dict[str, Option]] = {}

    def __init_subclass__(cls, title: str = "", tagger_only: bool = False) -> None:
        for name, item in vars(cls).items():
            if isinstance(item, dataclasses.Field):
                option = item.metadata["option"]
                cls.declared[name] = dataclasses.replace(
                    option, group=title, tagger_only=tagger_only
                )


class _Text(flags.ArgumentParser):
    def parse(self, argument: Any) -> str:
        if isinstance(argument, Collection) and not isinstance(argument, str):
            raise ValueError("must be text or a path")
        return str(argument)


class _Joined(_Text):
    """Python may give a list where the command line has commas."""

    def parse(self, argument: Any) -> str:
        is_list = isinstance(argument, list | tuple)
        return ",".join(map(str, argument)) if is_list else super().parse(argument)


class _Repeated(_Text):
    syntactic_help = " May be repeated."

    def parse(self, argument: Any) -> Any:
        texts = argument if isinstance(argument, list | tuple) else [argument]
        return tuple(filter(None, map(super().parse, texts)))


class _Number(flags.ArgumentParser):
    """Unlike absl's own parsers, it takes 1e5 for a whole number, and refuses nan."""

    def __init__(self, kind: type, low: float, high: float, positive: bool) -> None:
        self._kind, self._low, self._high, self._positive = kind, low, high, positive
        if high < math.inf:
            self.syntactic_help = (
                f" {'Above 0,' if positive else f'From {low}'} up to {round(high, 4):,}."
            )

    def flag_type(self) -> str:
        return self._kind.__name__

    def parse(self, argument: Any) -> Any:
        try:
            value = float(argument)
        except (TypeError, ValueError):
            raise ValueError("must be a number") from None
        if not math.isfinite(value) or value != self._kind(value):
            raise ValueError("must be a whole number" if self._kind is int else "must be finite")
        if value < self._low or (self._positive and not value):
            raise ValueError(
                "must be above 0" if self._positive else f"must be at least {self._low}"
            )
        if value > self._high:
            raise ValueError(f"must be at most {self._high}")
        return self._kind(value)


class _Choice(flags.ArgumentParser):
    """Takes any letter case. `among` is the choices, or names a registry as "module:NAME"."""

    def __init__(self, among: Sequence[Any]) -> None:
        self._among = among

    def _choices(self) -> Sequence[Any]:
        return pkgutil.resolve_name(self._among) if isinstance(self._among, str) else self._among

    @property
    def syntactic_help(self) -> str:  # type: ignore[override]
        return f" One of {', '.join(map(str, self._choices()))}."

    def parse(self, argument: Any) -> Any:
        for each in self._choices():
            if str(each).lower() == str(argument).lower():
                return each
        raise ValueError(f"must be one of {', '.join(map(str, self._choices()))}")


class _List(flags.ArgumentParser):
    def __init__(self, kind: type) -> None:
        self._kind = kind

    def parse(self, argument: Any) -> tuple[Any, ...]:
        parts = argument if isinstance(argument, list | tuple) else str(argument).split(",")
        texts = [text for part in parts if (text := str(part).strip())]
        if self._kind is int and not all(text.isdecimal() for text in texts):
            raise ValueError("must be whole numbers from 0, separated by commas")
        return tuple(map(self._kind, texts))


def _field(parser: flags.ArgumentParser, default: Any, help: str, **traits: Any) -> Any:
    option = Option(parser, default, help, **traits)
    return dataclasses.field(default=default, metadata={"option": option})


def string(default: str, help: str, **traits: Any) -> Any:
    return _field(_Text(), default, help, **traits)


def comma_separated(help: str) -> Any:
    return _field(_Joined(), "", help)


def repeated(help: str) -> Any:
    return _field(_Repeated(), (), help)


def boolean(help: str, default: bool = False, **traits: Any) -> Any:
    return _field(flags.BooleanParser(), default, help, **traits)


def integer(
    default: int | None, help: str, low: int = 0, high: float = math.inf, **traits: Any
) -> Any:
    return _field(_Number(int, low, high, False), default, help, **traits)


def number(
    default: float | None, help: str, low: float = 0, high: float = math.inf, **traits: Any
) -> Any:
    parser = _Number(float, low, high, traits.pop("positive", False))
    return _field(parser, default, help, **traits)


def choice(default: Any, among: Sequence[Any], help: str, **traits: Any) -> Any:
    return _field(_Choice(among), default, help, **traits)


def listing(kind: type, help: str, **traits: Any) -> Any:
    return _field(_List(kind), (), help, **traits)


class _OrEmpty(flags.ArgumentParser):
    def __init__(self, parser: flags.ArgumentParser) -> None:
        self._parser = parser

    def parse(self, argument: Any) -> Any:
        return "" if argument == "" else self._parser.parse(argument)


def allow_empty(values: flags.FlagValues, names: Iterable[str]) -> None:
    """Lets these flags take an empty value, whatever their type."""
    for name in names:
        if not isinstance(values[name].parser, _Text):
            values[name].parser = _OrEmpty(values[name].parser)


def define(values: flags.FlagValues, options: Mapping[str, Option], unset: Collection[str]) -> None:
    """Defines the options as flags. Those in `unset` read as None until they are given."""
    for name, option in options.items():
        default = None if name in unset else option.default
        if isinstance(option.default, bool):
            flags.DEFINE_boolean(name, default, option.describe(), values)
        elif isinstance(option.parser, _Repeated):
            flags.DEFINE_multi_string(name, [], option.describe(), values)
        else:
            flags.DEFINE(option.parser, name, default, option.describe(), values)
        if option.alias:
            flags.DEFINE_alias(option.alias, name, values)
            values[option.alias].help = f"The same as --{name}."


def given(values: flags.FlagValues, names: Iterable[str]) -> dict[str, Any]:
    """Returns the values of those flags that have one."""
    return {name: values[name].value for name in names if values[name].value is not None}


def parsed(name: str, option: Option, value: Any) -> Any:
    """Returns a value from Python or a command line in the option's type, or raises UsageError."""
    try:
        return option.parser.parse(value)
    except (ValueError, TypeError) as error:
        shown = value if isinstance(value, str) else quoted(value)
        raise UsageError(f"--{name}={shown}: {error.args[0]}") from None
