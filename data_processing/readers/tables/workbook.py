"""Excel workbooks (.xlsx), streamed by openpyxl."""

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.split_names import split_meant
from polytag.data_processing.readers.tables.header_row import LOOKED_AT, find_header, names_a_column
from polytag.data_processing.readers.tables.table import Row, Table, as_text
from polytag.support.console import log
from polytag.support.errors import UserError, quoted
from polytag.support.limits import MAX_SHEET_CELLS, MAX_WORKBOOK_BYTES

_MAX_ROWS = 1 << 20  # Excel's own limit.
_MERGED_ROWS = re.compile(rb'mergeCell ref="([A-Z]+(\d+):[A-Z]+(?!\2")\d+)"')


def is_workbook(path: Path) -> bool:
    with (
        contextlib.suppress(zipfile.BadZipFile),
        path.open("rb") as stream,
        zipfile.ZipFile(stream) as archive,
    ):
        return "xl/workbook.xml" in archive.namelist()
    return False


@contextlib.contextmanager
def _opened(path: Path, formulas: bool = False) -> Iterator[Any]:
    import openpyxl  # Slow to import.

    try:
        with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            parts = (part for part in archive.infolist() if "/media/" not in part.filename)
            if sum(part.file_size for part in parts) > MAX_WORKBOOK_BYTES:
                raise UserError(
                    f"{path} is above the limit of {MAX_WORKBOOK_BYTES:,} bytes for an unpacked "
                    "workbook; save it as CSV"
                )
        with path.open("rb") as stream:
            with warnings.catch_warnings():  # They are about styles, which do not matter here.
                warnings.simplefilter("ignore")
                book = openpyxl.load_workbook(
                    stream, read_only=True, data_only=not formulas, keep_links=False
                )
            yield book
    except (UserError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise UserError(f"{path} is not a usable workbook: {quoted(str(error), 150)}") from None


def _text(value: Any) -> str:
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    return str(value) if is_time else as_text(value)


def _rows(path: Path, sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Programs state wrong ones.
    cells = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if (cells := cells + len(values)) > MAX_SHEET_CELLS or number > _MAX_ROWS:
            raise UserError(
                f"{path} is above the limit of {MAX_SHEET_CELLS:,} cells or {_MAX_ROWS:,} rows in "
                "a sheet; save it as CSV"
            )
        if values.count(None) < len(values) and any(row := [_text(value) for value in values]):
            yield number, row


def _beginnings(path: Path, formulas: bool = False) -> dict[str, list[tuple[int, list[str]]]]:
    with _opened(path, formulas) as book:
        sheets = sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
        found = {s.title: list(itertools.islice(_rows(path, s), LOOKED_AT)) for s in sheets}
    return {title: rows for title, rows in found.items() if rows}


def _check_cells(path: Path, title: str, rows: list[tuple[int, list[str]]]) -> None:
    """Of cells that a spreadsheet shows filled, and that would be read as blank."""
    results = dict(rows)
    for number, cells in _beginnings(path, formulas=True)[title]:
        saved = [*results.get(number, []), *[""] * len(cells)]
        lost = [a.startswith("=") and not b for a, b in zip(cells, saved, strict=False)]
        if any(lost) and '""' not in cells[lost.index(True)] and number <= rows[-1][0]:
            raise UserError(
                f"{path}, sheet {title}, row {number}: a formula has no saved result; open the "
                "workbook in a spreadsheet and save it"
            )
    with _opened(path) as book, book[title]._get_source() as source:
        for block in iter(lambda: source.read(1 << 22), b""):
            if merged := _MERGED_ROWS.search(block):
                log.warning(
                    "%s, sheet %s: of merged cells such as %s, only the first row has the value",
                    *(path, title, merged[1].decode()),
                )
                break


def _chosen(path: Path, sheets: dict[str, Any], options: ReadOptions) -> list[str]:
    if options.sheet:
        if not (asked := [title for title in sheets if title.lower() == options.sheet.lower()]):
            raise UserError(
                f"{path} has no filled --sheet {options.sheet}, only {', '.join(sheets)}"
            )
        return asked
    keys = options.header_keys
    tables = [t for t, rows in sheets.items() if any(names_a_column(r, keys) for _, r in rows[:20])]
    splits = [title for title in sheets if split_meant(title)]
    chosen = splits if len(splits) > 1 else (tables or list(sheets))[:1]
    if others := [title for title in tables or sheets if title not in chosen]:
        log.warning(
            "%s: reading the sheet %s, and not %s; --sheet chooses",
            *(path, ", ".join(chosen), ", ".join(others)),
        )
    return chosen


def workbook_table(path: Path, options: ReadOptions) -> Table:
    """One sheet. Sheets named after splits make one table, whose first column is the split."""
    if not (sheets := _beginnings(path)):
        raise UserError(f"{path} is empty")
    above: dict[str, int] = {}
    headers = []
    for title in _chosen(path, sheets, options):
        first, prefix = sheets[title], f"{path}, sheet {title}, row "
        _check_cells(path, title, first)
        places = [f"{prefix}{number}" for number, _ in first]
        header, start = find_header([r for _, r in first], options, places.__getitem__)
        above[title] = first[start - 1][0] if start else 0
        headers.append(header)
    if any(list(filter(None, header)) != list(filter(None, headers[0])) for header in headers):
        raise UserError(f"{path}: the sheets {', '.join(above)} have other columns; give --sheet")
    several, width = len(above) > 1, len(headers[0])

    def data() -> Iterator[Row]:
        with _opened(path) as book:
            for title, last_above in above.items():
                for number, cells in _rows(path, book[title]):
                    if number > last_above and cells != headers[0]:
                        cells += [""] * (width - len(cells))  # A workbook stores no blank cells.
                        yield f"{path}, sheet {title}, row {number}", [title] * several + cells

    header = headers[0] and ["sheet"] * several + headers[0]
    return Table(path, header, data, split_column=0 if several else None)
