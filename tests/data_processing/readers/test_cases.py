"""Each folder of `cases` is a kind of file that people publish. Its case.json has:

- labels, images, flags: what to convert. The images are made here.
- expect: each image's labels.
- may_ask_for: a refusal or a warning that names the first of these flags is right too, if the flags
  then give `expect`.
- quiet: there must be no warning.
- says: in place of `expect`, words that the messages must have.
"""

import json
import shlex
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("cases")


def saved_on_windows(data, encoding):
    return (data.decode().replace("\n", "\r\n") + "\r\n").encode(encoding)


@pytest.mark.parametrize("encoding", ["", "utf-8-sig", "utf-16"], ids=["clean", "BOM", "UTF-16"])
@pytest.mark.parametrize("name", sorted(path.name for path in CASES.iterdir()))
def test_case(name, encoding, read):
    paths = (path for path in (CASES / name).rglob("*") if path.is_file())
    files = {path.relative_to(CASES / name).as_posix(): path.read_bytes() for path in paths}
    case = json.loads(files.pop("case.json"))
    for file in files:
        if encoding and not file.endswith((".heic", ".xlsx", ".parquet", ".tar", ".MOV")):
            files[file] = saved_on_windows(files[file], encoding)
    flags, asked = [f"--labels={case['labels'] or ''}", *case["flags"]], case.get("may_ask_for")
    found = read(files, shlex.join(flags), case["images"])
    if "says" in case:
        assert [
            word for word in case["says"] if word not in found.said.replace("out/train", "")
        ] == []
        return
    expected = {Path(image).name: labels for image, labels in case["expect"].items()}
    if case.get("quiet"):
        assert not found.alerts
    if asked and found.labels != expected:
        assert asked[0].partition("=")[0] in found.alerts
        found = read(files, shlex.join(flags + asked), case["images"])
    assert found.labels == expected
