"""Exports a model, so that it runs without polytag.

  polytag export --model_dir MODEL --output serving/1
  polytag export --model_dir MODEL --output tagger --format onnx
  polytag export --model_dir MODEL --output phone --format litert --quantize

polytag.json and MODEL_CARD.md explain the export. It is loaded and compared with the model before
it takes its place.

--quantize calibrates on the model's training images, and measures its cost on the model's held-out
ones. --images or --data_dir gives others; the flags that read them are those of `evaluate`.
"""

import math
import sys
from collections.abc import Sequence

from polytag.data_processing.sources.annotations import Annotations
from polytag.settings.commands import EXPORT, ExportOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.process import load_tensorflow
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    given = parse(EXPORT, argv, __doc__)
    load_tensorflow()
    from polytag.tagger.export.int8_cost import cost_in_words
    from polytag.tagger.export.steps import export_model

    folder, sizes, gap, cost = export_model(given[Config], given[Annotations], given[ExportOptions])
    if cost:
        print(*cost_in_words(cost), sep="\n")
    else:
        bound = 10 ** math.ceil(math.log10(max(gap, 1e-7)))
        print(f"Loaded again, it gives the model's scores on test pictures, within {bound:.0e}.")
    names = ", ".join(sorted(path.name for path in sizes if len(path.parts) == 1))
    print(f"wrote {names} to {folder}: {sum(sizes.values()) / 1e6:,.1f} MB")


if __name__ == "__main__":
    sys.exit(cli.run(main))
