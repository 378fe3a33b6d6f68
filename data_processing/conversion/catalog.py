"""The listed images, merged and shuffled in a temporary database, so that memory stays flat."""

import collections
import contextlib
import functools
import hashlib
import itertools
import marshal
import operator
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytag.data_processing.conversion.tag_census import TagCensus
from polytag.data_processing.images.collection_range import collection_range, measure_range
from polytag.data_processing.images.files import read_file
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.near_duplicates import perceptual_hash
from polytag.data_processing.images.pixel_range import PixelRange
from polytag.data_processing.readers.base import Entry
from polytag.data_processing.readers.class_lists import Tag
from polytag.data_processing.readers.columns.splits import split_in_path
from polytag.data_processing.readers.locator import Found, Locator, may_be_one_image
from polytag.data_processing.readers.split_names import SPLITS
from polytag.data_processing.records.labels import POSITIVE_FROM, UNKNOWN
from polytag.support.console import progress
from polytag.support.errors import UserError, quoted, working_on
from polytag.support.parallel import parallel_map

Labels = dict[int, float]
RANGE_SAMPLE = 64
_VALUE = operator.itemgetter(1)
_ALL_BUT_LABELS = operator.attrgetter("name", "near", "split", "unlisted", "group", "data")
_SPLIT_NUMBERS = {"": 0} | {name: number for number, name in enumerate(SPLITS)}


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
    perceptual: bytes | None = None  # Its perceptual hash, which finds resized copies.
    problem: str = ""  # Why the name leads to no one file.


