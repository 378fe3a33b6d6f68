import gzip

import pytest

from polytag.data_processing.readers.text import TextFile
from polytag.support.errors import UserError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def lines(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    return [text for _, text in TextFile(tmp_path / "a.txt").lines()]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "rows",
    [["cat", "dog"], ["café", "étang"], ["cat", "café"], ["a.jpg,cat"] * 30_000 + ["b.jpg,€ œuf"]],
    ids=["ascii", "first line", "last byte", "only the last of many lines"],
)
def test_each_promised_encoding_is_read(tmp_path, rows, encoding, capsys):
    assert lines(tmp_path, "\n".join(rows).encode(encoding)) == rows
    warned = "reading it as Windows-1252" in capsys.readouterr().err
    assert warned == (encoding == "cp1252" and not rows[-1].isascii())


def test_the_end_mark_of_dos_is_no_text(tmp_path):
    assert lines(tmp_path, b"cat\r\ndog\r\n\x1a") == ["cat", "dog"]


def test_a_stray_byte_in_utf_8_is_refused_by_its_line(tmp_path):
    with pytest.raises(UserError, match="line 3: not utf-8"):
        lines(tmp_path, "café\ncat\n".encode() + b"caf\xe9\n")


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(repr(list(range(999))).encode(), mtime=0),
        b"PK\3\4\x14\0\6\0",
        b"\xd0\xcf\x11\xe0" + bytes(60),
    ],
    ids=["gzip", "xlsx", "xls"],
)
def test_archives_and_workbooks_are_refused(tmp_path, content):
    with pytest.raises(UserError, match="save a workbook as CSV"):
        lines(tmp_path, content)


def test_control_characters_are_not_blamed_on_the_encoding(tmp_path, capsys):
    assert len(lines(tmp_path, b"a.jpg,fern\x0bmoss\n" + b"b.jpg,moss\n" * 40)) == 41
    assert "UTF-8" not in capsys.readouterr().err
    with pytest.raises(UserError, match="control characters"):
        lines(tmp_path, b"a.jpg,\x1b[32mfern\x1b[0m\n")
