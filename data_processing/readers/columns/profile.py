"""What each column looks like, from its title and its first cells."""

import enum
import functools
import re
from dataclasses import dataclass

from polytag.data_processing.readers.class_lists import canonical
from polytag.data_processing.readers.columns.cell_values import BLANKS, cell_key
from polytag.data_processing.readers.headers import (
    TAG_HEADERS,
    Topic,
    looks_like_image,
    names_annotators,
    topic_of,
)
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.split_names import split_meant
from polytag.data_processing.readers.tables.table import SAMPLE_ROWS, Table, as_text, cell_at
from polytag.data_processing.readers.text import header_key

DATE = re.compile(
    r"(\d{4}[-/.:]\d\d?[-/.:]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?[- ][a-z]{3,9}[- ]\d{2,4}"
    r"|[a-z]{3,9} \d\d?, \d{4}|\d\d?:\d\d:\d\d)([T ,.].*)?",
    re.IGNORECASE,
)
SOURCES = re.compile(
    r"(crowdsource-)?verification|machine|human|xclick|activemil|freeform", re.IGNORECASE
)
_MORE_SOURCES = ("manual", "auto", "automatic", "model", "flickr", "web", "scraped")
_PROSE_WORDS, _ENOUGH_TO_REPEAT = 6, 30


class Kind(enum.Enum):
    TAGS = enum.auto()  # Its title says so.
    FLAGS = enum.auto()  # Yes, no, or a confidence for one class.
    TEXT = enum.auto()  # May be tags.
    NUMBERS = enum.auto()  # May be class indices.
    NOTE = enum.auto()
    SPLIT = enum.auto()
    VALUE = enum.auto()
    SUSPECT = enum.auto()  # Flags under the title of a count or a source.
    FACT = enum.auto()  # Certainly no labels.


@dataclass
class Column:
    table: Table
    index: int
    options: ReadOptions

    @property
    def title(self) -> str:
        return cell_at(self.table.header, self.index)

    @functools.cached_property
    def topic(self) -> Topic:
        return topic_of(self.title)

    @functools.cached_property
    def texts(self) -> list[str]:
        """Of the sample's cells that say anything."""
        index = self.index
        cells = (as_text(row[index]) for row in self.table.sample if index < len(row))
        return [cell for cell in cells if cell.lower() not in BLANKS and cell.strip("[]{}, ")]

    @functools.cached_property
    def values(self) -> set[str]:
        return set(self.texts)

    @functools.cached_property
    def _flags(self) -> dict[str, float]:
        found = ((cell, self.options.cell_values.value(cell)) for cell in self.values)
        return {cell: value for cell, value in found if value is not None}

    @property
    def all_flags(self) -> bool:
        return len(self._flags) == len(self.values)

    @property
    def mostly_flags(self) -> bool:
        """The rest are then slips, which are refused with their line."""
        return self.all_flags or sum(t in self._flags for t in self.texts) * 2 >= len(self.texts)

    @property
    def is_binary(self) -> bool:
        return self.all_flags and set(self._flags.values()) <= {0, 1, -1}

    @property
    def all_yes(self) -> bool:
        return self.all_flags and set(self._flags.values()) <= {1}

    @property
    def is_measurement(self) -> bool:
        return len(self._flags) > 2 and not set(self._flags.values()) & {0, 1, -1}

    @property
    def all_numbers(self) -> bool:
        return all(isinstance(cell_key(cell), float) for cell in self.values)

    @property
    def all_images(self) -> bool:
        return bool(self.texts) and sum(map(looks_like_image, self.texts)) * 2 > len(self.texts)

    @property
    def is_listed_class(self) -> bool:
        classes = self.options.classes
        if not (classes and classes.named and self.title):
            return False
        return classes.find(canonical(self.title)) is not None

    @property
    def may_name_classes(self) -> bool:
        """Of a fact: a pose, an author or an animal's id may be what is to be learnt."""
        is_id = header_key(self.title).endswith("id")
        if not (self.values and (self.topic is Topic.FACT or is_id)) or self.all_images:
            return False
        if self.all_numbers:
            return is_id and len(self.values) < len(self.texts)
        return not any(map(DATE.fullmatch, self.values))

    def _is_split(self) -> bool:
        """A column "train" of 0 and 1 is the vehicle, unless "val" or "test" stands beside it."""
        meant = {split_meant(cell) or cell.lower() for cell in self.values}
        if meant and meant <= {"train", "val", "test", "unassigned"}:
            return len(meant) > 1 or self.topic is not Topic.TAGS
        if self.topic is Topic.SPLIT or len({"train", "val", "test"} & meant) > 1 >= len(meant) / 5:
            return len(self.values) <= 20
        if not (self.is_binary and self.values and (own := split_meant(self.title))):
            return False
        return own != "train" or any(split_meant(t) in ("val", "test") for t in self.table.header)

    def _is_fact(self) -> bool:
        if self.all_images or (self.values and all(map(DATE.fullmatch, self.values))):
            return True
        if not self.title:
            sources = (SOURCES.fullmatch(v) or v.lower() in _MORE_SOURCES for v in self.values)
            return (bool(self.table.header) and self.all_numbers) or all(sources)
        return self.topic in (Topic.FACT, Topic.NEVER_A_CLASS)

    def _is_prose(self) -> bool:
        words = sum(len(text.split()) for text in self.texts)
        is_unique = len(self.values) == len(self.texts) >= _ENOUGH_TO_REPEAT
        return words > _PROSE_WORDS * len(self.texts) or (is_unique and not self.all_numbers)

    def _kind_of_flags(self) -> Kind:
        if self.topic is Topic.NEVER_A_CLASS:
            is_key = header_key(self.title) in ("id", "index", "unnamed0", "annotationid")
            is_key |= names_annotators(self.title)
            return Kind.SUSPECT if self.is_binary and self.values and not is_key else Kind.FACT
        if self.topic is Topic.VALUE:
            return Kind.VALUE
        if self.topic in (Topic.FACT, Topic.NOTE):
            sure = sum(self._flags.get(text) in (0, 1) for text in self.texts)
            may_come_later = self.topic is Topic.FACT and len(self.table.sample) == SAMPLE_ROWS
            is_class = (
                self.all_flags and sure * 2 > len(self.texts) if self.texts else may_come_later
            )
            return Kind.FLAGS if is_class else Kind.FACT
        return Kind.FACT if self.table.header and not self.title else Kind.FLAGS

    @functools.cached_property
    def kind(self) -> Kind:
        if self.is_listed_class and self.mostly_flags:
            return Kind.FLAGS
        if self._is_split():
            return Kind.SPLIT
        if self.topic is Topic.TAGS and not self.all_images:
            if not self.values:  # "price tag" may be a class that comes later.
                return Kind.TAGS if header_key(self.title) in TAG_HEADERS else Kind.FLAGS
            return Kind.FLAGS if self.all_flags else Kind.TAGS
        if self.mostly_flags:
            return self._kind_of_flags()
        if self._is_fact() or (self.topic is Topic.VALUE and self.all_numbers):
            return Kind.FACT
        if self.topic is Topic.NOTE or (self.title and self._is_prose()):
            return Kind.NOTE
        return Kind.NUMBERS if self.all_numbers else Kind.TEXT
