"""The interface of annotation readers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from polytag.data_processing.readers.class_lists import ClassList, Tag
from polytag.data_processing.readers.format_probe import FormatProbe
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.text import TextFile


@dataclass(slots=True)
class Entry:
    """One listed image. Entries of the same image are merged later."""

    name: str
    labels: list[tuple[Tag, float]]
    where: str  # The file and line, for messages.
    unlisted: float = 0.0
    group: str = ""
    data: bytes | None = None  # The encoded image, if it is not a file.
    split: str = ""  # train, val or test, if the reader keeps splits.
    near: str = ""  # A folder below the images' root, in which the name is tried first.


@dataclass
class Reader:
    path: Path
    options: ReadOptions = field(default_factory=ReadOptions)
    # Set by the time `entries` ends: the source's own class list, and lines for the summary.
    classes: ClassList | None = None
    notes: list[str] = field(default_factory=list)
    single_label: bool = False
    chosen: int = 0  # Once it is read: the labelling page has chosen so many of its images.
    one_of: dict[str, set[Tag]] = field(default_factory=dict)  # Columns with one value a row.
    separators: dict[str, str] = field(default_factory=dict)  # Of tags, by the column's title.

    merges_copies = False  # Files with the same bytes are one image.
    lacks_tags = False  # A tag that an image does not list may still apply.
    has_columns = False
    holds_images = False
    _has_warned = False

    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        """Whether this looks like its format. It raises UserError for a file that is ambiguous."""
        return False

    def entries(self) -> Iterator[Entry]:
        raise NotImplementedError

    def keeps_splits(self) -> bool:
        """Whether every entry has a split."""
        return False

    def flag_for_split_folders(self) -> str:
        """Returns the flag that makes each image's folder its split, if there is one."""
        return ""

    def column_classes(self) -> list[str]:
        """The classes that it says anything about, if it has a column for each."""
        return []

    @cached_property
    def probe(self) -> FormatProbe:
        return FormatProbe(self.path, self.options)

    def text(self, path: Path | None = None) -> TextFile:
        """Of many files in Windows' encoding, only the first gets a warning."""
        if path is None or path == self.path:
            return self.probe.file
        file = TextFile(path, self.options.encoding, warns=not self._has_warned)
        self._has_warned |= file.is_windows
        return file
