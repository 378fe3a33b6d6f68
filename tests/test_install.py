import os
import shutil
import subprocess
import sys
import zipfile

import pytest

import polytag
from tests.helpers import ROOT, TRANSFORMERS


def python(*arguments, cwd, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    skipped = shutil.ignore_patterns(".*", "out", "build", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "any name-0.1", ignore=skipped)


@pytest.fixture
def project(tmp_path):
    """A user's folder, whose files have the names of polytag's folders."""
    (tmp_path / "project").mkdir()
    for name in ("models", "tools", "flags", "train", "settings"):
        (tmp_path / f"project/{name}.py").write_text("raise SystemExit('the user was imported')")
    return tmp_path / "project"


@pytest.mark.slow
def test_the_wheel_holds_only_polytag_and_works_beside_a_users_files(checkout, project, data):
    (checkout / "build/lib").mkdir(parents=True)
    (checkout / "build/lib/flags.py").touch()
    python("-m", "build", "--wheel", cwd=checkout)
    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site := project.with_name("site"))
    assert {name.split("/")[0] for name in names} == {"polytag"}
    assert {"polytag/evaluation/report/page.html", "polytag/tagger/server/page.js"} < names
    inside = {name.split("/")[1] for name in names}
    assert not inside & {"tests", "benchmarks", "docs", "setup.py", "polytag.py"}
    shutil.copytree(TRANSFORMERS / "dinov2_swiglu", project / "weights")
    for line in (
        f"convert --images={data / 'val.npz'} --output=data/train",
        "train --data_dir=data --model_dir=model --max_iter=1 --pretrain_ckpt=weights",
        "predict --model_dir=model --images=data/train --result=tags.jsonl",
    ):
        python("-m", "polytag", *line.split(), cwd=project, path=site)
    assert len((project / "tags.jsonl").read_text().splitlines()) == 21


@pytest.mark.slow
def test_an_editable_install_finds_the_checkout(checkout, project):
    site = project.with_name("site")
    python("-m", "pip", "install", "--no-deps", "--target", site, "-e", ".", cwd=checkout)
    script = f"import site; site.addsitedir({str(site)!r}); import polytag.tools.convert as c"
    found = python("-c", f"{script}; print(c.__file__)", cwd=project)
    assert found.strip() == str(checkout / "tools/convert.py")


@pytest.mark.parametrize("entry", ["train.py", "-m tools.convert", "-m polytag", "polytag.py"])
def test_a_checkout_of_any_name_runs_its_commands(checkout, entry):
    assert "polytag" in python(*entry.split(), "--help", cwd=checkout)


def test_importing_train_py_leaves_the_function_in_its_place():
    __import__("polytag.train")
    assert callable(polytag.train)
