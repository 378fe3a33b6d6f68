"""Label counts of a set of records, which add up across shards."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from polytag.data_processing.records.examples import Record
from polytag.data_processing.records.labels import UNKNOWN


@dataclass
class Tally:
    positives: Counter[int] = field(default_factory=Counter)
    # A class is known on `closed` images plus its entry here, so sparse labels stay sparse.
    known_offset: Counter[int] = field(default_factory=Counter)
    closed: int = 0
    most_tags: int = 0
    highest_class: int = -1

    def add(self, record: Record) -> None:
        positives = record.positives()
        for index in positives:
            self.positives[index] += 1
        self.most_tags = max(self.most_tags, len(positives))
        self.highest_class = max([self.highest_class, *record.labels])
        closed = record.unlisted != UNKNOWN
        self.closed += closed
        for index, value in record.labels.items():
            if (value == UNKNOWN) == closed:
                self.known_offset[index] += -1 if closed else 1

    def merge(self, other: "Tally") -> None:
        self.positives.update(other.positives)
        self.known_offset.update(other.known_offset)
        self.closed += other.closed
        self.most_tags = max(self.most_tags, other.most_tags)
        self.highest_class = max(self.highest_class, other.highest_class)

    def manifest_fields(self, class_num: int) -> dict[str, Any]:
        return {
            "positives": [self.positives[index] for index in range(class_num)],
            "known": [self.closed + self.known_offset[index] for index in range(class_num)],
            "most_tags": self.most_tags,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Tally":
        """The inverse of `vars(tally)` after a trip through JSON."""
        counters: dict[str, Any] = {
            name: Counter({int(key): count for key, count in content[name].items()})
            for name in ("positives", "known_offset")
        }
        return cls(**content | counters)
