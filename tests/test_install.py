import shutil
import subprocess
import sys
import zipfile

from data_processing import digits
from tests.helpers import ROOT


def test_the_wheel_holds_the_product_and_runs_outside_the_checkout(tmp_path, data):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "out", "build")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "-o", tmp_path, source],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    assert {"evaluation/report.html", "evaluation/report.js", "training/engines/native.py"} <= names
    assert not any(name.startswith(("tests", "benchmarks", "docs")) for name in names)
    arguments = [
        sys.executable,
        tmp_path / "site/polytag.py",
        "convert",
        f"--images={data / 'val.npz'}",
        "--output=out/train",
    ]
    subprocess.run(arguments, cwd=tmp_path, check=True)
    assert (tmp_path / "out/train/manifest.json").exists()


def test_demo_splits_share_no_digit_and_list_what_they_show(tmp_path):
    train, val = (
        {image.tobytes() for image in digits.source_digits(s)[0]} for s in ("train", "val")
    )
    assert len(train) + len(val) == 1797 and not train & val
    digits.write_split(tmp_path, "val", 5)
    for line, (picture, boxes) in zip(
        (tmp_path / "val.txt").read_text().splitlines(), digits.pictures("val", 5), strict=True
    ):
        assert {int(tag[0]) for tag in line.split("\t")[1:]} == {box[0] for box in boxes}
        assert all(picture.crop(box[1:]).convert("L").getextrema()[1] > 100 for box in boxes)
