"""The layer under every text reader: encodings, lines, separators, headers and numbers."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.limits import MAX_LINE_CHARACTERS

Row = tuple[int, list[str]]  # A line number and the line's cells.
SEPARATORS = ("\t", ",", ";", "|")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_UNDECODED = re.compile("[\udc80-\udcff\0]")
_SAMPLE_LINES = 200
csv.field_size_limit(MAX_LINE_CHARACTERS)


def number(text: str) -> float | None:
    """A decimal number, with a point or a comma; None for anything else."""
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def whole_number(text: str) -> int | None:
    """Also "3.0" and "3E+00", which is what data frames and spreadsheets make of 3."""
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    value = None if "," in text else number(text)
    return int(value) if value is not None and abs(value) < 1e15 and value.is_integer() else None


def header_key(cell: str) -> str:
    """ "Image Name", "image_name" and "IMAGE-NAME" are one header."""
    return re.sub(r"[\W_]+", "", cell.casefold())


class TextFile:
    """Without a byte-order mark or a stated encoding: UTF-8, or failing that Windows-1252."""

    def __init__(self, path: Path, encoding: str = "") -> None:
        self.path = path
        if not path.is_file():
            raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        self.encoding = encoding or self._encoding()
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"--encoding={encoding} is not a known text encoding") from None

    def _encoding(self) -> str:
        with open(self.path, "rb") as stream:
            chunk = stream.read(1 << 20)
            for mark, name in _MARKS:
                if chunk.startswith(mark):
                    return name
            if chunk.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
                raise UserError(
                    f"{self.path} is a workbook or an archive; save it as CSV or unpack it"
                )
            odd, even = chunk[1:200:2].count(0), chunk[:200:2].count(0)
            if abs(odd - even) > len(chunk[:200]) / 8:
                return "utf-16-le" if odd > even else "utf-16-be"
            # The first bytes above ASCII decide, so a file of mixed encodings is refused later.
            while chunk and chunk.isascii() and b"\n" in chunk:
                chunk = stream.read(1 << 20)
            if found := re.search(rb"[\x80-\xff]+", chunk + stream.read(4)):
                try:
                    found[0][:4].decode()
                except UnicodeDecodeError as error:
                    if error.start == 0:
                        log.warning(
                            "%s is not UTF-8; reading it as Windows-1252 (see --encoding)",
                            self.path,
                        )
                        return "cp1252"
        return "utf-8"

    def error(self, line: int, cause: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {cause}")

    def open(self) -> IO[str]:
        return open(self.path, encoding=self.encoding, errors="surrogateescape")

    def _all_lines(self) -> Iterator[str]:
        line = 0
        with self.open() as stream:
            try:
                while text := stream.readline(MAX_LINE_CHARACTERS + 2):
                    line += 1
                    if len(text) > MAX_LINE_CHARACTERS + 1:
                        raise self.error(
                            line, f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters"
                        )
                    if _UNDECODED.search(text):
                        raise UnicodeError
                    # Joined files have a mark on inner lines too, and DOS ends a file with ^Z.
                    yield text.lstrip("\ufeff").rstrip("\x1a")
            except UnicodeError:
                raise self.error(
                    max(line, 1), f"not {self.encoding} text; save it as UTF-8, or give --encoding"
                ) from None

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines that are not blank, without surrounding space."""
        for line, text in enumerate(self._all_lines(), 1):
            if text := text.strip():
                yield line, text

    def sample(self) -> list[str]:
        return [text for _, text in itertools.islice(self.lines(), _SAMPLE_LINES)]

    def rows(self, separator: str) -> Iterator[Row]:
        """Rows of trimmed cells, with quoting undone. Rows of only empty cells are blank."""
        lines = (
            re.sub(r'"[ ]+(?=[,;\t|]|$)', '"', t) if '" ' in t else t for t in self._all_lines()
        )
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise self.error(
                line, f"a quotation mark is not closed or is out of place ({error})"
            ) from None


def split_line(text: str, separator: str) -> list[str]:
    """The cells of one line, forgivingly: for looking at a sample."""
    return [
        cell.strip()
        for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    ]


def likely_separator(sample: Sequence[str]) -> str:
    """The separator that splits most lines; of equals, the one that comes first in them."""

    def merit(separator: str) -> tuple[int, int]:
        split = [cells for text in sample if len(cells := split_line(text, separator)) > 1]
        return len(split), -sum(len(cells[0]) for cells in split)

    return max(SEPARATORS, key=merit)
