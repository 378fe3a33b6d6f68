"""Lists the versions of a model from `fit`, with what changed in each and its estimate.

polytag history --model_dir MODEL
"""

import sys
from collections.abc import Sequence

from polytag.settings.commands import HISTORY
from polytag.settings.config import Config
from polytag.support import cli
from polytag.tools.parsing import parse


def main(argv: Sequence[str]) -> None:
    model_dir = parse(HISTORY, argv, __doc__)[Config].model_dir
    from polytag.tagger.model.versions import history  # Slow to import.

    for each in (versions := history(model_dir)):
        place = "current" if each is versions[-1] else each.path
        print(f"version {each.number} ({place}), {each.time.astimezone():%Y-%m-%d %H:%M}")
        expected = each.fit.get("estimate")
        quality = f"expected mAP {expected['mAP']:.3f}" if expected else "no estimate"
        target = f", target {each.target}" if each.target else ""
        print(f"  {each.fit['images']:,} photos, {each.tags:,} tags, {quality}{target}")
        for line in each.changed or ["fitted again, with the same labels and flags"]:
            print(f"  - {line}")


if __name__ == "__main__":
    sys.exit(cli.run(main))
