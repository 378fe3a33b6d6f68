"""Decides a fit's backbone, size and precision, and fetches the weights."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.losses import LOSSES
from polytag.models.backbones.siglip import SigLIP
from polytag.models.heads import DEFAULT_FITTED_HEAD, exemplars, kernel
from polytag.models.heads.base import HEAD, is_fitted
from polytag.models.heads.examples import NameVectors
from polytag.settings.config import Config
from polytag.support.arrays import Arrays
from polytag.support.console import log, quietly
from polytag.support.errors import UserError
from polytag.tagger.fit import choice as ladder
from polytag.tagger.fit.budget import Budget
from polytag.tagger.fit.choice import Candidate, Workload
from polytag.tagger.fit.class_names import TOKENIZER, TextEncoder
from polytag.tagger.fit.labels import TrainingData
from polytag.tagger.fit.machine import measure_machine
from polytag.tagger.model import hub
from polytag.tagger.model.derived import read_model
from polytag.tagger.model.description import Classes
from polytag.tagger.model.folder import Choice, TaggerFolder
from polytag.tagger.model.loading import load_pretrained, parts_of
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.cluster import Cluster
from polytag.training.engines import choose_engine
from polytag.training.engines.devices import Devices, set_up_devices
from polytag.training.engines.failures import explained_failures
from polytag.training.weights_file import read_weights


def _on_hub(part: str) -> bool:
    return hub.is_hub_name(part) and not Path(part).exists()


def _is_at_hand(source: str) -> bool:
    return all(hub.is_cached(part) or not _on_hub(part) for part in parts_of(source))


def backbone_only(weights: Arrays) -> Arrays:
    return {n: value for n, value in exemplars.without(weights).items() if not n.startswith(HEAD)}


@dataclass(frozen=True)
class Plan:
    choice: Choice
    model: TrainedModel  # It has the pretrained backbone's weights, and none for its head.
    names: NameVectors | None
    devices: Devices
    is_refit: bool = False  # The folder's model has made the same choice.
    own_backbone: Path | None = None  # The folder's file of it, if the weights are from there.
    missing_tags: np.ndarray | None = None  # As in `Examples`.
    caches: list[Path] = field(default_factory=list)  # Those that have the features of this fit.


@dataclass
class Planner:
    config: Config
    folder: TaggerFolder
    budget: Budget
    missing_tags: bool = False

    def __post_init__(self) -> None:
        if Cluster.from_environment().workers > 1:
            raise UserError("--recipe=auto runs on one machine; unset TF_CONFIG")
        self._engine, self._is_own = choose_engine(self.config.general()), False
        self.devices = set_up_devices(self.config.general())

    def _fetch(self, source: str) -> str:
        """Downloads what the cache lacks. Returns `source` with revisions and absolute paths."""
        found = []
        for part in parts_of(source):
            if not _on_hub(part):
                found.append(str(Path(part).expanduser().absolute()))
                continue
            if not hub.is_cached(part):
                size = f" ({ladder.MEGABYTES[part]} MB)" if part in ladder.MEGABYTES else ""
                log.info("downloading %s%s from Hugging Face, outside --minutes", part, size)
            with self.budget.paused():
                found.append(hub.pinned(part))
                hub.download_weights(found[-1])
        return "+".join(found)

    def _candidates(self, loaded: TrainedModel | None) -> Sequence[Candidate]:
        config, size = self.config, self.config.image_size
        if loaded and "image_size" in config.given:
            loaded.backbone.check_size(size)
            return [Candidate(config.pretrain_ckpt, loaded.backbone, size)]
        if loaded:
            return ladder.sizes_of(config.pretrain_ckpt, loaded.backbone, loaded.config.image_size)
        if "image_size" not in config.given:
            return ladder.LADDER
        able = {c.source: c for c in reversed(ladder.LADDER) if not size % c.backbone.size_step}
        if not able:
            raise UserError(f"--image_size={size} must be a multiple of 14 or 16, or left unset")
        return [dataclasses.replace(each, image_size=size) for each in reversed(able.values())]

    def _workload(self, split: Split, other_images: int) -> Workload:
        given = "precision" in self.config.given
        precisions = [self.config.precision] if given else ["float32", "bfloat16"]
        machine = measure_machine(self.devices, split, precisions)
        log.info(
            "measured on %s: %.0f billion multiply-adds a second in %s",
            *(self.devices, machine.network_rate / 1e9, machine.precision),
        )
        sizes = len(split), other_images, split.class_num
        return Workload(machine, *sizes, split.manifest.named, self.missing_tags)

    def _choose(self, split: Split, other_images: int) -> tuple[Choice, TrainedModel]:
        config, work = self.config, self._workload(split, other_images)
        loaded = (
            load_pretrained(self._fetch(config.pretrain_ckpt)) if config.pretrain_ckpt else None
        )
        candidates = self._candidates(loaded)
        only = "you chose it with --pretrain_ckpt" if loaded else "no other takes that --image_size"
        best, why = ladder.choose(candidates, work, self.budget.left, only)
        log.info("chose %s: %s", best, why)
        try:
            source = self._fetch(best.source)
        except hub.HubError as error:
            if not (cached := [each for each in candidates if _is_at_hand(each.source)]):
                raise
            log.warning("%s", str(error).partition("\n")[0])
            best, why = ladder.choose(cached, work, self.budget.left, "there is no other")
            source, why = self._fetch(best.source), f"of the cached weights, {why}"
            log.info("chose %s instead: %s", best, why)
        model = loaded or load_pretrained(source)
        rounds = bool(best.backbone.multiply_adds(best.image_size)) or "precision" in config.given
        return Choice(
            source=source,
            image_size=best.image_size,
            resize=config.resize if "resize" in config.given else "squash",
            precision=work.machine.precision if rounds else "float32",
            minutes=config.minutes,
            why=why,
            seconds_per_image=work.per_image(best),
            solving_seconds=work.solving(best, len(split)),
            shrink=config.shrink,
        ), model

    def _is_overruled(self, earlier: Choice) -> bool:
        given = self.config.explicit()
        if any(given.get(n, v) != v for n, v in vars(earlier).items() if n != "minutes"):
            return True
        if not (asked := given.get("pretrain_ckpt")):
            return False
        unpinned = "+".join(part.partition("@")[0] for part in parts_of(earlier.source))
        return asked != unpinned and self._fetch(asked) != earlier.source

    def _backbone(self, split: Split, other_images: int) -> tuple[Choice, TrainedModel, bool]:
        """Returns the choice, its pretrained model, and whether the folder's model has made it."""
        earlier = self.folder.earlier_choice(self.config.minutes)
        if earlier is None or self._is_overruled(earlier):
            choice, model = self._choose(split, other_images)
            self.folder.write_plan(choice)
            return choice, model, False
        log.info(
            "keeping this folder's choice of %s at %d px; a new --model_dir chooses again",
            *(earlier.source, earlier.image_size),
        )
        fit = self.folder.read_fit()
        refits = fit is not None and fit["choice"] == vars(earlier)
        if fit and refits and not fit.get("fine_tuned"):
            # The source may be gone by now. It is needed only if the folder's own copy is damaged.
            try:
                with quietly():
                    model, self._is_own = read_model(self.folder, "last"), True
                return earlier, model, True
            except UserError as error:
                cause = str(error).partition("; ")[0]
                log.warning("%s; the backbone is taken from its source instead", cause)
        return earlier, load_pretrained(self._fetch(earlier.source)), refits

    def _model(
        self, choice: Choice, pretrained: TrainedModel, classes: Classes, **network: Any
    ) -> TrainedModel:
        config = dataclasses.replace(
            self.config,
            recipe="auto",
            architecture=pretrained.config.architecture,
            pos_weight=1.0,
            class_num=len(classes.names),
            pretrain_ckpt=choice.source,
            image_size=choice.image_size,
            resize=choice.resize,
            shrink=choice.shrink,
            exemplars=False,
            **network,
        )
        weights = backbone_only(pretrained.weights)
        return TrainedModel(pretrained.backbone, config, classes, weights, self._engine, step=0)

    def plan(self, data: TrainingData) -> Plan:
        listed, config = data.images.manifest, self.config
        others = sum(map(len, data.held_out.values()))
        single = (
            LOSSES.load(config.loss).single_label if "loss" in config.given else listed.single_label
        )
        if single and listed.most_tags > 1:
            raise UserError(f"--loss takes one label per image, but one has {listed.most_tags}")
        with explained_failures(config.model_dir, [data.images]):
            choice, pretrained, is_refit = self._backbone(data.images, others)
        head = config.head if is_fitted(config.head) else DEFAULT_FITTED_HEAD
        loss = "softmax" if single else "bce"
        classes = Classes.of(listed)
        classes.one_of = [] if single else classes.one_of
        model = self._model(choice, pretrained, classes, head=head, loss=loss)
        model.pixel_range = listed.pixel_range
        reads = listed.named and isinstance(model.backbone, SigLIP)
        names = self._own_names(listed.classes) if reads and is_refit else None
        names = names or (self._name_vectors(choice, listed.classes) if reads else None)
        is_shared = self._is_own and self.folder.backbone.exists()
        own = self.folder.backbone if is_shared else None
        may_lack = ~classes.structure().grouped(len(classes.names))
        if self.missing_tags and (single or not may_lack.any()):
            log.info("--missing_tags changes nothing, since a listed tag rules out the others here")
        lacking = may_lack if self.missing_tags and not single and may_lack.any() else None
        return Plan(choice, model, names, self.devices, is_refit, own, lacking)

    def _own_names(self, names: Sequence[str]) -> NameVectors | None:
        """Returns the folder's vectors of these names if it has all. That spares the text tower."""
        try:
            known = self.folder.read_description()["classes"]["names"]
            weights, places = read_weights(self.folder.name_vectors), dict(zip(known, count()))
            columns = weights[kernel.NAME_KERNEL][:, [places[name] for name in names]]
        except (UserError, OSError, LookupError):
            return None
        return NameVectors(columns, float(weights[kernel.NAME_BIAS][0]))

    def for_names_alone(self, classes: Classes) -> Plan:
        config, why = self.config, "it has a text tower, and there are only names"
        model = load_pretrained(
            source := self._fetch(config.pretrain_ckpt or ladder.FOR_NAMES_ALONE.source)
        )
        if not isinstance(model.backbone, SigLIP):
            raise UserError(f"{source} has no text tower, which names alone need; take a SigLIP")
        shape = config.with_defaults(image_size=model.config.image_size, resize="squash")
        model.backbone.check_size(shape.image_size)
        log.info("chose %s: %s", Candidate(source, model.backbone, shape.image_size), why)
        size, resize = shape.image_size, shape.resize
        choice = Choice(source, size, resize, "float32", config.minutes, why, 0, 0, config.shrink)
        model = self._model(choice, model, classes, head=DEFAULT_FITTED_HEAD, loss="bce")
        return Plan(choice, model, self._name_vectors(choice, classes.names), self.devices)

    def _name_vectors(self, choice: Choice, names: Sequence[str]) -> NameVectors | None:
        """Returns None unless the weights come with a text tower's tokenizer."""
        if _on_hub(first := parts_of(choice.source)[0]):
            with self.budget.paused():
                try:
                    hub.download(first, TOKENIZER)
                except hub.HubError as error:
                    log.warning("%s", str(error).partition("\n")[0])
                weights = hub.download_weights(first)
        else:
            weights = Path(first, hub.WEIGHTS) if Path(first).is_dir() else Path(first)
        if not weights.with_name(TOKENIZER).exists():
            log.warning("class names are not used: %s comes without %s", first, TOKENIZER)
            return None
        return TextEncoder(weights).of_names(names, self.devices)
