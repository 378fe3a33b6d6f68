"""The start of an annotation file, looked at once for all readers to tell whether it is theirs."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from polytag.data_processing.readers.base import ReadOptions
from polytag.data_processing.readers.headers import Table, open_table
from polytag.data_processing.readers.text import TextFile
from polytag.support.errors import UserError


@dataclass
class Glimpse:
    path: Path
    options: ReadOptions

    @cached_property
    def file(self) -> TextFile:
        file = TextFile(self.path, self.options.encoding)
        self.options.encoding = file.encoding
        return file

    @cached_property
    def start(self) -> str:
        """The first characters after any white space; none of a folder."""
        if self.path.is_dir():
            return ""
        try:
            with self.file.open() as stream:
                return stream.read(1 << 16).lstrip()
        except UnicodeError:
            return ""  # Reading it by lines names the place.

    @cached_property
    def lines(self) -> list[str]:
        if not (sample := self.file.sample()):
            raise UserError(f"{self.path} is empty")
        return sample

    @cached_property
    def table(self) -> Table:
        return open_table(self.file, self.options)
