import hashlib
import io
import json
import tarfile
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from polytag.data_processing.records.split import open_split
from polytag.data_processing.sources.pictures import find_pictures
from polytag.support import limits
from tests.helpers import encoded

TAGS = {"p1.jpg": ["fern"], "p2.jpg": ["moss"], "p3.jpg": ["fern"], "p4.jpg": ["reed"]}
EXPECTED = {name: dict.fromkeys(tags, 1) for name, tags in TAGS.items()}
PICTURES = {
    name: encoded(
        Image.frombytes("RGB", (8, 8), hashlib.sha256(name.encode()).digest() * 6), "JPEG"
    )
    for name in TAGS
}
TABLE = ("image,tags\n" + "".join(f"{name},{tags[0]}\n" for name, tags in TAGS.items())).encode()
IN_FOLDERS = {f"{TAGS[name][0]}/{name}": data for name, data in PICTURES.items()}
CLASSES = ["reed", "fern", "moss"]


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(files, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def below(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def some(files, *numbers):
    return {name: data for name, data in files.items() if any(f"p{n}." in name for n in numbers)}


def samples(ending, label):
    return PICTURES | {name[:-3] + ending: label(tags).encode() for name, tags in TAGS.items()}


def parquet(names, labels=None, path=str):
    features = {"label": {"_type": "ClassLabel", "names": CLASSES}, "image": {"_type": "Image"}}
    table = pyarrow.table(
        {
            "image": [{"bytes": PICTURES[name], "path": path(name)} for name in names],
            "label": labels or [CLASSES.index(TAGS[name][0]) for name in names],
        },
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pyarrow.parquet.write_table(table, buffer := io.BytesIO(), row_group_size=3)
    return buffer.getvalue()


JSON = samples("json", lambda tags: json.dumps({"labels": tags}))
LAYOUTS = {
    "class folders": ({"a.zip": zipped(IN_FOLDERS)}, "--images=a.zip"),
    "wrapped": ({"a.tgz": tarred(below("./b/c", IN_FOLDERS), "w:gz")}, "--images=a.tgz"),
    "a table beside it": (
        {"a.zip": zipped(below("b", PICTURES)), "t.csv": TABLE},
        "--images=a.zip --labels=t.csv",
    ),
    "a table in it": (
        {"a.zip": zipped(below("a", below("images", PICTURES) | {"t.csv": TABLE}))},
        "--images=a.zip",
    ),
    "named members": (
        {"a.tar": tarred(below("a", below("b", PICTURES) | {"t.csv": TABLE}))},
        "--images=a.tar/a/b --labels=a.tar/t.csv",
    ),
    "shards": ({f"images/{n}.tar": tarred(some(JSON, n, n + 2)) for n in (1, 2)}, ""),
    "shards and a table": (
        {f"images/{n}.tar": tarred(some(PICTURES, n, n + 2)) for n in (1, 2)} | {"t.csv": TABLE},
        "--labels=t.csv",
    ),
    "shards of class folders": (
        {f"images/s{n}.zip": zipped(some(IN_FOLDERS, n, n + 2)) for n in (1, 2)},
        "",
    ),
    "class indices": (
        {"a.tar": tarred(samples("cls", lambda tags: str(CLASSES.index(tags[0]))))}
        | {"c.txt": "\n".join(CLASSES)},
        "--images=a.tar --classes=c.txt",
    ),
    "an archive for each class": (
        {
            f"images/{tag}.tar": tarred(some(PICTURES, *numbers))
            for tag, numbers in {"fern": (1, 3), "moss": (2,), "reed": (4,)}.items()
        },
        "",
    ),
    "a backup beside its pictures": (below("images", IN_FOLDERS | {"a.zip": zipped(PICTURES)}), ""),
    "Parquet": ({"a.parquet": parquet(TAGS)}, "--images=a.parquet"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_pictures_give_the_labels_and_bytes_of_their_files(read, layout):
    files, flags = LAYOUTS[layout]
    assert read(files, f"--labels= {flags}", []).labels == EXPECTED
    assert {Path(r.name).name: r.image for r in open_split(Path("out/train")).read()} == PICTURES


@pytest.mark.parametrize("layout", ["class folders", "wrapped", "shards", "Parquet"])
def test_packed_pictures_can_be_tagged(read, layout):
    files, flags = LAYOUTS[layout]
    read(files, f"--labels= {flags}", [])
    found = find_pictures(flags.removeprefix("--images=") or "images")
    assert ({Path(p.name).name: p.content() for p in found}, found.total) == (PICTURES, 4)


@pytest.mark.parametrize(
    "files",
    [
        {"bog-train-0.tar": tarred(some(JSON, 1, 2, 3)), "bog-test-0.tar": tarred(some(JSON, 4))},
        {
            "data/train-00000-of-00002-ab12.parquet": parquet(
                ["p1.jpg", "p2.jpg"], path=lambda _: "a"
            ),
            "data/train-00001-of-00002-cd34.parquet": parquet(["p3.jpg"], path=lambda _: "a"),
            "data/test-00000-of-00001.parquet": parquet(["p4.jpg"]),
            "dataset_infos.json": b"{}",
        },
        {
            "default/train/0.parquet": parquet(list(TAGS)[:3]),
            "default/test/0.parquet": parquet(["p4.jpg"]),
        },
    ],
    ids=["WebDataset", "Hugging Face", "converted"],
)
def test_shards_keep_their_splits(read, files):
    found = read(below("images", files), "--labels=", [])
    assert {name: len(rows) for name, rows in found.splits.items()} == {"train": 3, "test": 1}
    assert list(found.splits["test"].values()) == [{"reed": 1}]


def test_unlabelled_rows_of_parquet_are_no_negatives(read):
    found = read({"a.parquet": parquet(TAGS, [1, -1, 1, 0])}, "--labels= --images=a.parquet", [])
    assert found.labels == some(EXPECTED, 1, 3, 4)


def test_a_members_name_leads_nowhere_on_the_disk(read, tmp_path):
    names = ["../../fern/p1.jpg", "/moss/p2.jpg", "fern\\p3.jpg", "reed/../p4.jpg"]
    archive = tarred(dict(zip(names, PICTURES.values(), strict=True)), "w:xz")
    assert read({"a.tar.xz": archive}, "--labels= --images=a.tar.xz", []).labels == EXPECTED
    assert not list(tmp_path.rglob("p?.jpg"))


def test_a_member_that_unpacks_too_far_or_is_damaged_is_rejected_and_the_others_kept(
    read, monkeypatch
):
    monkeypatch.setattr(limits, "ANY_EXPANSION_BYTES", 1000)
    archive = zipped(IN_FOLDERS | {"fern/large.jpg": bytes(1 << 20)})
    at = archive.index(b"moss/p2.jpg") + 200
    damaged = archive[:at] + bytes([archive[at] ^ 1]) + archive[at + 1 :]
    found = read({"a.zip": damaged}, "--labels= --images=a.zip --max_rejected=1", [])
    assert found.labels == some(EXPECTED, 1, 3, 4)
    reasons = Path("out/train/rejected.tsv").read_text()
    assert "above the limit" in reasons
    assert "damaged within its archive" in reasons


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.zip", zipped(IN_FOLDERS)[:-40], "cut short"),
        ("a.tar", tarred(IN_FOLDERS)[:2100], "cut short"),
        ("a.tgz", tarred(IN_FOLDERS, "w:gz")[:500], "cut short"),
        ("a.tgz", tarred({"fern/a.jpg": bytes(1 << 20)}, "w:gz"), "above the limit"),
        ("a.zip", zipped(IN_FOLDERS, zipfile.ZIP_BZIP2), "unpack the archive first"),
        ("a.parquet", parquet(TAGS)[:-20], "not a usable Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_archive_is_named_with_its_cause(read, monkeypatch, name, data, cause):
    monkeypatch.setattr(limits, "ANY_EXPANSION_BYTES", 1000)
    found = read({name: data}, f"--labels= --images={name}", [])
    assert not found.labels
    assert cause in found.alerts