def _blob(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _text(blob: bytes) -> str:
    return blob.decode(errors="surrogatepass")


def merge_labels(parts: list[tuple[Labels, float]]) -> tuple[Labels, float]:
    """Of several statements about a class, the highest wins; an explicit one beats none."""
    if len(parts) == 1:
        return parts[0]
    merged = dict(parts[0][0])
    for labels, _ in parts[1:]:
        for index, value in labels.items():
            merged[index] = max(value, merged.get(index, UNKNOWN))
    return merged, max(unlisted for _, unlisted in parts)


def shuffled_place(name: str, seed: int) -> bytes:
    """Sorting by it shuffles the images, whatever the order of the list."""
    return hashlib.blake2b(_blob(name), digest_size=12, key=str(seed).encode()).digest()


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _examine_rows(
    function: Callable[[bytes], bytes | None],
    root: str,
    rows: list[tuple[int, bytes, bytes | None]],
) -> list[tuple[bytes | None, int]]:
    found: list[tuple[bytes | None, int]] = []
    for row, name, data in rows:
        path = os.path.join(root, _text(name))
        with working_on(path):
            # A bad image is rejected, with its reason, when its shard is written.
            with contextlib.suppress(BadImage):
                data = data or read_file(path)
            found.append((function(data) if data else None, row))
    return found


class Catalog:
    """SQLite keeps it under TMPDIR, and removes it however the process ends."""

    def __init__(self, root: Path, seed: int) -> None:
        self.root, self.listed, self.missing = root, 0, 0
        self.problem = ""  # The first name that fits several files, or shares one, and its place.
        self._seed, self._source = seed, hashlib.sha256()
        self.example: Entry | None = None  # The first with a label, as it was understood.
        self.first_missing, self.census = "", TagCensus()
        self.in_split_folders: dict[str, str] = {}  # The first image in each split's folder.
        self._searched, self._rows, self._length = False, 0, 0
        self._db = sqlite3.connect("")
        self._db.executescript(
            """PRAGMA journal_mode = OFF; PRAGMA cache_size = -4000;
            CREATE TABLE hashes (entry INTEGER PRIMARY KEY, perceptual BLOB);
            CREATE TABLE entries (place BLOB, name BLOB, rest BLOB, digest BLOB, data BLOB,
                                  listed BLOB, problem BLOB, split INTEGER);"""
        )

    def __enter__(self) -> "Catalog":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._db.close()
        if isinstance(error, sqlite3.OperationalError):
            folder = os.environ.get("SQLITE_TMPDIR") or os.environ.get("TMPDIR") or "/var/tmp"
            raise UserError(f"cannot keep the list in {folder} ({error}); set TMPDIR") from None

    def _row(self, same: Iterator[Entry], locator: Locator) -> tuple[object, ...]:
        """Of entries that differ only in their labels and their place, as a long table's do."""
        first, count = next(same), 0
        if first.data is None:
            name, size, listed, problem = locator.find(first.name, first.near, first.split)
        else:
            name, size, listed, problem = Found(first.name, len(first.data))
        merged: list[tuple[Tag, float]] = []
        for entry in itertools.chain([first], same):
            count += 1
            if entry.data is not None:
                self._source.update(entry.data)
            merged += (labels := self.census.spelt(entry))
            stated = ascii((name, size, labels, entry.unlisted, entry.group))
            self._source.update((stated + (entry.split if entry.split != "train" else "")).encode())
        self.listed += count
        self._rows += 1
        self._searched |= bool(listed)
        if "/" in name and not first.split:
            self.in_split_folders.setdefault(split_in_path(name), name)
        if size < 0:
            like = "" if self.missing or problem else locator.similar(name)
            hint = f" (there is {quoted(like)}, but that is another name)" if like else ""
            self._miss(f"{first.where}: {quoted(name)}{hint}", problem, count)
        if not (self.example and self.example.labels):
            self.example = Entry(name, [p for p in merged if p[1]], first.where, first.unlisted)
        self.census.count(merged)
        rest = marshal.dumps((merged, first.unlisted, first.where, first.group, count))
        notes = _blob(listed) if listed else None, _blob(problem) if problem else None
        place = shuffled_place(name, self._seed)
        return place, _blob(name), rest, first.data, *notes, _SPLIT_NUMBERS[first.split]

    def add(self, entries: Iterable[Entry], locator: Locator) -> None:
        shown = progress(entries, desc="reading labels", unit="row", miniters=100)
        rows = (self._row(same, locator) for _, same in itertools.groupby(shown, _ALL_BUT_LABELS))
        self._db.executemany("INSERT INTO entries VALUES (?, ?, ?, NULL, ?, ?, ?, ?)", rows)
        self._db.execute("CREATE INDEX shuffled ON entries (place)")
        if self._searched:
            self._part_namesakes()

    def _miss(self, where: str, problem: str, count: int) -> None:
        self.missing, self.first_missing = self.missing + count, self.first_missing or where
        if problem and not self.problem:
            self.problem = f"{where}: {problem}"

    def _part_namesakes(self) -> None:
        """A file that was searched for is not taken if another listed image leads to it too."""
        self._db.execute(
            """CREATE TABLE contested AS SELECT place FROM entries GROUP BY place
            HAVING COUNT(DISTINCT COALESCE(listed, name)) > 1"""
        )
        same = "SELECT rowid, name, listed, rest FROM entries WHERE place = ?"
        part = "UPDATE entries SET place = ?, name = listed, problem = ? WHERE rowid = ?"
        for (place,) in self._db.execute("SELECT place FROM contested"):
            rows = self._db.execute(same, (place,)).fetchall()
            file, names = _text(rows[0][1]), dict.fromkeys(_text(r[2] or r[1]) for r in rows)
            for row, _, listed, rest in filter(lambda row: row[2], rows):
                rivals = (name for name in names if not may_be_one_image(_text(listed), name, file))
                if rival := next(rivals, None):
                    problem = f"missing file; {file} is like it, but also like the listed {rival}"
                    _, _, where, _, count = marshal.loads(rest)
                    self._miss(f"{where}: {quoted(_text(listed))}", problem, count)
                    own = shuffled_place(_text(listed), self._seed)
                    self._db.execute(part, (own, _blob(problem), row))
                    self._source.update(listed)

    def source_digest(self) -> str:
        return self._source.hexdigest()

    def _examine(
        self, function: Callable[[bytes], bytes | None], store: str, workers: int, title: str
    ) -> None:
        """Reads every image, and runs the statement `store` on its result and its row."""
        query = "SELECT rowid, name, data FROM entries WHERE rowid BETWEEN ? AND ?"
        starts = range(1, self._rows + 1, 64)
        chunks = (self._db.execute(query, (start, start + 63)).fetchall() for start in starts)
        work = functools.partial(_examine_rows, function, str(self.root))
        with progress(total=self._rows, desc=title) as bar:
            for found in parallel_map(work, chunks, workers, processes=function is not _digest):
                self._db.executemany(store, found)
                bar.update(len(found))

    def hash_perceptually(self, workers: int, pixel_range: PixelRange | None) -> None:
        store = "INSERT INTO hashes (perceptual, entry) VALUES (?, ?)"
        perceptual = functools.partial(perceptual_hash, pixel_range=pixel_range)
        self._examine(perceptual, store, workers, "finding near-copies")

    def pixel_range(self, workers: int) -> PixelRange | None:
        """Reads all images, if a sample shows that their type's range does not suit them."""
        query = """SELECT rowid, name, data FROM entries
            WHERE lower(CAST(name AS TEXT)) NOT GLOB '*.jp*g' ORDER BY place LIMIT ?"""
        rows = self._db.execute(query, (RANGE_SAMPLE,))
        sample = (_examine_rows(measure_range, str(self.root), [row])[0][0] for row in rows)
        if not collection_range(list(filter(None, sample))):
            return None
        self._db.execute("CREATE TABLE ranges (measure BLOB, entry INTEGER)")
        self._examine(measure_range, "INSERT INTO ranges VALUES (?, ?)", workers, "pixel range")
        found = self._db.execute("SELECT DISTINCT measure FROM ranges WHERE measure IS NOT NULL")
        return collection_range([measure for (measure,) in found])

    def hash_contents(self, workers: int, merge_copies: bool) -> None:
        """With `merge_copies`, files with the same bytes become one item."""
        store = "UPDATE entries SET digest = ? WHERE rowid = ?"
        self._examine(_digest, store, workers, "finding copies")
        if merge_copies:
            self._length = 0
            self._db.executescript(
                """CREATE INDEX copies ON entries (digest);
                UPDATE entries SET place = (
                    SELECT place FROM entries AS first WHERE first.digest = entries.digest
                    ORDER BY rowid LIMIT 1
                ) WHERE digest IS NOT NULL;"""
            )

    def __len__(self) -> int:
        if not self._length:
            (self._length,) = self._db.execute(
                "SELECT COUNT(DISTINCT place) FROM entries"
            ).fetchone()
        return self._length

    def positives(self, indices: Mapping[Tag, int]) -> dict[int, int]:
        """The number of images for each class that has any."""
        counts = {indices[tag]: count for tag, count in self.census.positives.items()}
        if len(counts) == len(self.census.positives) and len(self) == self._rows:
            return counts
        # Entries or tags were merged, and so were counted twice.
        counts = collections.defaultdict(int)
        rows = self._db.execute("SELECT place, rest FROM entries ORDER BY place")
        shown = progress(rows, total=self._rows, desc="counting tags", unit="row")
        for _, same in itertools.groupby(shown, lambda row: row[0]):
            pairs = (pair for _, rest in same for pair in marshal.loads(rest)[0])
            for index in {indices[tag] for tag, value in pairs if value >= POSITIVE_FROM}:
                counts[index] += 1
        return counts

    def splits(self) -> np.ndarray:
        """For each item, its place in SPLITS. One that is listed in several is held out."""
        rows = self._db.execute("SELECT MAX(split) FROM entries GROUP BY place ORDER BY place")
        return np.fromiter((split for (split,) in rows), np.int8)

    def in_several_splits(self) -> tuple[int, str]:
        """The number of such items, and the name of one."""
        count, name = self._db.execute(
            """SELECT COUNT(*), MIN(name) FROM (
                SELECT name FROM entries GROUP BY place HAVING MIN(split) < MAX(split))"""
        ).fetchone()
        return count, _text(name or b"")

    def has_images_in(self, folder: str) -> bool:
        """`folder` is relative to the root."""
        query = "SELECT 1 FROM entries WHERE name > ? AND name < ? LIMIT 1"
        return bool(self._db.execute(query, (_blob(f"{folder}/"), _blob(f"{folder}0"))).fetchone())

    def item_names(self, wanted: set[str], locator: Locator) -> dict[str, str]:
        """The item that each name means, if any, as records or annotations spell it."""

        def among(spellings: set[str]) -> dict[str, str]:
            found: dict[str, str] = {}
            rows = self._db.execute("SELECT place, name FROM entries ORDER BY place, rowid")
            for _, same in itertools.groupby(rows, lambda row: row[0]):
                for name in (names := [_text(row[1]) for row in same]):
                    stored = name.encode(errors="backslashreplace").decode().strip()
                    found |= dict.fromkeys(spellings & {name, stored}, names[0])
            return found

        found = among(wanted)
        files = {name: locator.find(name).name for name in wanted - found.keys()}
        by_file = among(set(files.values())) if files else {}
        return found | {name: by_file[file] for name, file in files.items() if file in by_file}

    def items(self, indices: dict[Tag, int], with_data: bool = True) -> Iterator[Item]:
        """Each image once, in shuffled order: `with_data`, or else with its perceptual hash."""
        hashes = "NULL, (SELECT perceptual FROM hashes WHERE entry = entries.rowid)"
        data = "data, NULL" if with_data else hashes
        rows = self._db.execute(
            f"SELECT place, name, rest, digest, {data}, problem FROM entries ORDER BY place, rowid"
        )
        for _, same in itertools.groupby(rows, lambda row: row[0]):
            listings = list(same)
            rests = [marshal.loads(row[2]) for row in listings]
            parts = []
            for pairs, unlisted, *_ in rests:
                # Sorted so that the highest of a repeated class's values comes last.
                labels = {indices[tag]: value for tag, value in sorted(pairs, key=_VALUE)}
                parts.append((labels, unlisted))
            _, name, _, digest, image, perceptual, problem = listings[0]
            group = "\0".join(sorted({rest[3] for rest in rests if rest[3]}))
            labels, unlisted = merge_labels(parts)
            described = rests[0][2], sum(rest[4] for rest in rests), image, group, digest
            yield Item(_text(name), labels, unlisted, *described, perceptual, _text(problem or b""))
