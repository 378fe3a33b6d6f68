"""polytag's own JSON files: versioned, checked against a schema, and sealed with a checksum."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from polytag.support.buckets import Location
from polytag.support.console import log
from polytag.support.errors import DamagedError, UserError, quoted, working_on
from polytag.support.files import atomic_open
from polytag.support.ownership import Kind, beginning


def misfit(value: Any, schema: Any, where: str = "its content") -> str:
    """Says how `value` departs from `schema`, or returns "".

    A schema is a type (`float` takes any finite number, `int` one from 0), a tuple of types, a list
    of its items' schema, or a dict of the schemas of the keys that must be there.
    """
    if isinstance(schema, dict) and isinstance(value, dict):
        if missing := [key for key in schema if key not in value]:
            return f"{where} lacks {', '.join(missing)}"
        return next(filter(None, (misfit(value[k], s, k) for k, s in schema.items())), "")
    if isinstance(schema, list) and isinstance(value, list):
        inner = f"an entry of {where}"
        return next(filter(None, (misfit(item, schema[0], inner) for item in value)), "")
    if schema is float:
        fits = type(value) is int or (type(value) is float and math.isfinite(value))
    elif schema is int:
        fits = type(value) is int and 0 <= value < 1 << 63
    else:
        fits = isinstance(schema, type | tuple) and isinstance(value, schema)
    return "" if fits else f"{where} cannot be {quoted(value)}"


def _hash(content: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


def _encoded(content: Mapping[str, Any], indent: int | None) -> bytes:
    return (json.dumps(content, indent=indent, ensure_ascii=False) + "\n").encode(
        errors="backslashreplace"
    )


class Added(NamedTuple):
    """A key that came with `version`, and the value to assume in earlier files."""

    version: int
    schema: Any
    before: Any


@dataclass(frozen=True)
class JsonFormat:
    """Nothing tells a digit that a person has changed from one that a disk has.

    So an `editable` file that is sound but for its checksum is read, with a warning.
    """

    noun: str
    version: int
    schema: Mapping[str, Any]
    added: Mapping[str, Added] = field(default_factory=dict)
    sealed: bool = True
    editable: bool = True
    scratch: bool = False  # It can be made again, so it is neither indented nor waited for.

    def write(self, path: Location, content: Mapping[str, Any]) -> None:
        content, indent = {"format_version": self.version, **content}, None if self.scratch else 1
        data = _encoded(content | ({"checksum": _hash(content)} if self.sealed else {}), indent)
        with atomic_open(path, "wb", durable=not self.scratch) as stream:
            stream.write(data)

    def _verify(self, path: Location, content: dict[str, Any], remedy: str) -> None:
        if "checksum" not in content:
            if self.sealed and not self.editable and content["format_version"] > 1:
                raise DamagedError(path, "it has no checksum", remedy)
            return
        if str(content.pop("checksum")).partition("/")[0] == _hash(content):  # A length may follow.
            return
        if not self.editable:
            raise DamagedError(path, "its checksum does not match", remedy)
        log.warning(
            '%s has changed since polytag wrote it. If you edited it, remove its "checksum"; if '
            "not, it is damaged",
            path,
        )

    def read(self, path: Location, remedy: str = "") -> dict[str, Any]:
        """The content in today's form, with the `format_version` that it was written in."""
        try:
            with working_on(path):
                content = json.loads(path.read_bytes())
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise DamagedError(path, error, remedy) from None
        if misfit(content, {"format_version": int}):
            raise UserError(f"{path} has no format_version: it is damaged, or not from polytag")
        if (version := content["format_version"]) > self.version:
            raise UserError(
                f"{path} has format version {version}, and this polytag reads up to "
                f"{self.version}: upgrade polytag"
            )
        self._verify(path, content, remedy)
        content = {key: a.before for key, a in self.added.items() if version < a.version} | content
        added = {key: each.schema for key, each in self.added.items()}
        if cause := misfit(content, {**self.schema, **added}):
            raise DamagedError(path, cause, remedy)
        return content

    def _recognises(self, path: Location) -> bool:
        if b"{" not in (start := beginning(path))[:8]:
            return False
        try:
            content = json.loads(path.read_bytes())
        except ValueError:  # A damaged file still begins as `write` began it.
            return bool(re.match(rb'\{\n "format_version": \d,\n "', start))
        return (
            content.keys() >= {"format_version", *self.schema} if type(content) is dict else False
        )

    @property
    def kind(self) -> Kind:
        return Kind(self.noun, self._recognises)
