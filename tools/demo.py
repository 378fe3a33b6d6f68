"""Makes pictures of handwritten digits, then converts, trains and evaluates."""

import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from polytag.data_processing.sources import demo_digits
from polytag.evaluation.names import shown
from polytag.settings.command_flags import CommandFlags
from polytag.support import cli
from polytag.support.errors import UserError
from polytag.support.options import choice, integer, string
from polytag.support.ownership import claim
from polytag.tools.parsing import parse

# Digits must not be mirrored, hence no augmentation. All ten are in every batch, where the
# adaptive loss would fade them out.
TRAINING_FLAGS = (
    "--architecture=standard",
    "--resnet_size=18",
    f"--image_size={demo_digits.SIZE}",
    "--augment=none",
    "--loss=bce",
    "--optimizer=adamw",
    "--lr_schedule=cosine",
    "--epochs=3",
)


@dataclass(frozen=True)
class Options:
    output: str = string("out/demo", "Where the pictures, records and the model go.")
    engine: str = choice("native", ("native", "estimator"), "The engine that trains.")
    pictures: int = integer(4000, "Training pictures; a tenth as many validate.", low=10)


def _polytag(*arguments: str) -> None:
    print("\n$ polytag", shlex.join(arguments), flush=True)
    if subprocess.run([sys.executable, "-m", "polytag", *arguments], check=False).returncode:
        raise UserError(f"`polytag {arguments[0]}` failed")


def main(argv: Sequence[str]) -> None:
    values = parse(CommandFlags([Options]), argv, __doc__)[Options]
    folder = Path(values.output)
    data, model = folder / "data", folder / values.engine
    counts = {"train": values.pictures, "val": values.pictures // 10}
    for split, count in counts.items():
        claim(demo_digits.outputs(folder, split, count))
    for split, count in counts.items():
        demo_digits.write_split(folder, split, count)
        _polytag(
            "convert",
            f"--images={folder / 'images'}",
            f"--labels={folder / split}.txt",
            f"--classes={folder / 'classes.txt'}",
            f"--output={data / split}",
        )
    common = (f"--data_dir={data}", f"--model_dir={model}", f"--engine={values.engine}")
    _polytag("train", *common, *TRAINING_FLAGS)
    _polytag("train", "--mode=eval", *common)
    board = shutil.which("tensorboard", path=Path(sys.executable).parent) or "tensorboard"
    print("\n" + shown(json.loads((model / "metrics.json").read_text()), "mAP"))
    print("See the run:", shlex.join([board, "--logdir", str(model)]))


if __name__ == "__main__":
    sys.exit(cli.run(main))
