"""Class folders: each sub-folder's name labels all files below it."""

from collections.abc import Iterator

from polytag.data_processing.readers.base import Entry, Reader
from polytag.data_processing.readers.listing import is_clutter, walk_files
from polytag.support.console import log
from polytag.support.errors import UserError


class FolderReader(Reader):
    merges_copies = True

    def entries(self) -> Iterator[Entry]:
        inside = [path for path in self.path.iterdir() if not is_clutter(path.name)]
        loose = sorted(path.name for path in inside if not path.is_dir())
        if len(loose) == len(inside):
            raise UserError(f"{self.path} has no class folders; give the annotations as --labels")
        if loose:
            log.warning(
                "%d files, such as %s, are in no class folder and are left out",
                len(loose),
                loose[0],
            )
        for name in walk_files(self.path):
            folder, slash, _ = name.partition("/")
            if slash:
                yield Entry(name, [(folder, 1.0)], str(self.path / folder))
