"""Which column names the images, and which hold labels, values, splits and groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from polytag.data_processing.readers.class_lists import Tag
from polytag.data_processing.readers.columns.naming import (
    as_flag,
    column_named,
    columns_named,
    shown,
)
from polytag.data_processing.readers.columns.profile import Column
from polytag.data_processing.readers.headers import NAME_HEADERS, looks_like_image
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.table import Table, as_text, cell_at
from polytag.data_processing.readers.text import header_key
from polytag.support.errors import UserError

_MOST_TRIED = 8


class NoLabels(UserError):
    """A table lists images, and nothing about them."""


@dataclass
class Roles:
    table: Table
    image: int
    group: int | None = None
    split: int | None = None
    value: int | None = None
    more_images: list[int] = field(default_factory=list)  # They get the row's labels too.
    annotator: int | None = None
    annotation: int | None = None  # It is blank for a task that nobody has done.
    tags: list[int] = field(default_factory=list)  # Columns whose cells name classes.
    classes: dict[int, Tag] = field(default_factory=dict)  # Columns that are a class each.
    open_ended: bool = False  # Cells beyond the table's width are tags too.
    only_verified: bool = False  # As in Open Images: what no row states is unknown.
    like_splits: list[int] = field(default_factory=list)  # They look so, and no flag settles it.

    def others(self) -> list[int]:
        used = {self.image, self.group, self.split, self.value, *self.tags, *self.classes}
        used.update([*self.more_images, self.annotator])
        return [at for at in range(self.table.width) if at not in used]

    def flag(self, columns: list[Column] | list[int], name: str = "label_columns") -> str:
        indices = (each if isinstance(each, int) else each.index for each in columns)
        return as_flag(self.table, name, indices)

    def description(self) -> str:
        parts: dict[str, Sequence[int | None]] = {
            "image": [self.image, *self.more_images],
            "tags": self.tags,
            "one class each": list(self.classes),
            "value": [self.value],
            "split": [self.split],
            "group": [self.group],
            "annotator": [self.annotator],
        }
        named = {role: [at for at in ats if at is not None] for role, ats in parts.items()}
        return "; ".join(f"{role}: {shown(self.table, ats)}" for role, ats in named.items() if ats)


def _first_names(table: Table, column: int) -> list[str]:
    return [as_text(cell_at(cells, column)) for cells in table.sample[:20]]


def _is_found(table: Table, column: int, options: ReadOptions) -> bool:
    found = (options.locator.find(name) for name in _first_names(table, column) if name)
    return any(each.size >= 0 or each.problem for each in found)


def _image_column(table: Table, options: ReadOptions) -> int:
    """By title and by file endings. Between an id and an address, the files decide."""
    first = [as_text(cell) for cell in next(iter(table.sample), [])]
    endings = [at for at, cell in enumerate(first) if looks_like_image(cell)]
    local = [at for at in endings if "://" not in first[at]]
    keys = [header_key(title.rpartition(".")[2]) for title in table.header]
    titled = [keys.index(key) for key in NAME_HEADERS if key in keys]
    named = titled[0] if titled else next(iter(endings), 0) if first[:1] == [""] else 0
    best = named if named in endings or not local else local[0]
    candidates = list(dict.fromkeys([best, *endings, *titled]))
    if len(candidates) > 1:
        for column in candidates:
            if _is_found(table, column, options):
                return column
    if not (endings or titled or _is_found(table, best, options)):
        others = (at for at in range(min(table.width, _MOST_TRIED)) if at != best)
        return next((at for at in others if _share_in_place(table, at, options) > 0.5), best)
    return best if titled or not endings or best in endings else endings[0]


def _share_in_place(table: Table, column: int, options: ReadOptions) -> float:
    """Returns the share of the first rows that name a file of their own."""
    names = _first_names(table, column)
    found = {name for name in names if options.locator.is_in_place(name)}
    return len(found) / max(len(names), 1)


def stated_roles(table: Table, options: ReadOptions) -> Roles:
    """Those that the flags or the format state, and the images' column. Labels come later."""
    stated = options.image_column not in ("", "none")
    images = columns_named(table, options.image_column, "--image_column") if stated else []
    image = images[0] if images else table.image_column
    split = column_named(table, options.split_column, "--split_column")
    return Roles(
        table,
        _image_column(table, options) if image is None else image,
        column_named(table, options.group_column, "--group_column"),
        split if options.split_column else table.split_column,
        column_named(table, options.value_column, "--value_column"),
        images[1:],
    )
