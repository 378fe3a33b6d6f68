"""The result of a fit, and the five sentences that tell a newcomer what it means."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from polytag.evaluation.estimate import Estimate
from polytag.evaluation.figures import Figures
from polytag.support.errors import quoted
from polytag.tagger.model.description import Description

_TAGS_NAMED = 3


@dataclass(frozen=True)
class FitResult:
    folder: Path
    description: Description
    images: int
    estimate: Estimate | str  # Or else why there is none.
    figures: dict[str, Figures] = field(default_factory=dict)  # By split; the last is out of fold.
    weakest: dict[str, float] = field(default_factory=dict)  # Tags with their AP, the worst first.

    def _quality(self, expected: Estimate, metrics: dict[str, float]) -> list[str]:
        spread = f" ({expected.lowest:.3f} to {expected.highest:.3f})"
        shares = (f"{100 * metrics[name]:.0f} %" for name in ("OP@crossfit", "OR@crossfit", "top1"))
        right, found, first = shares
        about = "about " if "listed_share" in metrics else ""
        premise = ", if tags were left out at random" if about else ""
        weak = [f"{quoted(name)} (AP {ap:.2f})" for name, ap in self.weakest.items()][:_TAGS_NAMED]
        return [
            f"Expected on new photos{premise}: mAP {expected.mAP:.3f}{spread} on a set of "
            f"{expected.images}, where guessing gets about {expected.chance:.2f} and 1 is perfect.",
            f"Its first choice is right for {first} of the photos."
            if self.description.top_k
            else f"At the model's thresholds, {about}{right} of the tags given are right, and "
            f"{found} of the true tags are found.",
            f"Its weakest tags are {', '.join(weak)}." if weak else "No tag is known to be weak.",
            f"Next, open {self.folder / 'report.html'} to check its errors, or tag new photos with "
            "`polytag predict`.",
        ]

    def _unmeasured(self) -> list[str]:
        names, counts = self.description.classes.names, self.description.classes.positives
        rarest = np.argsort(counts, kind="stable")[:_TAGS_NAMED]
        rare = ", ".join(f"{quoted(names[at])} ({counts[at]})" for at in rarest)
        return [
            f"How good it is cannot be told, since {self.estimate}.",
            "`polytag evaluate` measures it on labelled photos that it has not seen.",
            f"The tags with the fewest photos are {rare}." if rare else "No tag has a photo yet.",
            f"Next, `polytag label --model_dir {self.folder}` asks for the labels that teach most.",
        ]

    def lines(self) -> list[str]:
        """Returns the figures of any held-out splits, and then the five sentences."""
        splits = list(self.figures.items())
        lines = [line for name, figures in splits[:-1] for line in figures.lines(name)]
        source = f"{self.images:,} photos" if self.images else "their names alone"
        tags = len(self.description.classes.names)
        lines.append(f"The model in {self.folder} learned {tags:,} tags from {source}.")
        if isinstance(self.estimate, Estimate):
            return lines + self._quality(self.estimate, splits[-1][1].metrics)
        return lines + self._unmeasured()
