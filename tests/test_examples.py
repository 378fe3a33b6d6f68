"""Runs the notebook in a real kernel, with a tiny backbone in place of the download."""

import os
import re

import nbclient
import nbformat
import pytest

from tests.helpers import ROOT, TRANSFORMERS

CHECKS = """
import logging, signal
assert portable.evaluate(test)["mAP"] > result["mAP"] - 0.03  # Its head is distilled.
assert sorted(portable.classes) == sorted(NAMES) and result["images"] == 100
assert result["mAP"] > 2 * test["tags"].map(len).mean() / 10  # Twice as good as guessing.
assert not logging.getLogger().handlers and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
"""


@pytest.mark.slow
def test_the_notebook_makes_an_export_and_prints_only_progress(tmp_path, monkeypatch, capfd):
    notebook = nbformat.read(ROOT / "examples/digits.ipynb", 4)
    real = '"facebook/dinov2-small", image_size=112'
    (cell,) = [cell for cell in notebook.cells if real in cell.source]
    cell.source = cell.source.replace(real, repr(str(TRANSFORMERS / "dinov2_swiglu")))
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in [name for name in os.environ if name.startswith(("TF_", "PYTEST_"))]:
        monkeypatch.delenv(name)
    client = nbclient.NotebookClient(notebook, extra_arguments=["--log-level=ERROR"])
    client.execute(cwd=tmp_path)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.text for output in outputs if output.output_type == "stream")
    lines = [line for line in re.split(r"[\r\n]", printed + capfd.readouterr().err) if line.strip()]
    (said,) = [line for line in lines if not re.search(r"\[\d\d:\d\d.*/s|s/it", line)]
    assert "digits_onnx does not say which images it trained on" in said  # CHECKS evaluates it.
    assert (tmp_path / "digits_onnx/model.onnx").exists()
