"""The manual's cluster scripts, with shell functions in place of the programs that they call."""

import os
import subprocess

import pytest
import yaml
from setuptools import find_packages

from polytag.training.cluster import Cluster
from tests.helpers import ROOT
from tests.test_docs import blocks

SLURM = r"""
scontrol() { if [ "$1" = show ]; then printf 'node0\nnode1\n'; else echo "$*" > asked; fi; }
srun() { while [[ $1 = --* ]]; do shift; done; SLURM_PROCID=1 "$@"; }
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Gives the script's status, and the cluster that its `polytag` was told of."""

    def run(command, status=0, **variables):
        (tmp_path / "polytag").write_text(f'#!/bin/sh\necho "$TF_CONFIG"\nexit {status}\n')
        (tmp_path / "polytag").chmod(0o755)
        variables["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        done = subprocess.run(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE)
        monkeypatch.setenv("TF_CONFIG", done.stdout.decode())
        return done.returncode, Cluster.from_environment()

    return run


@pytest.mark.parametrize("status", [0, 1, 143])
def test_slurm_queues_again_only_after_a_signal(launch, tmp_path, status):
    (script,) = blocks("docs/distributed.md", "bash")
    found, cluster = launch(["bash", "-c", SLURM + script], status, SLURM_JOB_ID="7")
    assert (found, cluster.workers, cluster.index) == (status, 2, 1)
    asked = [path.read_text() for path in tmp_path.glob("asked")]
    assert asked == (["requeue 7\n"] if status == 143 else [])


def test_each_kubernetes_pod_knows_its_place(launch):
    _, job = yaml.safe_load_all(*blocks("docs/distributed.md", "yaml"))
    (container,) = job["spec"]["template"]["spec"]["containers"]
    _, cluster = launch(container["command"] + container["args"], JOB_COMPLETION_INDEX="1")
    assert (cluster.workers, cluster.index) == (job["spec"]["completions"], 1)


def test_the_image_gets_every_folder_of_the_package():
    folders = {name for name in find_packages(str(ROOT), ["tests"]) if "." not in name}
    listed = (ROOT / ".dockerignore").read_text().splitlines()
    assert {name for name in folders if f"!{name}" not in listed} == {"benchmarks"}
