"""Tries backbones on a sample of the user's photos, and drops the weak ones as the sample grows."""

import dataclasses
import time
from collections.abc import Sequence

import numpy as np

from polytag.models.heads.examples import Examples
from polytag.support.console import log, quietly
from polytag.support.process import return_freed_memory
from polytag.tagger.fit.choice import Candidate, Workload
from polytag.tagger.fit.features import Featurized, compute_features, fair_order
from polytag.tagger.fit.heads import solve_head
from polytag.tagger.fit.planning import Plan, Planner
from polytag.tagger.model.hub import HubError

FIRST_ROUND = 256  # Images.
_SHARE_OF_BUDGET, _LOADING_SECONDS = 0.15, 10.0
_GROUPS_OF_A_STAGE = (4, 3, 2)  # `Mixed.describe`'s deviations, means and pooled feature.


def gain_over(before: float, after: float) -> float:
    """Returns the share of the missing mAP that is gained, which compares across sets."""
    return (after - before) / (1.01 - before)


def _side_by_side(first: Examples, second: Examples) -> Examples:
    """Returns what the pair of two backbones would give, but for the order of its values."""
    features = np.hstack([first.features, second.features])
    parts = []
    for each in (first, second):
        rows = each.features if each.described is None else each.described
        ends = np.cumsum(_GROUPS_OF_A_STAGE[:-1]) * (each.features.shape[1] // 2)
        parts.append(np.split(rows, ends, 1)[:-1])
    described = np.hstack([*(part for pair in zip(*parts, strict=True) for part in pair), features])
    return dataclasses.replace(first, features=features, described=described)


class Trials:
    """Compares candidates with `first`, whose features of a sample are `known`."""

    def __init__(
        self, planner: Planner, work: Workload, first: Candidate, known: Featurized
    ) -> None:
        self._planner, self._work, self._first, self._known = planner, work, first, known
        self._plans: dict[Candidate, Plan] = {first: known.plan}
        self.seconds = _SHARE_OF_BUDGET * planner.budget.seconds

    def _cost(self, candidates: Sequence[Candidate], images: int) -> float:
        return sum(
            max(0, images - self._work.done.get(each, 0)) * self._work.per_image(each)
            + (0 if each in self._work.done else _LOADING_SECONDS)
            + self._work.reading_names(each)
            for each in candidates
        )

    def _entrants(self, offered: Sequence[Candidate]) -> list[Candidate]:
        """Returns those that the first round has time for, and that can be loaded."""
        found: list[Candidate] = []
        for each in offered:
            if self._cost([*found, each], FIRST_ROUND) > self.seconds:
                continue
            try:
                self._plans[each] = self._planner.plan_for(each, "", self._work, self._known.data)
                found.append(each)
                return_freed_memory()  # The text tower is as large as the backbone, or larger.
            except HubError as error:
                log.warning("%s is not tried: %s", each, str(error).partition("\n")[0])
        return found

    def _examples(self, candidate: Candidate, rows: np.ndarray) -> Examples:
        plan = self._plans[candidate]
        with quietly():
            found = compute_features(plan, self._known.data.take(rows), keeps_patches=True)
        self._work.note_speed(candidate, plan.frozen.seconds_per_image)
        self._work.done[candidate] = max(len(rows), self._work.done.get(candidate, 0))
        if candidate != self._first:
            plan.frozen.unload()
            return_freed_memory()
        return found.examples

    def _round(
        self, alive: Sequence[Candidate], pairs: Sequence[Candidate], rows: np.ndarray
    ) -> dict[Candidate, float]:
        """Returns the out-of-fold mAP of each. A pair is judged by the features of its parts."""
        examples = {
            each: self._examples(each, rows) for each in dict.fromkeys([self._first, *alive])
        }
        by_name = {(each.source, each.image_size): found for each, found in examples.items()}
        for pair in pairs:
            parts = [by_name.get((source, pair.image_size)) for source in pair.parts]
            if parts[0] and parts[1]:
                examples[pair] = _side_by_side(parts[0], parts[1])
        heads = {each: solve_head(self._known.plan.model, own) for each, own in examples.items()}
        scores = {each: head.measurement.metrics()["mAP"] for each, head in heads.items()}
        listed = (f"{each} {score:.3f}" for each, score in scores.items())
        log.info("mAP on %d photos: %s", len(rows), "; ".join(listed))
        return scores

    def gains(self, offered: Sequence[Candidate]) -> dict[Candidate, float]:
        """Returns `gain_over` the first candidate for those whose backbones were not dropped."""
        start, pairs = time.monotonic(), [each for each in offered if each.is_pair]
        alive = self._entrants([each for each in offered if each not in pairs])
        order, count = fair_order(self._known.data.images), FIRST_ROUND
        gains: dict[Candidate, float] = {}
        while alive:
            scores = self._round(alive, pairs, np.sort(order[:count]))
            gains = {each: gain_over(scores[self._first], own) for each, own in scores.items()}
            lowest = max(gains.values()) - count**-0.5  # About the noise of a difference.
            close = [each for each, gain in gains.items() if gain >= lowest]
            needed = {source for each in (self._first, *close) for source in each.parts}
            gains = {each: gain for each, gain in gains.items() if needed.issuperset(each.parts)}
            alive = [each for each in alive if each.source in needed]
            spent, is_all = time.monotonic() - start, count >= len(order)
            count = min(2 * count, len(order))
            if len(close) == 1 or is_all or spent + self._cost(alive, count) > self.seconds:
                break
        return {each: gain for each, gain in gains.items() if each != self._first}
