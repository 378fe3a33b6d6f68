"""Takes the columns of an Arrow, pandas, Polars or Hugging Face table. It imports only Arrow."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from polytag.support.errors import UserError, quoted

Column = Callable[[], Iterator[Any]]  # Each call goes through its cells from the first.
_ROWS_AT_A_TIME = 256


def is_frame(value: Any) -> bool:
    """A single column has Arrow's interface too, but no columns of its own."""
    return any(hasattr(type(value), name) for name in ("columns", "column_names", "schema"))


def plain(cell: Any) -> Any:
    """Returns a cell as JSON would hold it. A missing value of any kind becomes None."""
    if isinstance(cell, os.PathLike):
        return os.fsdecode(cell)
    if isinstance(cell, Mapping):
        return {str(key): plain(value) for key, value in cell.items()}
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, list | tuple | set | frozenset):
        return list(map(plain, cell if isinstance(cell, list | tuple) else sorted(cell, key=str)))
    if is_missing(cell):
        return None
    return cell if isinstance(cell, str | int | float) else str(cell)


def is_missing(cell: Any) -> bool:
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return cell is None or is_nan or type(cell).__name__ in ("NAType", "NaTType")


def column_of(cells: Iterable[Any]) -> Column:
    def from_arrow(array: Any = cells) -> Iterator[Any]:
        for start in range(0, len(array), _ROWS_AT_A_TIME):
            yield from array.slice(start, _ROWS_AT_A_TIME).to_pylist()

    if hasattr(cells, "to_pylist"):
        return from_arrow
    kept = list(cells) if isinstance(cells, Iterator) else cells
    return lambda: iter(kept)


def features_of(schema: Any) -> dict[str, Any]:
    """Returns Hugging Face's description of an Arrow table's columns, if it has one."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (LookupError, TypeError, ValueError):
        return {}


def _item_of(feature: Any) -> dict[str, Any]:
    while feature and (
        isinstance(feature, list) or (type(feature) is dict and "feature" in feature)
    ):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    return feature if isinstance(feature, dict) else {}


def class_names(feature: Any) -> list[str]:
    """Hugging Face stores a `ClassLabel` as its index, and the names in the table's metadata."""
    item = _item_of(feature)
    return list(map(str, item.get("names", ()))) if item.get("_type") == "ClassLabel" else []


def with_class_names(feature: Any) -> Callable[[Any], Any]:
    """Returns a function that names the classes in a cell, at any depth. -1 becomes None."""
    names, item = dict(enumerate(class_names(feature))), _item_of(feature)
    fields = {
        k: with_class_names(v) for k, v in item.items() if not names and "ClassLabel" in str(v)
    }

    def named(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(named, cell))
        if isinstance(cell, dict):
            return {key: fields[key](v) if key in fields else v for key, v in cell.items()}
        return names.get(cell) if names else cell

    return named if "ClassLabel" in str(feature) else lambda cell: cell


def _named_column(cells: Any, feature: Any) -> Column:
    return lambda: map(with_class_names(feature), column_of(cells)())


def _check_titles(titles: list[Any]) -> None:
    if repeated := [title for title, count in Counter(titles).items() if count > 1]:
        raise UserError(f"the table has several columns named {quoted(repeated[0])}")


def _arrow_columns(frame: Any) -> dict[Any, Column]:
    import pyarrow  # Slow to import.

    try:
        table = pyarrow.table(frame)
    except (pyarrow.ArrowException, TypeError, ValueError) as error:
        raise UserError(
            f"this {type(frame).__name__} is no table that Arrow can read: {error}"
        ) from None
    features = features_of(table.schema)
    _check_titles(table.column_names)
    return {title: _named_column(table[title], features.get(title)) for title in table.column_names}


def _without_index(frame: Any) -> Any:
    """pandas may keep the images' names in its index. A mere numbering of the rows says nothing."""
    names = frame.index.names
    if any(names):
        return frame.reset_index(drop=set(names) <= set(frame.columns))
    is_numbering = frame.index.dtype.kind in "iu" or len(names) > 1
    return frame.reset_index(drop=is_numbering, names=None if is_numbering else "")


def frame_columns(frame: Any) -> dict[Any, Column]:
    if hasattr(type(frame), "with_format"):  # Only a slice of a data set follows its `select`.
        frame = frame.with_format("arrow")[:]
    if hasattr(type(frame), "collect"):  # Polars has not computed a lazy frame yet.
        frame = frame.collect()
    if hasattr(type(frame), "reset_index"):
        frame = _without_index(frame)
    if not hasattr(frame, "dtypes"):
        return _arrow_columns(frame)
    _check_titles(list(frame.columns))
    # Arrow takes no Python objects, such as paths or PIL images, so those are read directly.
    return {
        title: column_of(frame[title])
        if str(kind).lower() == "object"
        else _arrow_columns(frame[[title]])[str(title)]
        for title, kind in zip(frame.columns, frame.dtypes, strict=True)
    }
