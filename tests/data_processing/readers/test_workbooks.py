import io
import zipfile

import openpyxl
import pytest

from polytag.data_processing.readers.tables import workbook

HEADER, CAT, DOG = ["image", "tags"], ["p1.jpg", "cat"], ["p2.jpg", "dog"]


def saved(merge="", **sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    book.save(buffer)
    return {"labels.xlsx": buffer.getvalue()}


def test_a_sheet_of_notes_is_passed_over(read):
    found = read(saved(about=[["Made in May"], ["by hand"]], data=[HEADER, CAT]))
    assert (found.labels, found.alerts) == ({"p1.jpg": {"cat": 1}}, "")


def test_a_second_table_is_pointed_out_and_can_be_chosen(read):
    files = saved(one=[HEADER, CAT], two=[HEADER, DOG])
    assert "reading the sheet one, and not two; --sheet" in read(files).alerts
    assert read(files, "--sheet=Two").labels == {"p2.jpg": {"dog": 1}}


def test_sheets_named_after_splits_are_those_splits(read):
    found = read(saved(Training=[HEADER, CAT], Test=[HEADER, DOG]))
    assert found.splits == {"train": {"p1.jpg": {"cat": 1}}, "test": {"p2.jpg": {"dog": 1}}}


def test_numbers_that_were_names_find_their_files(read):
    assert read(saved(a=[HEADER, [7.0, "cat"]]), images=["007.jpg"]).labels == {
        "007.jpg": {"cat": 1}
    }


def test_cells_that_only_look_filled_are_pointed_out(read):
    assert (
        "row 2: a formula has no saved result" in read(saved(a=[HEADER, ["p1.jpg", "=A1"]])).alerts
    )
    assert "merged cells such as B2:B3" in read(saved("B2:B3", a=[HEADER, CAT, DOG])).alerts


def with_part(name, change):
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(saved(a=[HEADER, CAT])["labels.xlsx"])) as old,
        zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for part in old.namelist():
            new.writestr(part, change(old.read(part)) if part.endswith(name) else old.read(part))
    return {"labels.xlsx": buffer.getvalue()}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda xml: xml + b" " * 200_000, "limit of 100,000 bytes"),
        (lambda xml: xml.replace(b'<row r="2"', b'<row r="900000000"'), "1,048,576 rows"),
        (lambda xml: xml[:-99], "not a usable workbook"),
        (lambda xml: b'<!DOCTYPE a [<!ENTITY b "c">]>' + xml, "not a usable workbook"),
    ],
    ids=["bytes", "rows", "cut", "entities"],
)
def test_a_workbook_past_its_limits_is_refused(change, cause, read, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_WORKBOOK_BYTES", 100_000)
    assert cause in read(with_part("sheet2.xml", change)).alerts
