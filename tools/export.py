"""Exports a model, so that it runs without polytag.

  polytag export --model_dir MODEL --output serving/1
  polytag export --model_dir MODEL --output tagger --format onnx
  polytag export --model_dir MODEL --output phone --format litert --quantize

polytag.json and MODEL_CARD.md explain the export. It is loaded and compared with the model before
it takes its place.

It holds nothing per training photo, unless you give --keep_exemplars. What that and --quantize cost
is measured on the model's own photos. --images or --data_dir gives others; the flags that read them
are those of `evaluate`.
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
    from polytag.tagger.export.steps import export_model

    exported = export_model(given[Config], given[Annotations], given[ExportOptions])
    folder, sizes, gap, int8_cost, head_cost = exported
    for line in exported.costs():
        print(line)
    if not int8_cost:
        whose = "the model's" if head_cost is None else "that head's"
        bound = 10 ** math.ceil(math.log10(max(gap, 1e-7)))
        print(f"Loaded again, it gives {whose} scores on test pictures, within {bound:.0e}.")
    names = ", ".join(sorted(path.name for path in sizes if len(path.parts) == 1))
    print(f"wrote {names} to {folder}: {sum(sizes.values()) / 1e6:,.1f} MB")


if __name__ == "__main__":
    sys.exit(cli.run(main))
