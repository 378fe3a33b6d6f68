"""A model folder's label store: every decision about a photo's tags, with its origin and time.

The store only grows. Each reading of a source adds one change, which has the rows that differ from
that source's earlier changes. A version of the model lists the changes that it was made from, so
labels are reverted by listing other changes, and a killed fit's change merely stays unlisted.

Labels belong to a photo, which is known by the hash of the content that it first had.
"""

import contextlib
import datetime
import itertools
import json
import os
import sqlite3
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from polytag.support.errors import DamagedError, UserError
from polytag.support.files import atomic_path
from polytag.support.machine_limits import affordable
from polytag.support.ownership import Kind, beginning

STORE_FILE, _VERSION, _APPLICATION = "labels.sqlite", 1, b"ptag"
STORE = Kind("a label store", lambda path: beginning(path, 72)[68:] == _APPLICATION)
# The kinds of change. A fit makes these.
ANNOTATIONS, ADDED, RENAME, CORRECTIONS = "labels", "add_labels", "rename", "corrections"
# The labelling page makes these: an action, news of a folder's photos, and its choice of backbone.
DECIDED, COLLECTION, CHOICE = "decided", "collection", "choice"
_LOCK_WAIT_SECONDS, _CACHE_BYTES = 60, 1 << 28
_REMEDY = "restore it, or move it away and fit with --fresh"
_SCHEMA = f"""
PRAGMA application_id = {int.from_bytes(_APPLICATION, "big")}; PRAGMA user_version = {_VERSION};
CREATE TABLE store (token TEXT);
CREATE TABLE changes (id INTEGER PRIMARY KEY, kind TEXT, origin TEXT, time TEXT, details TEXT,
                      checksum TEXT);
CREATE TABLE listings (change INTEGER, name TEXT, unlisted REAL, "group" TEXT, split TEXT,
                       photo TEXT, picture TEXT, PRIMARY KEY (change, name)) WITHOUT ROWID;
CREATE INDEX listings_by_name ON listings (name, change);
CREATE TABLE decisions (change INTEGER, name TEXT, photo TEXT, tag TEXT, value REAL);
CREATE INDEX decisions_by_name ON decisions (change, name);
CREATE TABLE photos (content TEXT PRIMARY KEY, photo TEXT) WITHOUT ROWID;
CREATE INDEX contents_by_photo ON photos (photo);
CREATE TABLE files (library TEXT, name TEXT, size INTEGER, modified INTEGER, changed INTEGER,
                    digest TEXT, content TEXT, PRIMARY KEY (library, name)) WITHOUT ROWID;
CREATE INDEX files_by_content ON files (content);
CREATE TABLE spellings (library TEXT, listed TEXT, name TEXT, PRIMARY KEY (library, listed))
    WITHOUT ROWID;
CREATE TABLE pictures (picture TEXT PRIMARY KEY, content TEXT, fingerprint TEXT, key TEXT,
                       pack INTEGER, offset INTEGER, length INTEGER) WITHOUT ROWID;
CREATE TABLE packs (pack INTEGER PRIMARY KEY AUTOINCREMENT, bytes INTEGER);
PRAGMA journal_mode = WAL;
"""
_LATEST = """SELECT MAX(change), name, unlisted, "group", split, photo, picture
    FROM listings WHERE {} GROUP BY name"""


class StoreUnavailable(UserError):
    """It is locked for too long, or its disk is full or gone. A later try may succeed."""


class Change(NamedTuple):
    id: int
    kind: str
    origin: str  # The file, or whoever else decided.
    time: str
    details: dict[str, Any]


class Decision(NamedTuple):
    name: str  # What the origin called the photo.
    photo: str
    tag: str
    value: float


class Listing(NamedTuple):
    """One image of a source. A tag that is not among its `labels` has the value `unlisted`."""

    name: str
    unlisted: float | None  # None withdraws the image.
    group: str = ""
    split: str = ""
    photo: str = ""  # Empty if its file has never been read.
    picture: str = ""  # Its small copy. Empty if the file is unread, unusable or gone.
    labels: tuple[tuple[str, float], ...] = ()


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")


def _bound(value: Any) -> Any:
    """SQLite refuses a file name that is not valid Unicode as text, so that one is a blob."""
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return value.encode(errors="surrogatepass")
    return value


def _row(_: object, values: tuple[Any, ...]) -> tuple[Any, ...]:
    if bytes not in map(type, values):
        return values
    return tuple(v.decode(errors="surrogatepass") if type(v) is bytes else v for v in values)


def _among(changes: Iterable[int]) -> str:
    return f"change IN ({','.join(str(int(change)) for change in changes)})"


def _create(path: Path) -> None:
    for ending in ("-wal", "-shm"):  # They would be taken for the new file's.
        Path(f"{path}{ending}").unlink(missing_ok=True)
    with atomic_path(path) as aside, contextlib.closing(sqlite3.connect(aside)) as db:
        db.executescript(f"{_SCHEMA} INSERT INTO store VALUES ('{uuid.uuid4().hex}');")


