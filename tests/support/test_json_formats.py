import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polytag.support.errors import UserError
from polytag.support.json_formats import Added, JsonFormat

FORMAT = JsonFormat("a test", 2, {"names": [str], "values": [float]}, {"since": Added(2, int, 7)})
CONTENT = {"names": ["café", "b"], "values": [0.25, 0.30000000000000004, 10], "since": 1}


def test_no_flipped_bit_and_no_cut_goes_unnoticed(tmp_path, capsys):
    FORMAT.write(path := tmp_path / "a.json", CONTENT)
    sound = path.read_bytes()
    flipped = (
        sound[:at] + bytes([sound[at] ^ 1 << bit]) + sound[at + 1 :]
        for at in range(len(sound))
        for bit in range(8)
    )
    for damaged in (*flipped, *(sound[:length] for length in range(len(sound)))):
        path.write_bytes(damaged)
        try:
            is_same = FORMAT.read(path).items() >= CONTENT.items()
            assert is_same or str(path) in capsys.readouterr().err
        except UserError as error:
            assert str(path) in str(error)


def test_an_edited_file_is_read_with_a_warning(tmp_path, capsys):
    FORMAT.write(path := tmp_path / "a.json", CONTENT)
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"values": [0.5]}))
    assert FORMAT.read(path)["values"] == [0.5]
    assert "has changed since polytag wrote it" in capsys.readouterr().err


def test_an_edit_that_keeps_the_length_is_read_too(tmp_path, capsys):
    FORMAT.write(path := tmp_path / "a.json", CONTENT)
    path.write_bytes(path.read_bytes().replace(b"0.25", b"0.35"))
    assert FORMAT.read(path)["values"][0] == 0.35
    assert "has changed since polytag wrote it" in capsys.readouterr().err


def test_other_line_ends_and_a_byte_order_mark_are_no_change(tmp_path, capsys):
    FORMAT.write(path := tmp_path / "a.json", CONTENT)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert FORMAT.read(path).items() >= CONTENT.items() and not capsys.readouterr().err


def test_version_1_gets_the_added_keys_and_version_2_needs_them(tmp_path):
    (path := tmp_path / "a.json").write_text('{"format_version": 1, "names": [], "values": []}')
    assert FORMAT.read(path)["since"] == 7
    path.write_text(path.read_text().replace("1", "2"))
    with pytest.raises(UserError, match="lacks since"):
        FORMAT.read(path)


@given(st.lists(st.text()), st.lists(st.floats(allow_nan=False, allow_infinity=False)))
def test_what_is_written_is_read(tmp_path, capsys, names, values):
    content = {"names": [*names, "\udcff"], "values": values, "since": 0}
    FORMAT.write(tmp_path / "a.json", content)
    assert FORMAT.read(tmp_path / "a.json").items() >= content.items()
    assert not capsys.readouterr().err
