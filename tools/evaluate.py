"""Measures a model or an export on labelled photos or records. Tags are matched by name.

polytag evaluate --model_dir MODEL --images PHOTOS --labels tags.csv [--result metrics.json]
polytag evaluate --model_dir MODEL --data_dir DATA [--eval_split test]
polytag evaluate --model_dir MODEL --against MODEL/previous --images PHOTOS --labels test.csv
"""

import sys
from collections.abc import Sequence

from polytag.data_processing.sources.annotations import Annotations
from polytag.evaluation.figures import Figures
from polytag.settings.commands import EVALUATE, EvaluateOptions
from polytag.settings.config import Config
from polytag.support import cli
from polytag.support.errors import UsageError, quoted
from polytag.tagger.evaluate.evaluation import Evaluation, evaluate_model
from polytag.tools.parsing import parse


def _print(found: Evaluation) -> None:
    for side in found.sides:
        figures, about = side.figures, side.description
        title = f"{found.name}, {side.model.path}" if found.comparison else found.name
        print(*figures.lines(title), sep="\n")
        if unseen := side.content.get("unseen"):
            print(
                Figures(unseen, unseen["chosen_here"]).lines(
                    f"{title}, without those it trained on"
                )[0]
            )
        if about.target and about.thresholds is not None:
            pooled, mark = figures.pooled("tuned"), figures.mark("OP@tuned")
            print(f"{title}: {pooled} at thresholds for {about.target}{mark}")
        for group in (each for each in side.content.get("groups", ()) if each["images"]):
            print(
                f"{title}: accuracy {group['accuracy']:.4f} on {group['images']} images, in the "
                f"group of {quoted(group['tags'])}{figures.mark('mAP')}"
            )
    if not found.comparison:
        return
    print(*found.comparison.lines(*(side.model.path for side in found.sides)), sep="\n")
    for side in found.sides:
        if side.content["trained_on_images"]:
            print(f"this favours {side.model.path}, which trained on some of these images")
        elif chosen := side.figures.in_sample("mAP"):
            print(f"this favours {side.model.path}, for which these images chose {chosen}")


def main(argv: Sequence[str]) -> None:
    given = parse(EVALUATE, argv, __doc__)
    config, annotations = given[Config], given[Annotations]
    if not annotations.dry_run:
        for evaluation in evaluate_model(config, annotations, given[EvaluateOptions]):
            _print(evaluation)
    elif "data_dir" in config.given or not annotations.has_images:
        raise UsageError("--dry_run is for --images and their annotations")
    else:
        print(*annotations.preview("test"), sep="\n")


if __name__ == "__main__":
    sys.exit(cli.run(main))
