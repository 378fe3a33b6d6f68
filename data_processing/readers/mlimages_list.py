"""ML-Images lists: a name or URL, then `index:confidence` pairs. Or a folder of such lists."""

import re
from collections.abc import Iterator
from pathlib import Path

from polytag.data_processing.readers.base import Entry, Glimpse, Reader, Tag, checked_value
from polytag.data_processing.readers.class_columns import is_flag
from polytag.data_processing.readers.headers import NAME_HEADERS, TAG_HEADERS, looks_like_image
from polytag.data_processing.readers.listing import walk_files
from polytag.data_processing.readers.text import (
    TextFile,
    header_key,
    number,
    split_line,
    whole_number,
)
from polytag.support.console import log
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_CLASSES

_LABEL = re.compile(r"-?\d+(:\S*)?", re.ASCII)
_PAIR = re.compile(r"[\s,;|\"]\d+:[-+.\d]", re.ASCII)


def has_pairs(sample: list[str]) -> bool:
    return sum(bool(_PAIR.search(text)) for text in sample) * 4 > len(sample)


def _separator(sample: list[str]) -> str:
    """What follows the name: a spreadsheet may have put commas or semicolons there."""
    marks = [m[1] for text in sample if (m := re.search(r'([\t,;|]) *"?\d+(:|[\s,;|"]|$)', text))]
    return max(sorted(set(marks)), key=marks.count) if len(marks) * 4 > len(sample) else "\t"


def split_entry(text: str, separator: str = "\t") -> tuple[str, list[str]]:
    """Returns the name, which may hold spaces, and the label tokens."""
    cells = split_line(text, separator) if '"' in text else text.split(separator)
    name, tokens = cells[0].strip(), " ".join(cells[1:]).split()
    if looks_like_image(name) and len(cells) > 1:
        return name, tokens
    # With spaces between name and labels, the name ends at its file ending, or else at the labels.
    words = list(re.finditer(r"\S+", name))
    end = max((i + 1 for i, word in enumerate(words) if looks_like_image(word[0])), default=0)
    if not end:
        end = len(words)
        while len(cells) == 1 and end > 1 and _LABEL.fullmatch(words[end - 1][0]):
            end -= 1
    return name[: words[end - 1].end()] if words else "", [w[0] for w in words[end:]] + tokens


def parse_label(token: str, where: str) -> tuple[Tag, float]:
    text, colon, confidence = token.partition(":")
    index = whole_number(text)
    if index is None or index < 0:
        raise UserError(f"{where}: {quoted(token)} is not a class index or index:confidence")
    if index >= MAX_CLASSES:
        raise UserError(f"{where}: class {index} is above the limit of {MAX_CLASSES:,} classes")
    return index, checked_value(number(confidence), quoted(token), where) if colon else 1.0


def looks_like_list(sample: list[str]) -> bool:
    """Names, with nothing after them but class indices."""
    if has_pairs(sample):
        return True
    entries = [split_entry(text) for text in sample]
    sound = [all(map(_LABEL.fullmatch, t)) and bool(t or looks_like_image(n)) for n, t in entries]
    return sum(sound) * 2 > len(sample) and not any(
        re.search("[,;]", n) and not t for n, t in entries
    )


def read_list(file: TextFile) -> Iterator[Entry]:
    sample = file.sample()
    separator = _separator(sample)
    endings = any(looks_like_image(split_entry(text, separator)[0]) for text in sample)
    started = False
    for line, text in file.lines():
        name, tokens = split_entry(text, separator)
        if not name and not tokens:
            continue
        if not started and not looks_like_image(name):
            labelled = tokens and all(map(_LABEL.fullmatch, tokens))
            if header_key(name) in NAME_HEADERS or (endings and not (labelled and ":" in text)):
                log.warning("%s, line %d: taken as a title or a header", file.path, line)
                continue
        started = True
        where = f"{file.path}, line {line}"
        if not name:
            raise UserError(f"{where}: the image's name is missing")
        yield Entry(name, [parse_label(token, where) for token in tokens], where)


class ListReader(Reader):
    @classmethod
    def claims(cls, glimpse: Glimpse) -> bool:
        if glimpse.path.is_dir() or has_pairs(glimpse.lines):
            return True
        table, is_list = glimpse.table, looks_like_list(glimpse.lines)
        if table.header:
            return is_list and table.column(TAG_HEADERS) is not None and table.group_column is None
        rows = (
            [split_entry(t)[1] for t in glimpse.lines]
            if is_list
            else [r[1:] for r in table.sample()]
        )
        # Class indices do not repeat within a row, as flags do.
        flags = [row for row in rows if len(row) > 1 and all(map(is_flag, row)) and any(row)]
        if len(flags) * 2 > len(rows) and any(len(set(r)) < len(r) or r[0] == "1" for r in flags):
            raise UserError(
                f"{glimpse.path} looks like a column per class, but has no header to name them; "
                "add one, or give --format=columns with --classes (or --format=list if these are "
                "class indices)"
            )
        return is_list

    def entries(self) -> Iterator[Entry]:
        paths: list[Path] = [self.path]
        if self.path.is_dir():
            paths = [self.path / name for name in walk_files(self.path)]
        for path in paths:
            yield from read_list(self.text(path))
