"""Decides a fit's backbone, size and precision, and fetches the weights."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.losses import LOSSES
from polytag.models.backbones.siglip import SigLIP
from polytag.models.heads import DEFAULT_FITTED_HEAD, NAMES_HEAD, exemplars, kernel
from polytag.models.heads.base import HEAD, is_fitted
from polytag.models.heads.examples import NameVectors
from polytag.settings.config import Config
from polytag.support.arrays import Arrays
from polytag.support.console import log, quietly
from polytag.support.errors import UserError
from polytag.support.machine_limits import memory
from polytag.tagger.fit import choice as ladder
from polytag.tagger.fit.budget import Budget
from polytag.tagger.fit.choice import Candidate, Workload
from polytag.tagger.fit.class_names import TOKENIZERS, TextEncoder
from polytag.tagger.fit.labels import TrainingData
from polytag.tagger.fit.machine import Machine, measure_machine
from polytag.tagger.inference.frozen_features import INT8, FrozenFeatures, Sharing
from polytag.tagger.model import hub
from polytag.tagger.model.derived import read_model
from polytag.tagger.model.description import Classes
from polytag.tagger.model.folder import UNFINISHED, Choice, TaggerFolder
from polytag.tagger.model.loading import load_pretrained, parts_of
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.engines import choose_engine
from polytag.training.engines.devices import Devices
from polytag.training.engines.failures import explained_failures
from polytag.training.team import Team
from polytag.training.weights_file import read_weights


def _is_at_hand(source: str) -> bool:
    return all(hub.is_cached(part) or not hub.is_hub_name(part) for part in parts_of(source))


def _tokenizer_beside(weights: Path) -> Path | None:
    return next(filter(Path.exists, map(weights.with_name, TOKENIZERS)), None)


def backbone_only(weights: Arrays) -> Arrays:
    return {n: value for n, value in exemplars.without(weights).items() if not n.startswith(HEAD)}


def without_backbone(weights: Arrays) -> Arrays:
    return {name: value for name, value in weights.items() if name.startswith(HEAD)}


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
    own_head: Arrays = field(default_factory=dict)  # The weights of the folder's, on a refit.
    sharing: Sharing = field(default_factory=Sharing)

    @functools.cached_property
    def frozen(self) -> FrozenFeatures:
        return FrozenFeatures(self.model, self.devices, self.choice.precision, self.sharing)


@dataclass
class Planner:
    config: Config
    folder: TaggerFolder
    budget: Budget
    missing_tags: bool = False
    team: Team | None = None

    def __post_init__(self) -> None:
        team = self.team or Team(self.config.general())
        lacking = ["a fit across machines"] if team.workers > 1 else []
        self._engine = choose_engine(self.config.general(), lacking=lacking)
        self._loaded: dict[str, tuple[str, TrainedModel]] = {}
        with self.budget.paused():
            self.devices = team.join()
        writes = team.workers > 1 or self.config.task_count > 1
        self._sharing = Sharing(self.folder.shared_features.absolute(), writes, team)

    def _fetch(self, source: str) -> str:
        """Downloads what the cache lacks. Returns `source` with revisions and absolute paths."""
        found = []
        for part in parts_of(source):
            if not hub.is_hub_name(part):
                found.append(str(Path(part).expanduser().absolute()))
                continue
            if not hub.is_cached(part):
                size = f" ({ladder.MEGABYTES[part]} MB)" if part in ladder.MEGABYTES else ""
                log.info("downloading %s%s from Hugging Face, outside --minutes", part, size)
            with self.budget.paused():
                found.append(hub.pinned(part))
                hub.download_weights(found[-1])
        return "+".join(found)

    def pretrained(self, source: str) -> tuple[str, TrainedModel]:
        """Returns what `_fetch` does, and the model. Each is loaded once."""
        if source not in self._loaded:
            self._loaded[source] = (pinned := self._fetch(source)), load_pretrained(pinned)
        return self._loaded[source]

    def can_load(self, source: str) -> bool:
        try:
            return bool(self.pretrained(source))
        except hub.HubError:
            return False

    def forget(self, *kept: str) -> None:
        """Frees the weights of all other sources."""
        self._loaded = {source: each for source, each in self._loaded.items() if source in kept}
        gc.collect()

    def candidates(self) -> Sequence[Candidate]:
        """Returns those that the flags and the memory allow, in the order of `LADDER`."""
        config, size = self.config, self.config.image_size
        loaded = self.pretrained(config.pretrain_ckpt)[1] if config.pretrain_ckpt else None
        if loaded and "image_size" in config.given:
            loaded.backbone.check_size(size)
            return [Candidate(config.pretrain_ckpt, loaded.backbone, size)]
        if loaded:
            return ladder.sizes_of(config.pretrain_ckpt, loaded.backbone, loaded.config.image_size)
        offered = ladder.within_memory(memory())
        if "image_size" not in config.given:
            return offered
        able = {c.source: c for c in reversed(offered) if not size % c.backbone.size_step}
        if not able:
            raise UserError(f"--image_size={size} must be a multiple of 14 or 16, or left unset")
        return [dataclasses.replace(each, image_size=size) for each in reversed(able.values())]

    @property
    def head(self) -> str:
        return self.config.head if is_fitted(self.config.head) else DEFAULT_FITTED_HEAD

    def measure(self, split: Split) -> Machine:
        precisions = ["float32", "bfloat16", *[INT8] * (not self.devices.gpus)]
        if "precision" in self.config.given:
            precisions = [self.config.precision]
        with explained_failures(self.config.model_dir, [split]):
            machine = measure_machine(self.devices, split, precisions)
        log.info(
            "measured on %s: %.0f billion multiply-adds a second in %s",
            *(self.devices, machine.network_rate / 1e9, machine.precision),
        )
        return machine

    def workload(self, data: TrainingData, trains_heads: bool) -> Workload:
        split = data.images
        sizes = len(split), sum(map(len, data.held_out.values())), split.class_num
        kind = split.manifest.named, self.missing_tags, trains_heads
        return Workload(self.measure(split), *sizes, *kind, self._sharing.workers)

    def untried(self, work: Workload, preferred: str = "") -> tuple[Candidate, str]:
        """Returns the candidate to take without a trial, which can be loaded, and the reason.

        It is of the `preferred` source, if the flags, the memory and the hub allow that.
        """
        candidates, only = self.candidates(), "no other takes that --image_size"
        only = "you chose it with --pretrain_ckpt" if self.config.pretrain_ckpt else only
        offered = [each for each in candidates if each.source == preferred] or candidates
        best, why = ladder.choose(offered, work, self.budget.left, only)
        log.info("chose %s: %s", best, why)
        try:
            self.pretrained(best.source)
        except hub.HubError as error:
            if not (cached := [each for each in candidates if _is_at_hand(each.source)]):
                raise
            log.warning("%s", str(error).partition("\n")[0])
            best, why = ladder.choose(cached, work, self.budget.left, "there is no other")
            log.info("chose %s instead: %s", best, why := f"of the cached weights, {why}")
        return best, why

    def choice_for(self, candidate: Candidate, why: str, work: Workload) -> Choice:
        config, source = self.config, self.pretrained(candidate.source)[0]
        rounds = (
            bool(candidate.backbone.multiply_adds(candidate.image_size))
            or "precision" in config.given
        )
        self._check_precision(candidate)
        return Choice(
            source=source,
            image_size=candidate.image_size,
            resize=config.resize if "resize" in config.given else "squash",
            precision=work.precision(candidate) if rounds else "float32",
            minutes=config.minutes,
            why=why,
            seconds_per_image=work.per_image(candidate),
            solving_seconds=work.solving(candidate, work.images),
            shrink=config.shrink,
        )

    def plan_for(self, candidate: Candidate, why: str, work: Workload, data: TrainingData) -> Plan:
        choice = self.choice_for(candidate, why, work)
        return self._plan(choice, self.pretrained(candidate.source)[1], data)

    def _check_precision(self, candidate: Candidate) -> None:
        if self.config.precision == INT8 and not candidate.backbone.has_integer_blocks:
            raise UserError(
                f"--precision=int8 is not built for the {candidate.backbone}; leave it unset"
            )

    def as_given(self) -> Plan:
        """Returns a plan that serves only for features, by flags that leave nothing to choose."""
        config, (candidate,) = self.config.with_defaults(resize="squash"), self.candidates()
        self._check_precision(candidate)
        source, pretrained = self.pretrained(candidate.source)
        shape = config.image_size, config.resize, config.precision
        choice = Choice(source, *shape, config.minutes, "", 0, 0, config.shrink)
        return self.for_features(choice, pretrained)

    def for_features(self, choice: Choice, pretrained: TrainedModel) -> Plan:
        """Returns a plan without classes."""
        model = self._model(choice, pretrained, Classes.unnamed(1), head=self.head)
        return Plan(choice, model, None, self.devices, sharing=self._sharing)

    def own_model(self, choice: Choice) -> TrainedModel | None:
        """Returns the folder's model, if its backbone is the one of this choice, and unchanged.

        The source may be gone by now. It is needed only if the folder's own copy is damaged.
        """
        fit = self.folder.read_fit()
        if not fit or fit["choice"] != vars(choice) or UNFINISHED in fit or fit.get("fine_tuned"):
            return None
        try:
            with quietly():
                return read_model(self.folder, "last")
        except UserError as error:
            cause = str(error).partition("; ")[0]
            log.warning("%s; the backbone is taken from its source instead", cause)
            return None

    def is_overruled(self, earlier: Choice) -> bool:
        given = self.config.explicit()
        if any(given.get(n, v) != v for n, v in vars(earlier).items() if n != "minutes"):
            return True
        if not (asked := given.get("pretrain_ckpt")):
            return False
        unpinned = "+".join(part.partition("@")[0] for part in parts_of(earlier.source))
        return asked != unpinned and self._fetch(asked) != earlier.source

    def remembered_plan(self, data: TrainingData) -> Plan | None:
        """Returns that of the folder's model or unfinished run, unless a flag overrules it."""
        earlier = self.folder.earlier_choice(self.config.minutes)
        if earlier is None or self.is_overruled(earlier):
            return None
        log.info(
            "keeping this folder's choice of %s at %d px; a new --model_dir chooses again",
            *(earlier.source, earlier.image_size),
        )
        if model := self.own_model(earlier):
            own = self.folder.backbone if self.folder.backbone.exists() else None
            plan = self._plan(earlier, model, data, is_refit=True)
            return dataclasses.replace(
                plan, own_backbone=own, own_head=without_backbone(model.weights)
            )
        fit = self.folder.read_fit()
        refits = fit is not None and fit["choice"] == vars(earlier) and UNFINISHED not in fit
        return self._plan(earlier, self.pretrained(earlier.source)[1], data, refits)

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

    def is_single_label(self, data: TrainingData) -> bool:
        listed, config = data.images.manifest, self.config
        single = (
            LOSSES.load(config.loss).single_label if "loss" in config.given else listed.single_label
        )
        if single and listed.most_tags > 1:
            raise UserError(f"--loss takes one label per image, but one has {listed.most_tags}")
        return single

    def _plan(
        self, choice: Choice, pretrained: TrainedModel, data: TrainingData, is_refit: bool = False
    ) -> Plan:
        listed, single = data.images.manifest, self.is_single_label(data)
        loss = "softmax" if single else "bce"
        classes = Classes.of(listed)
        classes.one_of = [] if single else classes.one_of
        model = self._model(choice, pretrained, classes, head=self.head, loss=loss)
        model.pixel_range = listed.pixel_range
        reads = listed.named and isinstance(model.backbone, SigLIP)
        names = self._own_names(listed.classes) if reads and is_refit else None
        names = names or (self._name_vectors(choice, listed.classes) if reads else None)
        may_lack = ~classes.structure().grouped(len(classes.names))
        if self.missing_tags and (single or not may_lack.any()):
            log.info("--missing_tags changes nothing, since a listed tag rules out the others here")
        lacking = may_lack if self.missing_tags and not single and may_lack.any() else None
        options: dict[str, Any] = {"missing_tags": lacking, "sharing": self._sharing}
        return Plan(choice, model, names, self.devices, is_refit, **options)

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
        model = self._model(choice, model, classes, head=NAMES_HEAD, loss="bce")
        return Plan(choice, model, self._name_vectors(choice, classes.names), self.devices)

    def _name_vectors(self, choice: Choice, names: Sequence[str]) -> NameVectors | None:
        encoder = self.text_encoder(choice)
        return encoder.of_names(names, self.devices) if encoder else None

    def text_encoder(self, choice: Choice) -> TextEncoder | None:
        """Returns None unless the weights come with a text tower's tokenizer."""
        if hub.is_hub_name(first := parts_of(choice.source)[0]):
            with self.budget.paused():
                weights = hub.download_weights(first)
                for name in () if _tokenizer_beside(weights) else TOKENIZERS:
                    with contextlib.suppress(hub.HubError):
                        hub.download(first, name)
                        break
        else:
            weights = Path(first, hub.WEIGHTS) if Path(first).is_dir() else Path(first)
        if not (tokenizer := _tokenizer_beside(weights)):
            log.warning(
                "class names are not used: %s comes without %s", first, " or ".join(TOKENIZERS)
            )
            return None
        return TextEncoder(weights, tokenizer)
