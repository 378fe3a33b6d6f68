"""`--add_labels`: further annotations, each in any format, beside the main ones."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from polytag.data_processing.readers import open_reader
from polytag.data_processing.readers.base import Entry, Reader
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.support.errors import working_on


def open_added(path: Path, main: ReadOptions, classes: ClassList | None) -> tuple[str, Reader]:
    """Returns what `open_reader` does. Flags about columns are for the main annotations alone."""
    options = ReadOptions(main.images, main.image_ending, classes=classes, split_column="none")
    return open_reader(path, options)


class WithAdded(Reader):
    """The added images are for training."""

    def __init__(self, main: Reader, paths: Sequence[Path]) -> None:
        super().__init__(main.path, main.options)
        self._main, self._paths = main, paths
        self.merges_copies, self.holds_images = main.merges_copies, main.holds_images
        self.lacks_tags = main.lacks_tags

    def keeps_splits(self) -> bool:
        return self._main.keeps_splits()

    def entries(self) -> Iterator[Entry]:
        yield from self._main.entries()
        own, split = self.options, "train" if self.keeps_splits() else ""
        self.classes, self.notes = self._main.classes, list(self._main.notes)
        self.single_label, self.one_of = self._main.single_label, self._main.one_of
        classes = own.classes or self.classes
        for path in self._paths:
            count = 0
            with working_on(path):
                name, reader = open_added(path, own, classes)
                for entry in reader.entries():
                    entry.split, count = split, count + 1
                    yield entry
            self.notes.append(f"added {count:,} rows from {path}, in the format `{name}`")
