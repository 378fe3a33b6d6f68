"""Converts one data set from files, a zip file, tar shards and Parquet, and compares the records.

  python -m benchmarks.archives --data FOLDER

FOLDER has images/, classes.txt, and train.csv with the columns image and tags, which `|` separates.
"""

import io
import json
import os
import statistics
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import pyarrow
import pyarrow.parquet
from absl import flags

from polytag.benchmarks.commands import read_rows, run_command
from polytag.benchmarks.own_flags import Definer
from polytag.data_processing.records.split import open_split
from polytag.support import cli
from polytag.support.parallel import in_batches

_PER_SHARD = 500


def _pack(data: Path, scratch: Path) -> dict[str, dict[str, Path]]:
    """Returns the flags of each form."""
    tags = {row["image"]: row["tags"].split("|") for row in read_rows(data / "train.csv")}
    classes = (data / "classes.txt").read_text().split()
    with zipfile.ZipFile(scratch / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in tags:
            archive.write(data / "images" / name, f"images/{name}")
    (scratch / "shards").mkdir()
    for number, names in enumerate(in_batches(tags, _PER_SHARD)):
        with tarfile.open(scratch / f"shards/part-{number:03}.tar", "w", dereference=True) as shard:
            for name in names:
                shard.add(data / "images" / name, name)
                labels = json.dumps({"labels": tags[name]}).encode()
                (info := tarfile.TarInfo(f"{Path(name).stem}.json")).size = len(labels)
                shard.addfile(info, io.BytesIO(labels))
    features = {"labels": {"feature": {"names": classes, "_type": "ClassLabel"}, "_type": "List"}}
    columns = {
        "image": [{"bytes": (data / "images" / name).read_bytes(), "path": name} for name in tags],
        "labels": [list(map(classes.index, own)) for own in tags.values()],
    }
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table(columns, metadata=about)
    pyarrow.parquet.write_table(table, scratch / "all.parquet", row_group_size=100)
    return {
        "Files": {"images": data / "images", "labels": data / "train.csv"},
        "A zip file": {"images": scratch / "all.zip", "labels": data / "train.csv"},
        "Tar shards and the table": {"images": scratch / "shards", "labels": data / "train.csv"},
        "WebDataset": {"images": scratch / "shards"},
        "Parquet": {"images": scratch / "all.parquet"},
    }


def _content(folder: Path) -> dict[str, tuple[bytes, set[str]]]:
    names = (split := open_split(folder)).manifest.classes
    return {Path(r.name).name: (r.image, {names[at] for at in r.positives()}) for r in split.read()}


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = Definer(values)
    add.text("data", "The data set's folder.")
    add.integer("rounds", 5, "Each starts with an empty cache.")
    cli.parse(values, argv, __doc__, required=["data"])
    with tempfile.TemporaryDirectory() as folder:
        forms = _pack(Path(values.data).resolve(), scratch := Path(folder))
        seconds, again = ({form: list[float]() for form in forms} for _ in range(2))
        for number in range(values.rounds):
            for form, given in forms.items():
                os.environ["XDG_CACHE_HOME"] = str(own := scratch / form / str(number))
                seconds[form].append(run_command("convert", output=own / "train", **given))
                again[form].append(run_command("convert", output=own / "again/train", **given))
        expected, usual = _content(scratch / "Files/0/train"), statistics.median(seconds["Files"])
        print("| From | Seconds | Speed | With its members listed | The same labels and bytes |")
        for form in forms:
            median, found = statistics.median(seconds[form]), _content(scratch / form / "0/train")
            speeds = f"{usual / median:.0%} | {usual / statistics.median(again[form]):.0%}"
            print(f"| {form} | {median:.2f} | {speeds} | {found == expected} |")


if __name__ == "__main__":
    sys.exit(cli.run(main))
