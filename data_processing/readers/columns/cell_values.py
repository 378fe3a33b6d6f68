"""What a cell says about one class or about a split: the usual words, and `--cell_values`."""

import collections
import functools
from dataclasses import dataclass, field

from polytag.data_processing.readers.split_names import SPLITS
from polytag.data_processing.readers.text import number
from polytag.data_processing.records.labels import UNKNOWN
from polytag.support.console import log
from polytag.support.errors import UserError, quoted

MARKS = ("x", "✓", "✔", "☑", "✅")
EMPTY = ("", "na", "n/a", "#n/a", "nan", "null")  # As programs write a cell that has no value.
BLANKS = (*EMPTY, "?")
_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "wahr", "vrai", "verdadero", *MARKS), 1.0),
    **dict.fromkeys(("false", "no", "n", "falsch", "faux", "falso"), 0.0),
    **dict.fromkeys(BLANKS, UNKNOWN),
}
_MEANINGS = {"yes": 1.0, "no": 0.0, "unknown": UNKNOWN}
Key = str | float


@functools.lru_cache(4096)
def cell_key(cell: str) -> Key:
    """ "1", "1.0", "1,0" and "100%" are one value, and so are "X" and "x"."""
    if cell.endswith("%") and (percent := number(cell[:-1].strip())) is not None:
        return percent / 100
    return cell.casefold() if (value := number(cell.replace("\u2212", "-"))) is None else value


def is_label_value(value: float) -> bool:
    return 0 <= value <= 1 or value == UNKNOWN


@dataclass(frozen=True)
class CellValues:
    """What the user has stated."""

    labels: dict[Key, float] = field(default_factory=dict)
    splits: dict[Key, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "CellValues":
        stated = cls()
        for item in filter(None, (part.strip() for part in text.split(","))):
            cell, equals, meaning = (part.strip() for part in item.lower().rpartition("="))
            key, value = cell_key("" if cell == "blank" else cell), number(meaning)
            value = _MEANINGS.get(meaning, value)
            if equals and meaning in SPLITS:
                stated.splits[key] = meaning
            elif equals and value is not None and is_label_value(value):
                stated.labels[key] = value
            else:
                raise UserError(
                    f"--cell_values: {quoted(item)} must be a cell, `=`, and one of yes, no, "
                    "unknown, a number from 0 to 1, train, val or test"
                )
        return stated

    def value(self, cell: str) -> float | None:
        """None if the cell is no label."""
        if (key := cell_key(cell)) in self.labels:
            return self.labels[key]
        if isinstance(key, str):
            return _WORDS.get(key)
        return key if is_label_value(key) else None

    def missing_means_none(self, usually: bool) -> bool:
        """Whether a picture without an annotation has no tags. Otherwise it is left out."""
        return self.labels["missing"] == 0 if "missing" in self.labels else usually

    def warn_of_doubts(self, where: object, cells: collections.Counter[str]) -> None:
        """By default a blank and -1 are unknown. Where they outnumber "no", they may mean it."""
        counts: collections.Counter[Key] = collections.Counter()
        for cell, count in cells.items():
            counts[cell_key(cell)] += count
        noes = sum(count for cell, count in cells.items() if self.value(cell) == 0)
        blanks, minus = (0 if key in self.labels else counts[key] for key in ("", UNKNOWN))
        if blanks and (blanks > noes or minus):
            log.warning(
                "%s: %d blank cells are taken as unknown, beside %d that say no. If a blank means "
                "no, give --cell_values=blank=no; blank=unknown keeps it so",
                *(where, blanks, noes),
            )
        if minus > noes:
            zeros = ", or -1=no,0=unknown if 0 marks a doubt" if counts[0.0] else ""
            log.warning(
                "%s: %d cells of -1 are taken as unknown, beside %d that say no. If -1 means no, "
                "give --cell_values=-1=no%s; -1=unknown keeps it so",
                *(where, minus, noes, zeros),
            )
