"""Chooses the columns that hold labels. What is not certain gets an error or a warning."""

import re
from collections.abc import Sequence

from polytag.data_processing.readers.class_lists import Tag, canonical
from polytag.data_processing.readers.columns.headerless import (
    choose_without_header,
    classes_by_place,
)
from polytag.data_processing.readers.columns.naming import columns_named, shown
from polytag.data_processing.readers.columns.profile import SOURCES, Column, Kind
from polytag.data_processing.readers.columns.roles import NoLabels, Roles, stated_roles
from polytag.data_processing.readers.headers import (
    TAG_HEADERS,
    Topic,
    names_annotations,
    names_annotators,
    without_number,
)
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.table import SAMPLE_ROWS, Table, as_text, cell_at
from polytag.data_processing.readers.text import header_key
from polytag.support.console import log
from polytag.support.errors import UserError

_NO_PHOTOS = re.compile("mask|seg|depth|thumb|preview|label|annotation", re.IGNORECASE)


def _of_kind(columns: Sequence[Column], *kinds: Kind) -> list[Column]:
    return [column for column in columns if column.kind in kinds]


def _indices(columns: Sequence[Column]) -> list[int]:
    return [column.index for column in columns]


def _take_as_classes(roles: Roles, columns: list[Column], options: ReadOptions) -> None:
    if not roles.table.header:
        roles.classes = classes_by_place(roles, _indices(columns), options)
        return
    taken: dict[Tag, int] = {}
    for column in columns:
        name = canonical(column.title) or roles.table.title(column.index)
        if taken.setdefault(name, column.index) != column.index:
            raise UserError(f"{roles.table.path}: two columns are named {name!r}")
    roles.classes = {index: name for name, index in taken.items()}


def _share_marks(roles: Roles, columns: list[Column]) -> bool:
    """Whether few words fill them all, as "present" and "absent" do. A row repeats no tag."""
    words = {value for column in columns for value in column.values}
    rows = ([as_text(cell_at(row, c.index)) for c in columns] for row in roles.table.sample)
    repeats = (row.count(word) > 1 for row in rows for word in words)
    return len(words) <= 4 and all(c.topic is not Topic.TAGS for c in columns) and any(repeats)


def _take_stated(roles: Roles, columns: list[Column], form: str, options: ReadOptions) -> None:
    """Of columns that hold labels for sure: each is either a class, or full of tags."""
    are_marks = _share_marks(roles, columns)

    def is_a_class(column: Column) -> bool:
        if form or roles.value is not None:
            return form == "columns"
        if len(columns) == 1:
            return column.all_flags and column.topic is not Topic.TAGS and bool(column.title)
        comes_later = roles.table.typed and not column.values
        if column.topic is Topic.TAGS or not column.title or comes_later:
            return all(other.all_flags for other in columns)
        return column.mostly_flags or are_marks

    roles.tags = [column.index for column in columns if not is_a_class(column)]
    if classes := [column for column in columns if column.index not in roles.tags]:
        _take_as_classes(roles, classes, options)


def _open_images(roles: Roles) -> tuple[int, int | None] | None:
    """The columns of the label and its confidence, if the table is of that kind."""
    table, first = roles.table, next(iter(roles.table.sample), [])
    label, confidence = table.column(["labelname"]), table.column(["confidence"])
    has_both = None not in (table.column(["source"]), table.column(["imageid"]))
    if label is not None and (confidence is not None or has_both):
        return label, confidence
    has_source = not table.header and len(first) >= 4 and SOURCES.fullmatch(as_text(first[1]))
    return (2, 3) if has_source else None


def _titled_tags(columns: list[Column]) -> list[Column]:
    """The column that is most surely of tags, with those that continue it, as label2 does."""

    def rank(column: Column) -> tuple[bool, bool, int, bool]:
        key = header_key(column.title.rpartition(".")[2] or column.title)
        place = TAG_HEADERS.index(key) if key in TAG_HEADERS else len(TAG_HEADERS)
        return column.title.lower().startswith("pred"), not column.values, place, column.all_numbers

    titled = [c for c in columns if c.topic is Topic.TAGS and c.kind in (Kind.TAGS, Kind.FLAGS)]
    best = min(_of_kind(titled, Kind.TAGS) or titled, key=rank, default=None)
    return [c for c in titled if best and without_number(c.title) == without_number(best.title)]


