"""The interface of annotation readers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.headers import Table, open_table
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.text import TextFile
from polytag.data_processing.records.examples import UNKNOWN
from polytag.support.errors import UserError

Tag = str | int  # A class by name or by index.


@dataclass(slots=True)
class Entry:
    """One listed image. Entries of the same image are merged later."""

    name: str
    labels: list[tuple[Tag, float]]
    where: str  # The file and line, for messages.
    unlisted: float = 0.0
    group: str = ""
    data: bytes | None = None  # The encoded image, if it is not a file.
    split: str = ""  # train, val or test, if the source says.
    near: str = ""  # A folder below the images' root, in which the name is tried first.


@dataclass
class Glimpse:
    """The start of a file, looked at once for all readers to tell whether it is theirs."""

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


@dataclass
class Reader:
    path: Path
    options: ReadOptions = field(default_factory=ReadOptions)
    # Set by the time `entries` ends, if the source has a class list of its own.
    classes: ClassList | None = None
    single_label: bool = False

    merges_copies = False  # Files with the same bytes are one image.
    has_groups = False
    holds_images = False

    @classmethod
    def claims(cls, glimpse: Glimpse) -> bool:
        """Whether this looks like its format. It raises UserError for a file that is ambiguous."""
        return False

    def entries(self) -> Iterator[Entry]:
        raise NotImplementedError

    def text(self, path: Path | None = None) -> TextFile:
        return TextFile(path or self.path, self.options.encoding)


def checked_value(value: float | None, shown: object, where: str) -> float:
    if value is None or not (0 <= value <= 1 or value == UNKNOWN):
        raise UserError(f"{where}: the label value {shown} must be from 0 to 1, or -1 for unknown")
    return value
