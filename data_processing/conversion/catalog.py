"""The listed images, merged and shuffled in a temporary database, so that memory stays flat."""

import hashlib
import itertools
import marshal
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from polytag.data_processing.image_files import BadImage, read_file
from polytag.data_processing.readers.base import Entry, Tag
from polytag.data_processing.readers.class_lists import ClassList, canonical
from polytag.data_processing.readers.locator import Locator
from polytag.data_processing.records.examples import UNKNOWN
from polytag.support.console import log, progress
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_CLASSES
from polytag.support.parallel import parallel_map

Labels = dict[int, float]


class Item(NamedTuple):
    """One image to convert."""

    name: str
    labels: Labels
    unlisted: float
    where: str
    listings: int  # How many entries were merged into it.
    data: bytes | None
    group: str
    digest: bytes | None


def _blob(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def merge_labels(parts: list[tuple[Labels, float]]) -> tuple[Labels, float]:
    """Of several statements about a class, the highest wins; an explicit one beats none."""
    merged = dict(parts[0][0])
    for labels, _ in parts[1:]:
        for index, value in labels.items():
            merged[index] = max(value, merged.get(index, UNKNOWN))
    return merged, max(unlisted for _, unlisted in parts)


class Catalog:
    """SQLite keeps it under TMPDIR, and removes it however the process ends."""

    def __init__(self, root: Path, seed: int) -> None:
        self.root, self.listed, self.missing = root, 0, 0
        self.tags: dict[Tag, str] = {}  # Each tag, and where it is first used.
        self._key, self._source = str(seed).encode(), hashlib.sha256()
        self._db = sqlite3.connect("")
        self._db.executescript(
            """PRAGMA journal_mode = OFF; PRAGMA cache_size = -4000;
            CREATE TABLE entries (place BLOB, name BLOB, rest BLOB, digest BLOB, data BLOB);"""
        )

    def close(self) -> None:
        self._db.close()

    def _place(self, name: bytes) -> bytes:
        """Sorting by it shuffles the images, whatever the order of the list."""
        return hashlib.blake2b(name, digest_size=12, key=self._key).digest()

    def add(self, entries: Iterable[Entry]) -> None:
        locator, tags = Locator(self.root), self.tags

        def rows() -> Iterator[tuple[bytes, bytes, bytes, bytes | None]]:
            listed, name, size = None, "", 0
            for entry in progress(entries, desc="reading labels", unit="row"):
                if entry.data is not None:
                    name, size = entry.name, len(entry.data)
                    self._source.update(entry.data)
                elif entry.name != listed:
                    listed, (name, size) = entry.name, locator.find(entry.name)
                labels = [(canonical(t) if isinstance(t, str) else t, v) for t, v in entry.labels]
                for tag, _ in labels:
                    tags.setdefault(tag, entry.where)
                if len(tags) > MAX_CLASSES:
                    raise UserError(f"{entry.where}: above the limit of {MAX_CLASSES:,} classes")
                self.listed += 1
                self.missing += size < 0
                self._source.update(
                    ascii((name, size, labels, entry.unlisted, entry.group)).encode()
                )
                rest = marshal.dumps((labels, entry.unlisted, entry.where, entry.group))
                yield self._place(_blob(name)), _blob(name), rest, entry.data

        try:
            self._db.executemany("INSERT INTO entries VALUES (?, ?, ?, NULL, ?)", rows())
            self._db.execute("CREATE INDEX shuffled ON entries (place)")
        except sqlite3.OperationalError as error:
            raise UserError(
                f"cannot keep the list in the temporary folder ({error}); set TMPDIR"
            ) from None

    def source_digest(self) -> str:
        return self._source.hexdigest()

    def hash_contents(self, workers: int, merge_copies: bool) -> None:
        """Reads every image. With `merge_copies`, files with the same bytes become one item."""

        def digests(rows: list[tuple[int, bytes, bytes | None]]) -> list[tuple[bytes | None, int]]:
            found: list[tuple[bytes | None, int]] = []
            for row, name, data in rows:
                try:
                    data = data or read_file(
                        os.path.join(self.root, name.decode(errors="surrogatepass"))
                    )
                except BadImage:
                    data = None  # It is rejected, with its reason, when its shard is written.
                found.append((hashlib.sha256(data).digest()[:16] if data else None, row))
            return found

        query = "SELECT rowid, name, data FROM entries WHERE rowid BETWEEN ? AND ?"
        starts = range(1, self.listed + 1, 64)
        chunks = (self._db.execute(query, (start, start + 63)).fetchall() for start in starts)
        with progress(total=self.listed, desc="finding copies") as bar:
            for found in parallel_map(digests, chunks, workers):
                self._db.executemany("UPDATE entries SET digest = ? WHERE rowid = ?", found)
                bar.update(len(found))
        if merge_copies:
            self._db.executescript(
                """CREATE INDEX copies ON entries (digest);
                UPDATE entries SET place = (
                    SELECT place FROM entries AS first WHERE first.digest = entries.digest
                    ORDER BY rowid LIMIT 1
                ) WHERE digest IS NOT NULL;"""
            )

    def __len__(self) -> int:
        return self._db.execute("SELECT COUNT(DISTINCT place) FROM entries").fetchone()[0]

    def own_classes(self) -> ClassList:
        """The classes that the tags make, when nothing else lists them."""
        names = sorted(tag for tag in self.tags if isinstance(tag, str))
        if not names:
            highest = max((int(tag) for tag in self.tags), default=-1)
            if highest >= MAX_CLASSES:
                raise UserError(f"{self.tags[highest]}: above the limit of {MAX_CLASSES:,} classes")
            return ClassList.of_size(highest + 1)
        if len(names) < len(self.tags):
            index = next(tag for tag in self.tags if isinstance(tag, int))
            raise UserError(f"{self.tags[index]}: class indices beside class names need --classes")
        spellings: dict[str, str] = {}
        for name in names:
            if (other := spellings.setdefault(name.casefold(), name)) != name:
                log.warning("%s: %r and %r are kept as two classes", self.tags[name], name, other)
        return ClassList(
            sorted(names, key=lambda n: (0, len(n), n) if n.isdecimal() else (1, 0, n))
        )

    def indices(self, classes: ClassList, origin: str) -> dict[Tag, int]:
        found = {}
        for tag, where in self.tags.items():
            index = classes.find(tag)
            if index is None:
                raise UserError(
                    f"{where}: class {quoted(tag)} is not among the {len(classes.names)} "
                    f"classes of {origin}"
                )
            found[tag] = index
        return found

    def items(self, indices: dict[Tag, int], with_data: bool = True) -> Iterator[Item]:
        """Each image once, in shuffled order."""
        data = "data" if with_data else "NULL"
        rows = self._db.execute(
            f"SELECT place, name, rest, digest, {data} FROM entries ORDER BY place, rowid"
        )
        for _, same in itertools.groupby(rows, lambda row: row[0]):
            listings = list(same)
            rests = [marshal.loads(row[2]) for row in listings]
            parts = []
            for pairs, unlisted, _, _ in rests:
                labels: Labels = {}
                for tag, value in pairs:
                    labels[indices[tag]] = max(value, labels.get(indices[tag], UNKNOWN))
                parts.append((labels, unlisted))
            _, name, _, digest, image = listings[0]
            group = "\0".join(sorted({rest[3] for rest in rests if rest[3]}))
            text = name.decode(errors="surrogatepass")
            yield Item(text, *merge_labels(parts), rests[0][2], len(rests), image, group, digest)