def _among_flags(roles: Roles, columns: list[Column], options: ReadOptions) -> None:
    flags = [c for c in columns if c.kind is Kind.FLAGS or (c.kind is Kind.VALUE and c.is_binary)]
    if listed := [column for column in flags if column.is_listed_class]:
        flags = listed
    texts = _of_kind(columns, Kind.TEXT)
    if not listed and texts and sum(bool(column.values) for column in flags) < 2:
        raise UserError(
            f"{roles.table.path}: the labels may be the tags in {roles.flag(texts)}, or the flags "
            f"in {roles.flag(flags)}; give one, or both in one list. If those flags are the "
            f"tags' values, add {roles.flag(flags[:1], 'value_column')}"
        )
    _take_as_classes(roles, flags, options)
    odd = [c for c in flags if c.is_measurement or header_key(c.title) in TAG_HEADERS[:8]]
    if odd and not listed and any(column.is_binary for column in flags if column not in odd):
        log.warning(
            "%s: %s is taken as a class. If it is none, name the columns of the labels, as in %s; "
            "%s keeps it so",
            *(roles.table.path, shown(roles.table, _indices(odd))),
            *(roles.flag([c for c in flags if c not in odd]), roles.flag(flags)),
        )


def _are_classes(tags: list[Column], flags: list[Column]) -> bool:
    """Whether columns titled like tags are a class each: `label` alone has the classes 0 and 1."""
    if any(column.kind is not Kind.FLAGS for column in tags):
        return False
    is_usual = len(tags) == 1 and header_key(tags[0].title) in TAG_HEADERS
    return not is_usual or len(flags) > 2 or any(column.is_listed_class for column in flags)


def _choose(roles: Roles, columns: list[Column], form: str, options: ReadOptions) -> None:
    table, tags, flags = roles.table, _titled_tags(columns), _of_kind(columns, Kind.FLAGS)
    candidates = _of_kind(columns, Kind.FLAGS, Kind.TEXT, Kind.NUMBERS, Kind.TAGS)
    candidates = candidates or _of_kind(columns, Kind.NOTE, Kind.VALUE)
    if not candidates and len(columns) == 1 and columns[0].may_name_classes:
        candidates = columns
        log.warning(
            "%s: %s is taken as the labels, as there is no other column; %s keeps it so",
            *(table.path, columns[0].title, roles.flag(columns)),
        )
    if form == "columns":
        chosen = [column for column in candidates if column.is_listed_class] or flags or candidates
        _take_as_classes(roles, chosen, options)
    elif tags and (form or roles.value is not None or not _are_classes(tags, flags)):
        roles.tags = _indices(tags)
    elif len(candidates) == 1:
        _take_stated(roles, candidates, form, options)
    elif flags and not form and roles.value is None:
        _among_flags(roles, columns, options)
    elif not form and _share_marks(roles, candidates):
        _take_as_classes(roles, candidates, options)
    elif candidates:
        raise UserError(
            f"{table.path}: cannot tell which of the columns {shown(table, _indices(candidates))} "
            f"hold labels; give {roles.flag(candidates)}, or only some of them. If each is a "
            "class, --cell_values says what their cells mean"
        )
    if not (roles.tags or roles.classes):
        others = f", only {shown(table, _indices(columns))}" if columns else ""
        raise NoLabels(f"{table.path} has no column of labels{others}; --label_columns names them")


def _repeats_images(roles: Roles) -> bool:
    names = [as_text(cell_at(cells, roles.image)) for cells in roles.table.sample]
    return len(set(names)) < len(names)


def _settle_value(roles: Roles, ignored: list[Column], options: ReadOptions) -> None:
    """A column that may give each row's tag a value."""
    values = [column for column in _of_kind(ignored, Kind.VALUE) if not column.all_yes]
    if not values or not roles.tags or roles.value is not None or options.value_column:
        return
    message = (
        f"{roles.table.path}: {values[0].title} may be each row's value, 0 being a no, or may have "
        f"nothing to do with the tags; {roles.flag(values[:1], 'value_column')} reads it, and "
        "--value_column=none ignores it"
    )
    if _repeats_images(roles):
        raise UserError(
            message + ("" if options.label_columns else f" (beside {roles.flag(roles.tags)})")
        )
    log.warning("%s, as is done now", message)


