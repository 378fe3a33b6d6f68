"""Adds `version_1/results/`, the commands' outputs, and `native_export/`.

Run it like `make_version_1.py`, after that.

Of the larger results only the beginning is kept, which is what a later release knows them by.
"""

import json
import os
from pathlib import Path

from make_version_1 import command, module

MODEL = "--model_dir=native"
COMMANDS = [
    f"predict {MODEL} --images=data/val --result=results/tags.jsonl",
    f"predict {MODEL} --images=data/val --result=results/tags.csv",
    f"extract_features {MODEL} --images=data/val --result=results/features.txt",
    f"extract_features {MODEL} --images=data/val --result=results/features.npy",
    f"hardest {MODEL} --data_dir=data --result=results/hardest.csv",
    f"report {MODEL} --data_dir=data --output=results/report.html --suspects=2",
    f"export {MODEL} --output=results/export --overwrite",
    *(f"describe data/val --plot=results/plot.{ending}" for ending in ("png", "svg", "pdf")),
]

if __name__ == "__main__":
    module("support.runtime").load_tensorflow()
    resnet = module("models.resnet")
    resnet.FIRST_WIDTH, resnet.BLOCKS[18] = 16, (1, 1, 1, 1)
    resnet._convolutions = lambda depth, stage, stride: [(16, 3, stride), (16, 3, 1)]
    os.chdir(Path(__file__).with_name("version_1"))
    for line in COMMANDS:
        command(line)
    command(f"export {MODEL} --output=native_export --overwrite")
    Path("native_export/model.keras").unlink()
    for path in Path("results").rglob("*.*"):
        if path.stat().st_size > 4096 and path.suffix != ".pdf":
            os.truncate(path, 4096)
    Path("results/commands.json").write_text(json.dumps(COMMANDS, indent=1) + "\n")
