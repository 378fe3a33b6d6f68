"""The result of a distillation, with the teacher and the student side by side."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from polytag.evaluation.comparison import Comparison
from polytag.evaluation.estimate import Estimate
from polytag.support.errors import quoted

_TAGS_NAMED, _FEWEST_POSITIVES = 5, 3


class Cost(NamedTuple):
    megabytes: float
    images_per_second: float


class Agreement(NamedTuple):
    """Counts the tags that the two give to unlabelled photos, which the student has not seen."""

    images: int
    teacher: int
    student: int
    both: int


@dataclass(frozen=True)
class Quality:
    estimate: Estimate | str  # Or else why there is none.
    comparison: Comparison | None = None  # Of the teacher with the student, on held-out photos.
    agreement: Agreement | None = None

    def content(self) -> dict[str, Any]:
        """Returns its part of distillation.json."""
        found: dict[str, Any] = {"estimate": None, "no_estimate": self.estimate}
        if isinstance(self.estimate, Estimate):
            found = {"estimate": self.estimate._asdict()}
        if comparison := self.comparison:
            found["held_out_mAP"] = dict(
                zip(("teacher", "student"), comparison.overall, strict=False)
            )
            found |= comparison.content()
        return found | ({"agreement": self.agreement._asdict()} if self.agreement else {})


def _losses(comparison: Comparison) -> list[str]:
    """A tag with one or two photos would lead the list by chance."""
    lost = [
        (difference, name, count)
        for name, (count, difference) in comparison.by_tag.items()
        if count >= _FEWEST_POSITIVES and difference.gain >= 0.005
    ]
    lost.sort(key=lambda each: -each[0].gain)
    lines = [
        f"  {quoted(name)}: AP {each.first:.2f} to {each.second:.2f}, on {count} photos"
        + ("" if each.is_clear else ", within noise")
        for each, name, count in lost[:_TAGS_NAMED]
    ]
    return ["The tags that lost most:", *lines] if lines else []


@dataclass(frozen=True)
class DistillResult:
    folder: Path
    own: int  # So many of the photos that it learned from are the teacher's, and so many are not.
    unlabelled: int
    costs: tuple[Cost, Cost]  # The teacher's and the student's.
    quality: Quality

    def _table(self) -> list[str]:
        rows = {
            "": ["Teacher", "Student"],
            "Weights, in MB": [f"{each.megabytes:,.1f}" for each in self.costs],
            "Images a second here, without decoding": [
                f"{each.images_per_second:,.{int(each.images_per_second < 10)}f}"
                for each in self.costs
            ],
        }
        if comparison := self.quality.comparison:
            title = f"mAP on {comparison.images:,} held-out photos"
            rows[title] = [f"{each:.3f}" for each in comparison.overall[:2]]
        return [f"{title:<40}{first:>10}{second:>10}" for title, (first, second) in rows.items()]

    def _quality(self) -> list[str]:
        expected, comparison, lines = self.quality.estimate, self.quality.comparison, []
        if comparison:
            teacher, student, low, high = comparison.overall
            lines.append(
                f"It keeps {100 * student / teacher:.0f} % of the teacher's mAP (95 %: a change of "
                f"{-high:+.3f} to {-low:+.3f})."
            )
        if isinstance(expected, Estimate):
            lines.append(f"Expected on new photos: {expected}.")
        else:
            lines.append(f"What to expect on new photos cannot be told, since {expected}.")
        if agreed := self.quality.agreement:
            lines.append(
                f"On {agreed.images} unlabelled photos that it has not seen, it gives "
                f"{agreed.both} of the teacher's {agreed.teacher} tags, and "
                f"{agreed.student - agreed.both} others."
            )
        return lines + (_losses(comparison) if comparison else [])

    def lines(self) -> list[str]:
        return [
            f"The student in {self.folder} learned from {self.own:,} of the teacher's photos and "
            f"{self.unlabelled:,} unlabelled ones.",
            *self._table(),
            *self._quality(),
            "Next, `polytag export` makes it an ONNX or LiteRT file, in int8 with --quantize.",
        ]
