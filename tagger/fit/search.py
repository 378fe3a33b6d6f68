"""Spends a fit's time: a sound model comes first, and then whatever promises the largest gain."""

import dataclasses
import math
import statistics
from typing import NamedTuple

import numpy as np

from polytag.data_processing.records.fingerprints import shared
from polytag.data_processing.records.seen_images import SeenImages
from polytag.models.heads import HEADS, attention
from polytag.models.heads.base import FittedHead
from polytag.models.heads.mixing import LEAST_GAIN
from polytag.support.console import log
from polytag.support.process import return_freed_memory
from polytag.tagger.fit import fine_tuning, improvement
from polytag.tagger.fit.budget import in_words
from polytag.tagger.fit.choice import Candidate, Workload, larger_sizes
from polytag.tagger.fit.features import compute_features, fair_order
from polytag.tagger.fit.heads import solve_head
from polytag.tagger.fit.improvement import Gain, Improver
from polytag.tagger.fit.labels import TrainingData
from polytag.tagger.fit.planning import Plan, Planner
from polytag.tagger.fit.saving import Version
from polytag.tagger.fit.scenes import grouped_by_scene
from polytag.tagger.fit.trained_heads import TrainedHeads
from polytag.tagger.fit.trials import Trials
from polytag.tagger.model.folder import CHOOSING, TRAINING
from polytag.tagger.model.keyed_arrays import KEY
from polytag.training.engines.failures import explained_failures

FEWEST_TO_TRY = 300  # Images. With fewer, a trial says less than the order of `LADDER` does.
_SAMPLE, _NEARLY_ALL, _FIRST_SHARE = 1000, 1.3, 0.15  # The first model's images, and its time.
# Gains are shares of the error. One that is clear goes before the first backbone's other images.
_CLEAR_GAIN, _SURE_GAIN = 0.06, 0.15
_SECOND_NETWORK = 0.5  # What its patches add, as a share of what the first one's have.
_MOST_LOSS = 0.01  # In mAP. A model of more images wins unless it is worse by this much.
_SIZED_PICTURES = 32
_OVERRUN = 0.05  # Of the budget. `Budget.deadline` allows twice that.


class Option(NamedTuple):
    candidate: Candidate
    gain: float  # The share of the error that it is expected to remove.
    why: str


def expected_gain(candidate: Candidate, in_trial: float, local: Gain) -> float:
    """A trial measures only the regression, which counts less where attention counts more.

    There a pair gains too, since attention then has the patches of two networks to go by.
    """
    from_patches = _SECOND_NETWORK * local.share if candidate.is_pair else 0.0
    return (1 - local.weight) * in_trial + local.weight * from_patches


def is_better(new: Version, old: Version) -> bool:
    """Compares out-of-fold scores on the images that both have."""
    hashes = [each.features.data.images.fingerprints()[each.head.rows] for each in (new, old)]
    if not (common := shared(*hashes)).any():
        return True
    after = new.head.mean_average_precision(new.head.rows[common])
    before = old.head.mean_average_precision(old.head.rows[shared(*hashes[::-1])])
    has_more = len(new.head.labels) > len(old.head.labels)
    log.info("mAP on %d photos: %.4f, and %.4f with the best before", common.sum(), after, before)
    return after > before - _MOST_LOSS * has_more


