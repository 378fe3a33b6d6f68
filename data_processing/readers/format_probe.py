"""The start of a file or a folder, looked at once for all readers to tell whether it is theirs."""

import itertools
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from polytag.data_processing.readers.annotation_folders import annotation_files, near_of
from polytag.data_processing.readers.json_files import Outline, outline
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.delimited import text_table
from polytag.data_processing.readers.tables.json_rows import document_table, lines_table
from polytag.data_processing.readers.tables.parquet import ParquetTable
from polytag.data_processing.readers.tables.table import Table
from polytag.data_processing.readers.tables.workbook import is_workbook, workbook_table
from polytag.data_processing.readers.text import TextFile
from polytag.support.ownership import beginning

_START, _FILES_LOOKED_AT = 1 << 16, 50


@dataclass
class FormatProbe:
    path: Path
    options: ReadOptions
    warns: bool = True  # Not of a folder's files, which the reader opens again.

    @cached_property
    def file(self) -> TextFile:
        return TextFile(self.path, self.options.encoding, self.warns)

    @cached_property
    def container(self) -> str:
        """ "folder", "workbook", "parquet" or "text"."""
        if not self.path.is_file():
            return "folder" if self.path.is_dir() else "text"
        start = beginning(self.path, 4)
        if start == b"PK\3\4" and (self.path.suffix.lower() == ".xlsx" or is_workbook(self.path)):
            return "workbook"
        return "parquet" if start == b"PAR1" else "text"

    @cached_property
    def start(self) -> str:
        """The first characters of a text, after any white space."""
        if self.container != "text":
            return ""
        try:
            with self.file.open() as stream:
                return stream.read(_START).lstrip()
        except UnicodeError:
            return ""  # Reading it by lines names the place.

    @cached_property
    def is_json(self) -> bool:
        is_named_so = self.path.suffix.lower() in (".json", ".jsonl")  # Even with a comment first.
        opens = r"[{[]|//|/\*|```" if is_named_so else r'\{|\[\s*([][{"]|$)'
        return bool(re.match(opens, self.start))

    @cached_property
    def is_json_lines(self) -> bool:
        """Values, each on a line of its own."""
        first, _, rest = (part.strip() for part in self.start.partition("\n"))
        if first[:1] + first[-1:] + rest[:1] in ("{}{", "[]["):
            return True
        if not first.startswith("{") or first == "{":
            return False
        is_cut = len(first) > _START // 2
        return self.path.suffix.lower() in (".jsonl", ".ndjson") or (
            is_cut and self.outline.several
        )

    @cached_property
    def outline(self) -> Outline:
        return outline(self.file)

    @property
    def document_keys(self) -> dict[str, str]:
        """Those of a file that is one JSON object, with their kinds."""
        is_document = self.start.startswith("{") and not self.is_json_lines
        return self.outline.keys if is_document else {}

    @cached_property
    def parquet(self) -> ParquetTable:
        return ParquetTable(self.path, self.options.images, self.options.image_column)

    @cached_property
    def text_table(self) -> Table:
        return text_table(self.file, self.options)

    @cached_property
    def table(self) -> Table:
        if self.container == "workbook":
            return workbook_table(self.path, self.options)
        if self.container == "parquet":
            return self.parquet.table(self.options)
        if not self.is_json:
            return self.text_table
        if self.is_json_lines:
            return lines_table(self.file, self.options)
        return document_table(self.file, self.outline, self.options)

    @cached_property
    def inside(self) -> list["FormatProbe"]:
        """The first annotation files of a folder."""
        names = annotation_files(self.path) if self.container == "folder" else ()
        first = itertools.islice(names, _FILES_LOOKED_AT)
        return [FormatProbe(self.path / name, self.options, warns=False) for name in first]

    def inside_ending(self, *endings: str) -> list["FormatProbe"]:
        return [each for each in self.inside if each.path.suffix.lower() in endings]

    def are_beside_pictures(self, files: list["FormatProbe"]) -> bool:
        """Whether most of these files in the folder have a picture's name."""
        near, find = near_of(self.path, self.options.images), self.options.locator.find
        names = (each.path.relative_to(self.path).with_suffix("").as_posix() for each in files)
        found = (find(name, near) for name in names)
        return sum(each.size >= 0 or bool(each.problem) for each in found) * 2 > len(files)
