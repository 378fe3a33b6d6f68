"""Reads any table, once its columns have their roles."""

import functools
from collections.abc import Iterator

from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.columns.class_cells import ClassCells
from polytag.data_processing.readers.columns.label_columns import decide_roles
from polytag.data_processing.readers.columns.naming import shown
from polytag.data_processing.readers.columns.roles import Roles, stated_roles
from polytag.data_processing.readers.columns.splits import split_in_path, split_of
from polytag.data_processing.readers.columns.tag_cells import BadCell
from polytag.data_processing.readers.columns.tag_columns import TagColumns
from polytag.data_processing.readers.tables.json_rows import lines_table
from polytag.data_processing.readers.tables.table import Cell, Table, as_text, cell_at
from polytag.data_processing.records.examples import UNKNOWN
from polytag.support.console import log
from polytag.support.errors import UserError, quoted

_FOLDERS_WATCHED = 100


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

    def _warn_of_split_folders(self, folders: set[str]) -> None:
        splits = {split_in_path(f"{folder}/") for folder in folders}
        if len(splits) > 1 and "" not in splits and not self.keeps_splits():
            log.warning(
                "%s: the images lie in folders of splits, but all rows are taken together. %s "
                "keeps the splits, and --split_column=none keeps it so",
                *(self.path, self.roles.flag([self.roles.image], "split_column")),
            )

    def entries(self) -> Iterator[Entry]:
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
        image, near, folders = roles.image, self.near, set[str]()
        for where, cells in table.rows():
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
            if len(folders) < _FOLDERS_WATCHED and ("/" in name or "\\" in name):
                folders.add(name.replace("\\", "/").rpartition("/")[0])
            group = "" if roles.group is None else as_text(cell_at(cells, roles.group))
            yield Entry(
                name, labels, where, UNKNOWN if is_open else unlisted, group, None, split, near
            )
        tags.finish()
        classes.finish()
        if not self.options.split_column:
            self._warn_of_split_folders(folders)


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