def _restates(roles: Roles, column: Column) -> bool:
    """Whether it goes one to one with the tags, as an id does with a name."""
    if len(roles.tags) != 1 or not (column.topic is Topic.TAGS or column.all_numbers):
        return False
    both = roles.tags[0], column.index
    pairs = {tuple(as_text(cell_at(row, at)) for at in both) for row in roles.table.sample}
    are_ids = column.all_numbers or all(tag.isdecimal() for tag, _ in pairs)
    return are_ids and len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def _warn_of_dropped(roles: Roles, ignored: list[Column]) -> None:
    def may_fill(column: Column) -> bool:
        return column.kind is Kind.TAGS and len(roles.table.sample) == SAMPLE_ROWS

    kinds = [Kind.TAGS, Kind.TEXT, Kind.FLAGS]
    kinds += [Kind.NUMBERS, Kind.SUSPECT, Kind.VALUE] if roles.classes else []
    dropped = [c for c in _of_kind(ignored, *kinds) if c.values or may_fill(c)]
    dropped = [c for c in dropped if c.topic is not Topic.FACT or roles.classes]
    dropped = [c for c in dropped if c.topic is not Topic.TAGS or not _restates(roles, c)]
    if not dropped:
        return
    taken, other_ways = [*roles.tags, *roles.classes], ""
    if roles.tags and (flags := _of_kind(dropped, Kind.FLAGS)):
        if len(flags) == 1:
            other_ways = f", {roles.flag(flags, 'value_column')} reads the tags' values there"
        if all(Column(roles.table, at, flags[0].options).all_flags for at in roles.tags):
            other_ways = ", --format=columns makes each column a class"
    log.warning(
        "%s: ignoring %s, which may hold labels. %s reads all%s, and %s keeps it so",
        *(roles.table.path, shown(roles.table, _indices(dropped))),
        *(roles.flag(taken + _indices(dropped)), other_ways, roles.flag(taken)),
    )


def _warn_of_other_images(roles: Roles, ignored: list[Column], options: ReadOptions) -> None:
    """A mask or a thumbnail is no picture to learn from, and nor is the same one's address."""
    find, rows = options.locator.find, roles.table.sample[:20]

    def has_others(column: Column) -> bool:
        pairs = (
            [find(as_text(cell_at(r, at))) for at in (roles.image, column.index)] for r in rows
        )
        return any(other.size >= 0 and other.name != own.name for own, other in pairs)

    pictures = (c for c in ignored if c.all_images and not _NO_PHOTOS.search(c.title))
    if others := _indices(list(filter(has_others, pictures))):
        log.warning(
            "%s: the pictures in %s are left out. %s gives them their row's labels too, and %s "
            "keeps it so",
            *(roles.table.path, shown(roles.table, others)),
            roles.flag([roles.image, *others], "image_column"),
            roles.flag([roles.image], "image_column"),
        )


def decide_roles(table: Table, options: ReadOptions, form: str = "") -> Roles:
    """`form` is "tags", "columns" or "openimages", if the user has said so."""
    roles = stated_roles(table, options)
    columns = {at: Column(table, at, options) for at in roles.others()}
    known = _open_images(roles) if form in ("", "openimages") else None
    stated = table.label_columns
    if options.label_columns:
        stated = columns_named(table, options.label_columns, "--label_columns")
        if roles.image in stated and not options.label_columns.endswith("-"):
            raise UserError(
                f"{table.path}: {table.title(roles.image)} names the images, and cannot be among "
                "--label_columns; --image_column names another"
            )
        stated = [at for at in stated if at in columns or at >= table.width]
        roles.open_ended = not table.header and options.label_columns.endswith("-")
    if known and stated in ([], [known[0]]):
        roles.tags, roles.only_verified = [known[0]], True
        roles.value = roles.value if options.value_column else known[1]
    elif stated:
        _take_stated(roles, [Column(table, at, options) for at in stated], form, options)
        roles.only_verified = form == "openimages"
    elif form == "openimages":
        raise UserError(f"{table.path} needs the columns ImageID, LabelName and Confidence")
    elif table.header:
        _choose(roles, list(columns.values()), form, options)
    else:
        choose_without_header(roles, list(columns.values()), form, options)
    if roles.value is not None and not roles.tags:
        raise UserError(f"{table.path}: --value_column needs a column of tags in --label_columns")
    about = [columns[at] for at in reversed(roles.others())]
    roles.annotator = next((c.index for c in about if names_annotators(c.title)), None)
    roles.annotation = next((c.index for c in about if names_annotations(c.title)), roles.annotator)
    ignored = [columns[at] for at in roles.others()]
    _settle_value(roles, ignored, options)
    if not options.image_column:
        _warn_of_other_images(roles, ignored, options)
    if table.header and not (options.label_columns or roles.only_verified):
        _warn_of_dropped(roles, ignored)
    if roles.split is None and not options.split_column:
        roles.like_splits = _indices([c for c in _of_kind(ignored, Kind.SPLIT) if c.values])
    return roles
