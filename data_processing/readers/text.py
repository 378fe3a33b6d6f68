"""The layer under every text reader: encodings, lines, separators, headers and numbers."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import chardet

from polytag.support.archives import read_member
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.limits import MAX_LINE_CHARACTERS

Row = tuple[int, list[str]]  # A line number and the line's cells.
SEPARATORS = ("\t", ",", ";", "|")
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_UNDECODED = re.compile("[\udc80-\udcff\0]")
_SAMPLE_LINES, _SMALL_BYTES = 200, 1 << 16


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


def _evidence(stream: IO[bytes]) -> bytes:
    """The start of a file and its first line that is not ASCII, which may come gigabytes later."""
    sample = b""
    with stream:
        while (line := stream.readline(1 << 16)) and line.isascii():
            sample += line if len(sample) < 4096 else b""
        line += b"" if line.endswith(b"\n") else stream.readline(MAX_LINE_CHARACTERS)
        return sample + line + stream.read(-len(sample + line) % 4)  # Whole UTF-16 and -32 units.


class TextFile:
    """In the stated encoding, or else Unicode or Windows-1252."""

    def __init__(self, path: Path, encoding: str = "", warns: bool = True) -> None:
        # A shard has a small file for each picture, and finding one takes longer than reading it.
        self._data = read_member(path, _SMALL_BYTES)
        if self._data is None and not path.is_file():
            raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        self.path, self.is_windows = path, False
        self.encoding = encoding or self._encoding()
        if self.is_windows and warns:
            log.warning("%s is not UTF-8; reading it as Windows-1252 (see --encoding)", path)
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"--encoding={encoding} is not a known text encoding") from None

    def _bytes(self) -> IO[bytes]:
        return self.path.open("rb") if self._data is None else io.BytesIO(self._data)

    def _encoding(self) -> str:
        data = _evidence(self._bytes()).rstrip(b"\x1a")
        if self._data and data.isascii() and data.decode().strip().isprintable():
            return "ascii"
        found = chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False
        )
        if not found["encoding"]:
            raise UserError(
                f"{self.path} is not text, or is full of control characters: save a workbook as "
                "CSV or .xlsx, unpack an archive, or give --encoding"
            )
        self.is_windows = found["encoding"] == "cp1252" and not data.isascii()
        return found["encoding"]

    def error(self, line: int, cause: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {cause}")

    def open(self) -> IO[str]:
        return io.TextIOWrapper(self._bytes(), self.encoding, "surrogateescape")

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
                    if text.isascii() and "\0" not in text and "\x1a" not in text:
                        yield text
                        continue
                    if _UNDECODED.search(text):
                        raise UnicodeError
                    # Joined files have a mark on inner lines too, and DOS ends a file with ^Z.
                    yield text.lstrip("\ufeff").rstrip("\x1a")
            except UnicodeError:
                raise self._undecodable(max(line, 1)) from None

    def _undecodable(self, line: int) -> UserError:
        return self.error(line, f"not {self.encoding} text; save it as UTF-8, or give --encoding")

    def whole(self, limit: int, kind: str) -> str:
        """All of the text, however long its lines are, if the file has at most `limit` bytes."""
        if self._data is None and self.path.stat().st_size > limit:
            raise UserError(f"{self.path} is above the limit of {limit:,} bytes for {kind}")
        try:
            with self.open() as stream:
                text = stream.read()
        except UnicodeError:
            text = "\0"
        if bad := _UNDECODED.search(text):
            raise self._undecodable(text.count("\n", 0, bad.start()) + 1)
        return text.rstrip("\x1a")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines that are not blank, without surrounding space."""
        for line, text in enumerate(self._all_lines(), 1):
            if text := text.strip():
                yield line, text

    def sample(self) -> list[str]:
        return [text for _, text in itertools.islice(self.lines(), _SAMPLE_LINES)]

    def rows(self, separator: str) -> Iterator[Row]:
        """Rows of trimmed cells, with quoting undone. Rows of only empty cells are blank."""
        taken: list[str] = []  # The lines of the current row.

        def lines() -> Iterator[str]:
            for text in self._all_lines():
                taken.append(text)
                yield text

        reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
        line = 1
        while True:
            try:
                for cells in reader:
                    if any(cells := list(map(str.strip, cells))):
                        yield line, cells
                    line = reader.line_num + 1
                    taken.clear()
                return
            except csv.Error as error:
                if (padded := _padded_cells(taken, separator)) is None:
                    cause = f"a quotation mark is not closed or is out of place ({error})"
                    raise self.error(line, cause) from None
                yield line, padded
                line = reader.line_num + 1
                taken.clear()


def _padded_cells(lines: list[str], separator: str) -> list[str] | None:
    """Those of a row whose only fault is a space after a closing quotation mark."""
    try:
        (tight,) = csv.reader((t.replace(" ", "") for t in lines), delimiter=separator, strict=True)
        (cells,) = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    except (csv.Error, ValueError):
        return None
    return [c.strip() for c in cells] if [c.replace(" ", "") for c in cells] == tight else None


def split_line(text: str, separator: str) -> list[str]:
    """The cells of one line, forgivingly: for looking at a sample."""
    return [
        cell.strip()
        for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    ]
