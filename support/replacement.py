"""The way that commands write: a result is built aside, and its files are swapped in together.

Each folder concerned gets a hidden work folder with `new/` and `old/`. A journal lies there for as
long as files are being moved. Whoever finds one, after a failure or a kill, moves them back.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from polytag.support.errors import DamagedError, UserError, working_on
from polytag.support.files import atomic_open, is_stream, make_folder, sync
from polytag.support.ownership import Kind, claim, write_receipt

_LOCK_WAIT_SECONDS = 3


def _files_in(folder: Path) -> list[str]:
    return sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if not p.is_dir())


def _move(source: Path, target: Path) -> None:
    make_folder(target.parent)
    os.replace(source, target)


class Staging:
    """Where the result `name` of `folder` is built."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.work = folder / f".{name[:50]}.replacing"
        self.new, self.old = self.work / "new", self.work / "old"
        self.journal = self.work / "swap.json"

    def _lock(self, seconds: float) -> contextlib.AbstractContextManager[object]:
        import filelock  # Slow to import, and readers rarely need it.

        try:
            return filelock.FileLock(self.work / "lock").acquire(seconds)
        except filelock.Timeout:
            raise UserError(f"another command is writing {self.folder / self.name}") from None

    def _undo(self) -> None:
        """The swap is complete once the first folder's journal is gone."""
        if not self.journal.exists():
            return
        try:
            moves = json.loads(self.journal.read_bytes())
            here = self.folder.resolve()
            parts = [(Staging(here / place, self.name), names) for place, names in moves]
            paths = [Path(name) for _, names in parts for name in names]
            if any(path.is_absolute() or ".." in path.parts for path in paths):
                raise ValueError("it names files elsewhere")
            unfinished = parts[0][0].journal.exists()
        except (ValueError, TypeError, IndexError) as error:
            raise DamagedError(self.journal, error, f"{self.old} has the old files") from None
        for part, names in parts:
            if unfinished and part.journal.exists():
                for name in names:
                    if not (part.new / name).exists() and (part.folder / name).exists():
                        _move(part.folder / name, part.new / name)
                for name in _files_in(part.old):
                    _move(part.old / name, part.folder / name)
        for part, _ in parts:
            part.journal.unlink(missing_ok=True)

    def recover(self) -> None:
        """For readers: waits for a swap that is under way, or undoes one that was killed."""
        if not self.journal.exists():
            return
        try:
            lock = self._lock(60)
        except FileNotFoundError:  # The swap has ended meanwhile, and its folder is gone.
            return
        with lock:
            self._undo()

    @contextlib.contextmanager
    def held(self, resumes: bool = False) -> Iterator["Staging"]:
        """The work folder goes afterwards, unless the work `resumes` and was only interrupted."""
        made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        keep = True
        try:
            make_folder(self.work)
            with self._lock(_LOCK_WAIT_SECONDS), working_on(self.folder):
                self._undo()
                for stale in (self.old,) if resumes else (self.old, self.new):
                    shutil.rmtree(stale, ignore_errors=True)
                make_folder(self.new)
                keep = False
                try:
                    yield self
                except KeyboardInterrupt:
                    keep = resumes
                    raise
                finally:
                    if not keep and not self.journal.exists():
                        shutil.rmtree(self.work, ignore_errors=True)
        except OSError as error:  # The user knows the result by its own name.
            named = str(error.filename).replace(str(self.new), str(self.folder))
            if error.filename:
                error.filename = str(self.folder) if named.startswith(str(self.work)) else named
            raise
        finally:
            with contextlib.suppress(OSError):
                for path in made:
                    path.rmdir()


def swap_in(parts: Sequence[tuple[Staging, Iterable[Path]]], last: str = "") -> None:
    """Puts each staging's new files in place of the old ones given with it: all, or none.

    `last` names the file without which other programs do not open the result. It is absent for as
    long as old and new files are mixed.
    """
    moves = []
    for part, old in parts:
        going = {str(path.relative_to(part.folder)) for path in old if os.path.lexists(path)}
        coming = sorted(_files_in(part.new), key=lambda name: name == last)
        for name in coming:
            if os.path.lexists(part.folder / name) and name not in going:
                raise UserError(f"{part.folder / name} is in the way, and was left as it is")
            sync(part.new / name)
        moves.append((part, sorted(going, key=lambda name: name != last), coming))
    first, leaving, arriving = moves[0]
    if len(moves) == len(arriving) == 1 and set(leaving) <= set(arriving):
        _move(first.new / arriving[0], first.folder / arriving[0])
        return
    try:
        for part, _, _ in moves:
            here = part.folder.resolve()
            with atomic_open(part.journal) as stream:
                json.dump(
                    [(os.path.relpath(p.folder.resolve(), here), n) for p, _, n in moves], stream
                )
            sync(part.work)
        for part, leaving, _ in moves:
            for name in leaving:
                _move(part.folder / name, part.old / name)
        for part, _, arriving in moves:
            for name in arriving:
                _move(part.new / name, part.folder / name)
            sync(part.folder)
        for part, _, _ in moves:
            part.journal.unlink()
    finally:
        for part, _, _ in moves:
            part._undo()


@contextlib.contextmanager
def replacing(
    outputs: Mapping[Path, Kind], inputs: Iterable[str | Path] = (), name: str = ""
) -> Iterator[list[Path]]:
    """Gives the paths at which to write `outputs`, which lie in one folder.

    The outputs are claimed before the block runs, and replaced if it succeeds. One that the block
    does not write is removed. A stream is written to directly. With a `name`, they are part of a
    model, which users may edit and commands then renew, and so get no receipts.
    """
    files = [path for path in outputs if not is_stream(path)]
    if not files:
        yield list(outputs)
        return
    staging = Staging(files[0].parent, name or files[0].name)
    staging.recover()
    claim(outputs, inputs)
    with staging.held():
        yield [staging.new / path.name if path in files else path for path in outputs]
        claim(outputs)  # The work may have taken hours.
        for path in [] if name else files:
            write_receipt(path, staging.new / path.name)
        swap_in([(staging, files)])