class LabelStore:
    """Several processes may have it open. Readers and a writer never wait for each other."""

    def __init__(self, path: Path, db: sqlite3.Connection) -> None:
        self.path, self._db, db.row_factory = path, db, _row
        if (version := self.value("PRAGMA user_version")) > _VERSION:
            raise UserError(
                f"{path} has format version {version}, and this polytag reads up to {_VERSION}: "
                "upgrade polytag"
            )
        self.query(f"PRAGMA cache_size = -{affordable(_CACHE_BYTES) >> 10}")
        self.query("PRAGMA synchronous = FULL")  # A change that was added survives a power cut.
        self.token: str = self.value("SELECT token FROM store")  # No other store has it.

    @classmethod
    @contextlib.contextmanager
    def opened(cls, folder: Path, create: bool = False) -> Iterator["LabelStore"]:
        if not (path := folder / STORE_FILE).exists() and not create:
            raise UserError(f"{path} is missing; restore it, or fit with --fresh")
        try:
            if not path.exists():
                _create(path)
            mode = "rw" if os.access(folder, os.W_OK) else "ro&immutable=1"
            place = f"{path.absolute().as_uri()}?mode={mode}"
            db = sqlite3.connect(place, _LOCK_WAIT_SECONDS, uri=True, isolation_level=None)
            with contextlib.closing(db):
                yield cls(path, db)
        except sqlite3.OperationalError as error:
            raise StoreUnavailable(f"cannot use {path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise DamagedError(path, error, _REMEDY) from None

    def query(self, statement: str, *values: Any) -> sqlite3.Cursor:
        return self._db.execute(statement, list(map(_bound, values)))

    def value(self, statement: str, *values: Any) -> Any:
        """Returns the first row's first column, or None."""
        return (self.query(statement, *values).fetchone() or [None])[0]

    def insert(self, table: str, *values: Any) -> int:
        marks = ",".join("?" * len(values))
        return (
            self.query(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", *values).lastrowid or 0
        )

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def _checksum(self, change: int) -> str:
        parts = (
            "SELECT kind, origin, time, details FROM changes WHERE id = ?",
            "SELECT * FROM listings WHERE change = ? ORDER BY name",
            "SELECT * FROM decisions WHERE change = ? ORDER BY name, rowid",
        )
        digest = xxhash.xxh3_64()
        for row in itertools.chain.from_iterable(self.query(part, change) for part in parts):
            digest.update(ascii(row).encode())
        return digest.hexdigest()

    def verify(self, token: str, changes: Iterable[int]) -> None:
        """Raises UserError unless it is the store with that token, and has these changes whole."""
        if token != self.token:
            raise UserError(f"{self.path} is not the label store of this model; {_REMEDY}")
        for change in changes:
            stated = self.value("SELECT checksum FROM changes WHERE id = ?", change)
            if stated != self._checksum(change):
                raise DamagedError(self.path, f"change {change} is not as it was written", _REMEDY)

    def add(
        self,
        kind: str,
        origin: str,
        details: dict[str, Any],
        rows: Iterable[Listing | Decision] = (),
    ) -> int:
        """Adds a change, and returns its id. Taking the `rows` may still fill in the `details`."""
        with self.transaction():
            change = self.insert("changes", None, kind, origin, now(), "", "")
            for row in rows:
                if isinstance(row, Decision):
                    self.insert("decisions", change, *row)
                    continue
                self.insert("listings", change, *row[:-1])
                image = change, _bound(row.name), row.photo
                cells = [(*image, _bound(tag), value) for tag, value in row.labels]
                self._db.executemany("INSERT INTO decisions VALUES (?, ?, ?, ?, ?)", cells)
            self.query("UPDATE changes SET details = ? WHERE id = ?", json.dumps(details), change)
            checksum = self._checksum(change)
            self.query("UPDATE changes SET checksum = ? WHERE id = ?", checksum, change)
        return change

    def change(self, number: int) -> Change:
        query = "SELECT kind, origin, time, details FROM changes WHERE id = ?"
        kind, origin, time, details = self.query(query, number).fetchone()
        return Change(number, kind, origin, time, json.loads(details))

    def changes_of(self, kind: str) -> list[int]:
        return [row[0] for row in self.query("SELECT id FROM changes WHERE kind = ?", kind)]

    def decisions(self, change: int) -> list[Decision]:
        query = "SELECT name, photo, tag, value FROM decisions WHERE change = ? ORDER BY rowid"
        return [Decision(*row) for row in self.query(query, change)]

    def _listing(self, change: int, name: str, *rest: Any) -> Listing:
        query = "SELECT tag, value FROM decisions WHERE change = ? AND name = ? ORDER BY rowid"
        return Listing(name, *rest)._replace(labels=tuple(self.query(query, change, name)))

    def listing(self, changes: Sequence[int], name: str) -> Listing | None:
        """Returns what a source with these changes says of an image, if it lists it."""
        query = f"SELECT * FROM listings WHERE name = ? AND +{_among(changes)} ORDER BY change DESC"
        row = self.query(query, name).fetchone()
        return self._listing(*row) if row and row[2] is not None else None

    def listings(self, changes: Sequence[int]) -> Iterator[tuple[int, Listing]]:
        """Yields all that a source with these changes lists, each with its latest change."""
        rows = self.query(_LATEST.format(_among(changes)))
        return ((row[0], self._listing(*row)) for row in rows if row[2] is not None)

    def photos_listed(self, changes: Sequence[int]) -> Iterator[tuple[int, Listing]]:
        """Does as `listings` for a source without labels, and is quicker."""
        rows = self.query(_LATEST.format(_among(changes)))
        return ((row[0], Listing(*row[1:])) for row in rows if row[2] is not None)

    def packs_of(self, changes: Sequence[int]) -> list[int]:
        """Returns the packs with the small copies of all that a source with these changes lists."""
        latest = f"SELECT MAX(change), picture FROM listings WHERE {_among(changes)} GROUP BY name"
        query = f"SELECT DISTINCT pack FROM ({latest}) JOIN pictures USING (picture)"
        return [row[0] for row in self.query(query)]

    def photo_named(self, name: str, changes: Sequence[int] | None = None) -> str:
        """Returns the photo that last had this name, in these changes or else in any."""
        among = "1" if changes is None else f"+{_among(changes)}"
        query = f"SELECT photo FROM listings WHERE name = ? AND photo != '' AND {among}"
        return self.value(f"{query} ORDER BY change DESC", name) or ""
