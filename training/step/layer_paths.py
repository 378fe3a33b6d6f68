"""Names for the variables of a Keras part that say where in the part they are.

A step of a path is the attribute that holds a layer, or else the name that the user gave it, or
else its class and its place among the layers of that class. The numbers that Keras appends to names
depend on what else the process has built, and never count.
"""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any


def _is_layer(value: Any) -> bool:
    is_collection = isinstance(value, list | tuple | Mapping)
    return not is_collection and hasattr(type(value), "trainable_variables")


def _held(owner: Any) -> Iterator[tuple[str, Any]]:
    """What the attributes hold, each with its attribute or its key; in a list, with ""."""

    def within(label: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from within(f"{label}.{key}" if label else "", item)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from within("", item)
        else:
            yield label, value

    # Keras' own attributes begin with an underscore; its lists and dicts are mere bookkeeping.
    for name, value in sorted(vars(owner).items(), key=lambda item: item[0].startswith("_")):
        bookkeeping = name.startswith("_") and isinstance(value, list | tuple | Mapping)
        yield from within("" if bookkeeping else name.lstrip("_"), value)


def _stable_name(layer: Any, parent: Any) -> str:
    kind = re.sub(r"[^a-z0-9]", "", type(layer).__name__.lower())
    given = str(getattr(layer, "name", "")).removeprefix(f"{getattr(parent, 'name', '')}_")
    automatic = re.sub(r"_\d+$", "", given).replace("_", "").removeprefix("private")
    return kind if automatic in ("", kind, "model") else given


def _own_name(variable: Any, attributes: Mapping[int, str]) -> str:
    name = re.sub(r".*/|:\d+$", "", variable.name)
    if re.fullmatch(r"variable(_\d+)?|\d*", name, re.IGNORECASE):
        return attributes.get(id(variable), "variable")
    return name


def _numbered(labels: list[str]) -> Iterator[str]:
    seen: collections.Counter[str] = collections.Counter()
    for label in labels:
        label = re.sub(r"[^\w.-]", "_", label)
        yield f"{label}-{seen[label]}" if seen[label] else label
        seen[label] += 1


def variable_paths(layer: Any, within: frozenset[int] = frozenset()) -> dict[int, str]:
    """By the `id` of each of the layer's variables."""
    held, within = list(_held(layer)), within | {id(layer)}
    attributes = {id(value): label for label, value in reversed(held) if label}
    inner = getattr(layer, "layers", None) or [value for _, value in held]
    unique = {id(each): each for each in inner if _is_layer(each) and id(each) not in within}
    children = [child for child in unique.values() if child.variables]
    labels = [attributes.get(id(child)) or _stable_name(child, layer) for child in children]
    paths: dict[int, str] = {}
    for child, label in zip(children, _numbered(labels), strict=True):
        paths = {
            key: f"{label}/{path}" for key, path in variable_paths(child, within).items()
        } | paths
    own = [variable for variable in layer.variables if id(variable) not in paths]
    names = _numbered([_own_name(variable, attributes) for variable in own])
    return paths | {id(variable): name for variable, name in zip(own, names, strict=True)}