class Search:
    """`best` is a sound model from early on, and `unfinished` says what is left to do."""

    def __init__(self, planner: Planner, data: TrainingData) -> None:
        self._planner, self._data = planner, data
        self._config, self._folder, self._budget = planner.config, planner.folder, planner.budget
        head = HEADS.create(planner.head, {"class_num": data.labels.class_num})
        self._takes_votes = isinstance(head, FittedHead) and head.takes_votes
        self._trains = self._takes_votes and len(data.images) >= improvement.FEWEST_IMAGES
        self.best: Version | None = None
        self.unfinished = TRAINING
        self._by_source: dict[str, list[Candidate]] = {}  # Their sizes. The quickest comes last.

    @property
    def _time(self) -> float:
        """Returns the seconds that the next model may be planned to take."""
        return self._budget.left + _OVERRUN * self._budget.seconds

    def _improver(self, name: str, version: Version) -> Improver:
        return Improver(name, version, self._folder.work, self._budget)

    def _solved(self, plan: Plan, data: TrainingData, is_whole: bool = True) -> Version:
        budget = self._budget if is_whole else None
        found = grouped_by_scene(compute_features(plan, data, budget, self._takes_votes))
        return_freed_memory()
        return Version(found, solve_head(plan.model, found.examples))

    def _offer(self, version: Version) -> bool:
        """Takes it if it is the best so far, and says so."""
        best, choice = self.best, version.features.plan.choice
        recipe = version.features.plan.frozen.recipe
        extends = best and not best.mixed_in() and best.features.plan.frozen.recipe == recipe
        if wins := best is None or bool(extends) or is_better(version, best):
            self.best = version
            self._folder.write_plan(choice)
        return wins

    def _complete(self, plan: Plan) -> Gain | None:
        """Makes the plan's model of all images. Returns its attention's gain if it is the best."""
        if self.best is None or len(self.best.head.labels) < len(self._data.images):
            self._folder.write_plan(plan.choice)  # A killed run goes on with it.
        self.unfinished, gain = TRAINING, Gain()
        wins = self._offer(version := self._solved(plan, self._data))
        if self._trains:
            improver = self._improver(attention.ATTENTION, version)
            if improved := improver.improved():
                wins, gain = self._offer(improved), improver.gain
        return_freed_memory()
        return gain if wins else None

    def _refit(self, plan: Plan) -> None:
        """Keeps the trained heads. Their votes come first, since that pass gives features too."""
        kept = TrainedHeads.kept_in(self._folder, plan.own_head) if self._takes_votes else None
        if not kept:
            self.best = self._solved(plan, self._data)
            return
        hashes, seen = self._data.images.fingerprints(), SeenImages.read(self._folder.path)
        is_wanted = shared(hashes, kept.voted[KEY]) | (~seen.among(hashes) if seen else True)
        reserve = plan.choice.solving_seconds
        kept.ballot(plan.frozen).of(
            self._data.images, np.flatnonzero(is_wanted), lambda: self._budget.left < reserve
        )
        found = grouped_by_scene(compute_features(plan, self._data, self._budget))
        if "minutes" not in self._config.given:
            log.info("keeping the trained heads; --minutes trains them again")
        self.best = improvement.with_votes(found, kept, np.zeros(0, int))

    def _picture_side(self) -> float:
        """Returns that of a square with as many pixels as a typical picture has."""
        if "image_size" in self._config.given:
            return 0.0
        images = self._data.images
        records = images.read(np.sort(fair_order(images)[:_SIZED_PICTURES]).tolist())
        return statistics.median((each.height * each.width) ** 0.5 for each in records)

    def _try(self, option: Option, work: Workload) -> Gain | None:
        """Returns what `_complete` does."""
        candidate, _, why = option
        log.info("chose %s: %s", candidate, why)
        self._planner.forget(candidate.source, list(self._by_source)[-1])
        return_freed_memory()
        plan = self._planner.plan_for(candidate, why, work, self._data)
        gain = self._complete(plan)
        work.note_speed(candidate, plan.frozen.seconds_per_image)
        return gain

    def _first_model(self, first: Candidate, work: Workload) -> Version:
        images = len(self._data.images)
        count = images if images <= _NEARLY_ALL * _SAMPLE else _SAMPLE
        log.info("a first model learns from %d photos, with %s", count, first)
        plan = self._planner.plan_for(first, "it is quick, and came first", work, self._data)
        if self._config.pretrain_ckpt:
            self._folder.write_plan(plan.choice)
        else:
            self.unfinished = CHOOSING
        sample = self._data.take(np.sort(fair_order(self._data.images)[:count]))
        self.best = self._solved(plan, sample, is_whole=False)
        work.note_speed(first, plan.frozen.seconds_per_image)
        work.done[first] = count
        return self.best

    def _larger(self, candidate: Candidate, local: Gain, work: Workload) -> list[Option]:
        """Each doubling of the size is taken to gain as much again as attention has."""
        larger = work.largest(larger_sizes(candidate, self._picture_side()), self._time)
        if not larger:
            return []
        gain = local.share * math.log2(larger.image_size / candidate.image_size)
        return [
            Option(larger, gain, "the tags lie in details, and the pictures have more of those")
        ]

    def _options(
        self, first: Candidate, quick: Version, local: Gain, work: Workload
    ) -> list[Option]:
        """Returns those that promise a gain over `first`'s `quick` model, from the largest."""
        options = self._larger(first, local, work)
        if not (options and options[0].gain >= _SURE_GAIN):
            trials = Trials(self._planner, work, first, quick.features)
            _, *others = reversed(self._by_source.values())
            offered = (work.largest(sizes, self._time - trials.seconds / 6) for sizes in others)
            options += [
                Option(each, expected_gain(each, gain, local), "it promises most on a sample")
                for each, gain in trials.gains(list(filter(None, offered))).items()
            ]
        return sorted((each for each in options if each.gain > 0), key=lambda each: -each.gain)

    def _affordable(self, option: Option, work: Workload, shrinks: bool) -> Option | None:
        own = option.candidate
        smaller = [each for each in self._by_source[own.source] if each.image_size < own.image_size]
        if fitting := work.largest([own, *smaller] if shrinks else [own], self._time):
            return option._replace(candidate=fitting)
        log.info("no %s: it would need %s", own, in_words(work.seconds(own)))
        return None

    def _explore(self, first: Candidate, work: Workload) -> None:
        """Fits `first` to a sample, measures what the others would gain, and goes by that."""
        quick = self._first_model(first, work)
        local = self._improver(attention.ATTENTION, quick).probe() if self._trains else Gain()
        # Attention that adds nothing is soon given up, and so needs no time set aside.
        work = dataclasses.replace(work, trains_heads=local.share >= LEAST_GAIN)
        options = self._options(first, quick, local, work)
        promised = options[0].gain if options else 0.0

        def finish_first(why: str) -> None:
            size = work.largest(self._by_source[first.source], self._budget.left) or first
            self._try(Option(max(size, first, key=lambda each: each.image_size), 0, why), work)

        if promised < _CLEAR_GAIN:
            finish_first("no other promises a clear gain on a sample of the photos")
        for option in options:
            taken = self._affordable(option, work, shrinks=self.best is quick)
            if taken and (own := self._try(taken, work)):
                for larger in self._larger(taken.candidate, own, work):
                    if larger.gain >= _CLEAR_GAIN:
                        self._try(larger, work)
                break
        is_close = _CLEAR_GAIN <= promised < _SURE_GAIN
        if self.best is quick or (is_close and work.seconds(first) <= self._budget.left):
            finish_first("it has not yet had all photos, or its attention head")

    def _choose(self) -> None:
        planner, images = self._planner, len(self._data.images)
        work = planner.workload(self._data, self._trains)
        for each in planner.candidates():
            self._by_source.setdefault(each.source, []).append(each)
        *others, sizes = self._by_source.values()
        if others:
            most = _FIRST_SHARE * self._budget.seconds / min(images, _SAMPLE)
            sizes = [each for each in sizes if work.per_image(each) <= most]
        first = work.largest(sizes, self._budget.left) if images >= FEWEST_TO_TRY else None
        has_rivals = first and (others or larger_sizes(first, self._picture_side()))
        if first and has_rivals and planner.can_load(first.source):
            self._explore(first, work)
        else:
            self._complete(planner.plan_for(*planner.untried(work), work, self._data))

    def _tuned_blocks(self, version: Version) -> Version:
        return self._improver(attention.TUNED, version).improved() or version

    def run(self, only_solves: bool = False) -> Version:
        """With `only_solves` it takes no gradient step."""
        planner, self._trains = self._planner, self._trains and not only_solves
        planner.is_single_label(self._data)  # It refuses a loss that does not fit, before any work.
        with explained_failures(self._config.model_dir, [self._data.images]):
            plan = planner.remembered_plan(self._data)
            is_plain = bool(plan and plan.is_refit and "minutes" not in self._config.given)
            if plan is None:
                self._choose()
            elif plan.is_refit:
                self._refit(plan)
            if plan and not is_plain and (self._trains or not plan.is_refit):
                self._complete(plan)
            assert self.best
            planner.forget()
            if only_solves and not is_plain:
                return self.best
            tuned = fine_tuning.improve(self.best, self._config, self._folder, self._budget)
            if tuned is self.best and self._trains and not is_plain:
                tuned = self._tuned_blocks(tuned)
        self.best = tuned
        return tuned
