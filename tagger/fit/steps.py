"""The steps of a fit, in order: choose, compute features, solve, perhaps fine-tune, and write."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polytag.data_processing.images.pixel_range import PixelRange
from polytag.data_processing.records.fingerprints import shared
from polytag.data_processing.records.split import Split
from polytag.data_processing.records.statistics import warn_of_other_ranges, warn_of_overlap
from polytag.losses import LOSSES
from polytag.models.backbones.siglip import SigLIP
from polytag.models.heads import kernel
from polytag.models.heads.base import HEAD
from polytag.settings.config import Config
from polytag.support.arrays import Arrays
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.tagger.fit.budget import Budget, in_words
from polytag.tagger.fit.class_names import NameVectors
from polytag.tagger.fit.fine_tuning import FineTuned, affordable_epochs, fine_tune
from polytag.tagger.fit.head import fit_head, from_names
from polytag.tagger.fit.labels import Labelled, read_labelled
from polytag.tagger.fit.planning import Planner
from polytag.tagger.fit.regression import Problem
from polytag.tagger.fit.results import OutOfSample
from polytag.tagger.fit.saving import Fitted, save, save_from_names
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.model.fit_folder import Choice, FitFolder
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.trained_model import Classes, TrainedModel
from polytag.training.cluster import Cluster
from polytag.training.engines import choose_engine
from polytag.training.engines.devices import set_up_devices
from polytag.training.engines.failures import explained_failures


class _Data(NamedTuple):
    split: Split
    labelled: Labelled
    names: NameVectors | None


def _backbone_only(weights: Arrays) -> Arrays:
    return {n: value for n, value in weights.items() if not n.startswith((HEAD, "exemplars/"))}


@dataclass
class Fit:
    """The caller holds `folder`."""

    config: Config
    folder: FitFolder
    budget: Budget

    def __post_init__(self) -> None:
        if Cluster.from_environment().workers > 1:
            raise UserError("--recipe=auto runs on one machine; unset TF_CONFIG")
        derived = TaggerFolder(self.folder.path)
        derived.claim(derived.metrics, derived.thresholds)
        self._engine = choose_engine(self.config.general())
        self._devices = set_up_devices(self.config.general())
        self._planner = Planner(self.config, self.folder, self._devices, self.budget)

    def _model(
        self, choice: Choice, pretrained: TrainedModel, classes: Classes, single_label: bool
    ) -> TrainedModel:
        """The backbone, with no head yet."""
        config = dataclasses.replace(
            self.config,
            recipe="auto",
            architecture=pretrained.config.architecture,
            head="kernel",
            loss="softmax" if single_label else "bce",
            pos_weight=1.0,
            class_num=len(classes.names),
            pretrain_ckpt=choice.source,
            image_size=choice.image_size,
            resize=choice.resize,
            shrink=choice.shrink,
            exemplars=False,
        )
        weights = _backbone_only(pretrained.weights)
        return TrainedModel(pretrained.backbone, config, classes, weights, self._engine, step=0)

    def from_names(self, classes: Classes, pixel_range: PixelRange | None) -> None:
        choice, pretrained = self._planner.for_names_alone()
        if not (names := self._planner.name_vectors(choice, classes.names)):
            raise UserError("a model from names alone needs SigLIP's tokenizer")
        model = self._model(choice, pretrained, classes, single_label=False)
        model.weights |= from_names(names)
        model.pixel_range = pixel_range
        save_from_names(self.folder, model, choice)

    def _solved(
        self, model: TrainedModel, data: _Data, means: np.ndarray, judged: np.ndarray
    ) -> Fitted:
        problem, single = Problem(means, data.labelled), model.loss.single_label
        head = fit_head(problem, data.names, judged, single)
        whole = dataclasses.replace(model, weights=model.weights | head.weights)
        return Fitted(whole, OutOfSample(head, data.split, judged, model.model_fn.softmax_scores))

    def _frozen(self, model: TrainedModel, choice: Choice, data: _Data) -> tuple[Fitted, _Data]:
        """On as many images as the time allows."""
        frozen = FrozenFeatures(model, self._devices, choice.precision)

        def announce(missing: int) -> None:
            seconds = missing * choice.seconds_per_image + choice.solving_seconds
            log.info("about %s to go", in_words(min(seconds, max(self.budget.left, 0))))

        means, done = frozen.of(data.split, self.budget.deadline(choice.solving_seconds), announce)
        if not done.all():
            rest = (~done).sum() * choice.seconds_per_image
            log.warning(
                "the time is up, so the model learns from %d of the %d images. Run the command "
                "again to add more; all of them take about %s more",
                *(done.sum(), len(done), in_words(rest)),
            )
            rows = np.flatnonzero(done)
            data = _Data(data.split.subset(rows), data.labelled.take(rows), data.names)
            means = frozen.of(data.split)[0]
        positives, known = (counts.tolist() for counts in data.labelled.counts())
        model.classes = dataclasses.replace(model.classes, positives=positives, known=known)
        return self._solved(model, data, frozen.pooled(means), np.arange(len(means))), data

    def _fine_tuned(self, choice: Choice, data: _Data, refits: bool) -> FineTuned | None:
        if refits:  # It stays quick, and keeps the backbone that it has.
            seen = self.folder.read_fine_tuned_on()
            return None if seen is None else FineTuned(self.folder.load_weights().tensors, seen)
        epochs, why = affordable_epochs(choice, len(data.split), self.budget)
        if self.config.head == "kernel":
            epochs, why = 0, "--head=kernel asks for none"
        log.info("%s: %s", "fine-tuning" if epochs else "no fine-tuning", why)
        if not epochs:
            return None
        work, units = self.folder.work / "fine-tuning", data.labelled.units
        try:
            return fine_tune(self.config, choice, data.split, units, work, epochs, self.budget)
        except UserError as error:
            log.warning("fine-tuning failed, so the backbone stays as it is: %s", error)
            return None

    def _better(self, frozen: Fitted, tuned: FineTuned, choice: Choice, data: _Data) -> Fitted:
        """Judged by the images that fine-tuning did not see, nor any of their unit."""
        units, seen = data.labelled.units, shared(data.split.fingerprints(), tuned.seen)
        if not len(judged := np.flatnonzero(~shared(units, units[seen]))):
            log.warning("no image is left to judge the fine-tuned backbone, so it is not used")
            return frozen
        model = dataclasses.replace(frozen.model, weights=_backbone_only(tuned.weights), choices={})
        features = FrozenFeatures(model, self._devices, choice.precision)
        other = self._solved(model, data, features.pooled(features.of(data.split)[0]), judged)
        before = dataclasses.replace(frozen.scores, rows=judged).mean_average_precision()
        after = other.scores.mean_average_precision()
        log.info(
            "on %d held-out images: mAP %.4f frozen, %.4f fine-tuned; the %s backbone is used",
            *(len(judged), before, after, "fine-tuned" if after > before else "frozen"),
        )
        return other._replace(seen=tuned.seen, frozen=frozen.scores) if after > before else frozen

    def from_records(self, split: Split, held_out: Mapping[str, Split]) -> None:
        listed, config = split.manifest, self.config
        single = (
            LOSSES.load(config.loss).single_label if "loss" in config.given else listed.single_label
        )
        _check(split, single)
        warn_of_overlap(split, held_out)
        warn_of_other_ranges(listed.pixel_range, held_out)
        with explained_failures(config.model_dir, [split, *held_out.values()]):
            labelled = read_labelled(split)
            choice, pretrained, refits = self._planner.plan(split, sum(map(len, held_out.values())))
            classes = Classes.of(listed)
            model = self._model(choice, pretrained, classes, single)
            model.pixel_range = listed.pixel_range
            reads = listed.named and isinstance(model.backbone, SigLIP)
            names = self._planner.name_vectors(choice, classes.names) if reads else None
            best, data = self._frozen(model, choice, _Data(split, labelled, names))
            if tuned := self._fine_tuned(choice, data, refits):
                best = self._better(best, tuned, choice, data)
            _log_head(best, classes.names)
            save(self.folder, best, choice, held_out, self._devices)
        log.info("took %s of %s", in_words(self.budget.used), in_words(self.budget.seconds))


def _check(split: Split, single_label: bool) -> None:
    if not any(split.manifest.positives):
        raise UserError("no training image has a positive label")
    if single_label and (most := split.manifest.most_tags) > 1:
        raise UserError(f"--loss takes one label per image here, but an image has {most}")


def _log_head(fitted: Fitted, names: Sequence[str]) -> None:
    weights, images = fitted.model.weights, len(fitted.scores.split)
    points, ridge = len(weights[kernel.POINTS]), fitted.scores.fit.solution.ridge
    through = "" if points == images else f" through {points} landmarks"
    weight = weights.get(kernel.NAME_WEIGHT)
    log.info(
        "kernel regression on %d images%s, with ridge %g%s",
        *(images, through, ridge, "" if weight is None else f"; names weigh {weight.mean():.2f}"),
    )
    unseen = [
        n for n, count in zip(names, fitted.model.classes.positives, strict=True) if not count
    ]
    if unseen:
        fate = "are never given" if weight is None else "are scored by their names alone"
        log.info("%d tags, such as %r, have no photo and %s", len(unseen), unseen[0], fate)
