"""The report's opening: how good the model is, its weakest tags, and what to do about them."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from polytag.evaluation.figures import SETTINGS, Figures, in_words
from polytag.evaluation.report.suspects import Suspect
from polytag.evaluation.report.tags import TagReview

FEW_PHOTOS = 20
_FIRM_MARGIN = 10  # Every mistake of the model is a suspect, and most weaker ones are only that.
_WEAKEST, _FEWEST_TO_JUDGE, _GOOD_ENOUGH, _FEWEST_CASES = 6, 5, 0.95, 3


class WeakTag(NamedTuple):
    place: int
    tag: TagReview
    advice: str


def in_plain_words(figures: Figures) -> str:
    """At the thresholds, and cross-fitted where these images chose them."""
    metrics = figures.metrics
    kind = next(kind for kind in ("@crossfit", "@tuned", "") if f"OP{kind}" in metrics)
    if not metrics["mAP_classes"]:
        return "None of these photos has any of the model's tags."
    precision, recall = metrics[f"OP{kind}"], metrics[f"OR{kind}"]
    if figures.known_part:
        return (
            f"On {metrics['images']:,} photos, the model finds {recall:.0%} of their known tags. "
            "How many of the tags that it gives are right cannot be told."
        )
    if figures.lacks_tags:
        right = f"about {precision:.0%} of the tags that it gives are right"
        found = (
            f"On {metrics['images']:,} photos, the model finds {recall:.0%} of their listed tags"
        )
        return f"{found}. If tags were left out at random, {right}.".replace("%", "\xa0%")
    right = f", and {precision:.0%} of the tags that it gives are right" if precision else ""
    flattered = figures.in_sample("mAP") not in ("", in_words([SETTINGS]))
    caveat = " These photos helped to make the model, so expect less on new ones."
    return (
        f"On {metrics['images']:,} photos, the model finds {recall:.0%} of their tags{right}. "
        f"Its first choice is right for {metrics['top1']:.0%} of the photos."
    ).replace("%", "\xa0%") + (caveat if flattered else "")


def _advice(tag: TagReview, tags: Sequence[TagReview], doubts: int) -> str:
    other, *counts = next(iter(tag.confusions), (0, 0))
    if sum(counts) >= max(_FEWEST_CASES, tag.mistakes / 3):
        return (
            f"It is often confused with “{tags[other].name}”. Merge the two if they mean the same, "
            "or add photos that tell them apart."
        )
    if tag.training is not None and tag.training < FEW_PHOTOS:
        return f"Training photos: only {tag.training}. Add more, or drop the tag."
    if doubts >= _FEWEST_CASES:
        return f"The model firmly contradicts {doubts} of its labels. Check those first."
    return "It may be hard to see. Look at its mistakes, and add photos like them."


def weakest_tags(tags: Sequence[TagReview], suspects: Sequence[Suspect]) -> list[WeakTag]:
    """Among those that have photos enough to tell, if any have."""
    doubts = collections.Counter(
        suspect.class_index for suspect in suspects if suspect.margin >= _FIRM_MARGIN
    )
    least = _FEWEST_TO_JUDGE if any(tag.support >= _FEWEST_TO_JUDGE for tag in tags) else 1
    ranked = sorted(
        (tag.average_precision or 0, at) for at, tag in enumerate(tags) if tag.support >= least
    )
    return [
        WeakTag(at, tags[at], _advice(tags[at], tags, doubts[at]))
        for precision, at in ranked[:_WEAKEST]
        if precision < _GOOD_ENOUGH
    ]
