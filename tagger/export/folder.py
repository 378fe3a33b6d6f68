"""An export's folder: its description, and which of the files there it vouches for."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from polytag.data_processing.records.seen_images import SEEN_FILE
from polytag.support.errors import UserError
from polytag.support.files import file_digest, sync
from polytag.support.ownership import Kind, claim
from polytag.support.replacement import Staging, swap_in
from polytag.tagger.model.export_format import CARD, DESCRIPTION, FAMILIARITY, FILES, FORMAT


def write_description(folder: Path, content: dict[str, Any]) -> None:
    """Adds the digest of each file that `folder` holds."""
    found = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {path.relative_to(folder).as_posix(): file_digest(path) for path in found}
    FORMAT.write(folder / DESCRIPTION, content | {"files": files})


def exported_files(folder: Path, kind: str) -> list[Path]:
    """Returns those of an earlier export. Refuses any other file under a name that `kind` needs."""
    claim({folder / DESCRIPTION: FORMAT.kind})
    described = (folder / DESCRIPTION).is_file() and (folder / DESCRIPTION).stat().st_size
    listed = FORMAT.read(folder / DESCRIPTION)["files"] if described else {}

    def is_listed(name: str, path: Path) -> bool:
        return name in listed and listed[name] in ("", file_digest(path))

    names = {
        CARD,
        SEEN_FILE,
        FAMILIARITY,
        *FILES[kind],
        *(n for n in listed if not Path(n).is_absolute() and ".." not in n),
    }
    kinds = {folder / n: Kind("part of an export", functools.partial(is_listed, n)) for n in names}
    claim(dict(sorted(kinds.items())))
    return [path for path in (folder / DESCRIPTION, *kinds) if path.exists()]


@contextlib.contextmanager
def new_export(folder: Path, kind: str, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder, whose files become the export if the block succeeds."""
    if not folder.exists():  # TensorFlow Serving would try to load it as soon as it does.
        with Staging(folder.parent, folder.name).held() as staging:
            (aside := staging.new / folder.name).mkdir()
            yield aside
            for path in aside.rglob("*"):
                sync(path)
            aside.rename(folder)
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file, not a folder")
    staging = Staging(folder, "export")
    staging.recover()
    if any(path.stat().st_size for path in exported_files(folder, kind)) and not overwrite:
        raise UserError(f"{folder} already holds an export; --overwrite replaces it")
    with staging.held():
        yield staging.new
        swap_in([(staging, exported_files(folder, kind))], last=FILES[kind][0])
