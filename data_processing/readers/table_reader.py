"""Reads any table, once its columns have their roles."""

import functools
from collections.abc import Iterator

from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.columns.cell_values import EMPTY
from polytag.data_processing.readers.columns.class_cells import ClassCells
from polytag.data_processing.readers.columns.label_columns import decide_roles
from polytag.data_processing.readers.columns.naming import shown
from polytag.data_processing.readers.columns.roles import Roles, stated_roles
from polytag.data_processing.readers.columns.splits import split_in_path, split_of
from polytag.data_processing.readers.columns.tag_cells import BadCell
from polytag.data_processing.readers.columns.tag_columns import TagColumns
from polytag.data_processing.readers.tables.json_rows import lines_table
from polytag.data_processing.readers.tables.table import Cell, Row, Table, as_text, cell_at
from polytag.data_processing.readers.undone_work import EmptyPictures, UndoneTasks
from polytag.data_processing.readers.votes import Signed, Votes
from polytag.data_processing.records.labels import UNKNOWN
from polytag.support.errors import UserError, quoted


class TableReader(Reader):
    """A format that is no table on the disk joins in by overriding `open`."""

    has_columns = True
    form = ""
    near = ""

    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        return not probe.path.is_dir()

    def open(self) -> Table:
        return self.probe.table

    @functools.cached_property
    def table(self) -> Table:
        table = self.open()
        if not table.sample:
            raise UserError(f"{self.path} lists no images")
        return table

    @functools.cached_property
    def roles(self) -> Roles:
        return decide_roles(self.table, self.options, self.form)

    def split_by_folder(self) -> None:
        """Each image's split is then the folder that it lies in, if its name has one."""
        image = stated_roles(self.table, self.options).image
        if split_in_path(as_text(cell_at(self.table.sample[0], image))):
            self.table.split_column = image

    def keeps_splits(self) -> bool:
        stated = self.options.split_column
        return stated != "none" if stated else self.table.split_column is not None

    def column_classes(self) -> list[str]:
        return [tag for tag in self.roles.classes.values() if isinstance(tag, str)]

    def _describe(self, tags: TagColumns) -> None:
        roles = self.roles
        self.notes.append(f"columns: {roles.description()}{tags.description()}")
        if ignored := roles.others():
            self.notes.append(
                f"ignored: {shown(self.table, ignored, 20)} (--label_columns chooses the labels)"
            )

    def _unsettled_split(self, column: int) -> UserError:
        roles = self.roles
        return UserError(
            f"{self.path}: {self.table.title(column)} looks like a split. "
            f"{roles.flag([column], 'split_column')} keeps the splits, --split_column=none takes "
            f"all rows together, and {roles.flag([*roles.tags, *roles.classes, column])} reads it "
            "as labels"
        )

    def flag_for_split_folders(self) -> str:
        has_folders = split_in_path(as_text(cell_at(self.table.sample[0], self.roles.image)))
        return self.roles.flag([self.roles.image], "split_column") if has_folders else ""

    def _done_rows(self) -> Iterator[Row]:
        """Leaves out the tasks that nobody has done, or has only skipped."""
        table, roles, stated = self.table, self.roles, self.options.cell_values
        undone, empty = UndoneTasks(stated), EmptyPictures(self.path, stated)
        skipped, labels = table.column(["wascancelled"]), [*roles.tags, *roles.classes]
        for where, cells in table.rows():
            is_empty = all(_is_blank(cell_at(cells, at)) for at in labels)
            if table.hides_undone and empty.leaves_out(is_empty, where):
                continue
            is_unsigned = roles.annotation is not None and _is_blank(
                cell_at(cells, roles.annotation)
            )
            is_skipped = as_text(cell_at(cells, skipped)).lower() == "true"
            if not (is_empty and (is_unsigned or is_skipped) and undone.leaves_out(where)):
                yield where, cells
        undone.finish()
        self.notes += empty.finish()

    def entries(self) -> Iterator[Entry]:
        if self.roles.annotator is None:
            yield from (entry for _, entry in self.signed_entries())
            return
        votes = Votes(silence_is_no=self.roles.value is None)
        yield from votes.settled(self.signed_entries())
        self.notes += votes.notes()
        if votes.has_repeats and votes.shared:  # The vote hides that a column has several values.
            self.one_of = {}

    def signed_entries(self) -> Iterator[Signed]:
        table, roles = self.table, self.roles
        tags = TagColumns(roles, self.options, self.separators)
        classes = ClassCells(roles, self.options)
        self._describe(tags)
        if table.classes or (self.column_classes() and table.header and not roles.tags):
            self.classes = table.classes or ClassList(self.column_classes())
        unlisted = UNKNOWN if roles.only_verified or classes.leave_some_open else 0.0
        width = table.width if table.header or roles.classes else 0
        title, stated = cell_at(table.header, roles.split), self.options.cell_values
        split_of_text = functools.lru_cache(256)(lambda text: split_of(text, title, stated))
        image, near = roles.image, self.near
        firsts = {at: as_text(cell_at(table.sample[0], at)) for at in roles.like_splits}
        has_tasks = roles.annotation is not None or table.hides_undone
        for where, cells in self._done_rows() if has_tasks else table.rows():
            try:
                name = cells[image] if image < len(cells) else ""
                if not (name := name.strip() if type(name) is str else _name(name)):
                    raise BadCell("the image's name is missing")
                if len(cells) > width > 0 and any(cells[width:]):
                    raise BadCell("more cells than there are columns; put tags in quotes")
                labels, is_open = tags.read(cells)
                if roles.classes:
                    labels = classes.read(cells) + labels
                split = (
                    ""
                    if roles.split is None
                    else split_of_text(as_text(cell_at(cells, roles.split)))
                )
            except BadCell as error:
                raise UserError(f"{where}: {error}") from None
            for at, first in firsts.items():
                if as_text(cell_at(cells, at)) != first:
                    raise self._unsettled_split(at)
            group = "" if roles.group is None else as_text(cell_at(cells, roles.group))
            more = [other for at in roles.more_images if (other := as_text(cell_at(cells, at)))]
            group = group or (name if more else "")  # Views of one thing are held out together.
            rest = UNKNOWN if is_open else unlisted
            who = "" if roles.annotator is None else as_text(cell_at(cells, roles.annotator))
            for each in (name, *more):
                yield who, Entry(each, labels, where, rest, group, None, split, near)
        tags.finish()
        self.one_of = tags.groups()
        classes.finish()


def _is_blank(cell: Cell) -> bool:
    return as_text(cell).strip("[], ").lower() in EMPTY


def _name(cell: Cell) -> str:
    if isinstance(cell, bool | list | dict):
        raise BadCell(f"the image's name must be text, not {quoted(cell)}")
    return as_text(cell)


class TagsReader(TableReader):
    """Only by `--format`, as are those below."""

    form = "tags"

    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        return False


class ClassColumnsReader(TagsReader):
    form = "columns"


class OpenImagesReader(TagsReader):
    form = "openimages"


class JsonLinesReader(TagsReader):
    form = ""

    def open(self) -> Table:
        is_array = self.probe.start.startswith("[")
        return self.probe.table if is_array else lines_table(self.probe.file, self.options)
