"""Settles the labels of an image that several annotators have seen, by their majority."""

import collections
import contextlib
import itertools
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from polytag.data_processing.readers.base import Entry
from polytag.data_processing.readers.class_lists import Tag
from polytag.data_processing.records.labels import POSITIVE_FROM, UNKNOWN

Signed = tuple[str, Entry]  # With its annotator.


def _by_image(entries: Iterable[Signed]) -> Iterator[list[Signed]]:
    """An image's rows may lie anywhere in a long file, so a temporary database sorts them."""
    with contextlib.closing(sqlite3.connect("")) as rows:
        rows.execute("CREATE TABLE rows (name, signed)")
        pairs = ((ascii(signed[1].name), pickle.dumps(signed)) for signed in entries)
        rows.executemany("INSERT INTO rows VALUES (?, ?)", pairs)
        order = "MIN(rowid) OVER (PARTITION BY name), rowid"
        found = rows.execute(f"SELECT name, signed FROM rows ORDER BY {order}")
        for _, same in itertools.groupby(found, lambda row: row[0]):
            yield [pickle.loads(signed) for _, signed in same]


@dataclass
class Votes:
    """With `silence_is_no`, an annotator votes against the tags that only others have listed."""

    silence_is_no: bool = True
    shared: int = 0  # Images with several annotators.
    disputed: int = 0  # Those of them on which they disagree.
    ties: int = 0
    has_repeats: bool = False  # An annotator has several rows for an image.

    def _majority(self, rows: list[Signed]) -> list[tuple[Tag, float]]:
        said: dict[str, dict[Tag, float]] = collections.defaultdict(dict)
        silent = {who: entry.unlisted if self.silence_is_no else UNKNOWN for who, entry in rows}
        for who, entry in rows:
            for tag, value in entry.labels:
                said[who][tag] = max(value, said[who].get(tag, UNKNOWN))
        labels, is_disputed = [], False
        for tag in dict.fromkeys(tag for _, entry in rows for tag, _ in entry.labels):
            votes = [said[who].get(tag, otherwise) for who, otherwise in silent.items()]
            ayes = [vote for vote in votes if vote >= POSITIVE_FROM]
            noes = [vote for vote in votes if 0 <= vote < POSITIVE_FROM]
            winners = [] if len(ayes) == len(noes) else max(ayes, noes, key=len)
            labels.append((tag, max(winners, default=UNKNOWN)))
            is_disputed |= bool(ayes and noes)
            self.ties += bool(ayes) and not winners
        self.shared, self.disputed = self.shared + 1, self.disputed + is_disputed
        return labels

    def settled(self, entries: Iterable[Signed]) -> Iterator[Entry]:
        """Yields every entry, with its image's settled labels if it had several annotators."""
        for rows in _by_image(entries):
            annotators = len({who for who, _ in rows})
            self.has_repeats |= annotators < len(rows)
            labels = self._majority(rows) if annotators > 1 else None
            yield from (e if labels is None else replace(e, labels=labels) for _, e in rows)

    def notes(self) -> list[str]:
        return [
            f"annotators disagree on {self.disputed:,} of the {self.shared:,} images that several "
            f"have seen; the majority wins, and {self.ties:,} ties are unknown"
        ] * bool(self.shared)
