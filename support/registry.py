"""Classes by name. An entry is imported only when it is used, so `--help` can list them all."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from polytag.support.errors import UserError

Entry = TypeVar("Entry")


class Registry(dict[str, str], Generic[Entry]):
    """Maps each name to "module:Class"."""

    def load(self, name: str) -> type[Entry]:
        if name not in self:
            raise UserError(f"{name!r} is none of {', '.join(self)}; is it from a newer polytag?")
        return pkgutil.resolve_name(self[name])

    def create(self, name: str, settings: Mapping[str, Any]) -> Entry:
        """Each dataclass field of the entry takes the setting of that name, if there is one."""
        entry: Any = self.load(name)
        fields = [item.name for item in dataclasses.fields(entry) if item.name in settings]
        return entry(**{field: settings[field] for field in fields})
