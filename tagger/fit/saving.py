"""A fit's last step: a new version in the model folder, with its figures and its report."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np

from polytag.data_processing.records.manifest import FINGERPRINT_TYPE
from polytag.data_processing.records.perceptual_hashes import hash_cache
from polytag.data_processing.records.seen_images import SeenImages
from polytag.data_processing.records.split import Split
from polytag.evaluation.estimate import CHOSEN, FEWEST_GROUPS, Estimate
from polytag.evaluation.familiarity import fit_familiarity
from polytag.evaluation.figures import FIT, PRIOR, SETTINGS, THRESHOLDS, Figures
from polytag.evaluation.matching import label_batches
from polytag.evaluation.operating_point import Target
from polytag.evaluation.report.page import Report
from polytag.evaluation.report.scored import ScoredSplit
from polytag.models.heads import kernel
from polytag.models.heads.attention import MIX, prefix_of
from polytag.models.heads.base import HEAD
from polytag.settings.commands import ReportOptions
from polytag.support.arrays import digest_of
from polytag.support.cache_bound import claim_rows, trim_cache
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.vector_parts import remove_parts
from polytag.tagger.evaluate.calibration import aim
from polytag.tagger.evaluate.explainer import CachedExplainer
from polytag.tagger.evaluate.measurement import Labelled, evaluate, measure
from polytag.tagger.evaluate.out_of_fold import GROUPS_TYPE, OUT_OF_FOLD, write_logits
from polytag.tagger.evaluate.report import build_report, no_figures
from polytag.tagger.evaluate.tensorflow_scoring import from_means, with_losses
from polytag.tagger.fit.features import Featurized
from polytag.tagger.fit.heads import SolvedHead, scored_rows
from polytag.tagger.fit.model_files import write_model
from polytag.tagger.fit.planning import Plan
from polytag.tagger.fit.remembered import Request
from polytag.tagger.fit.scenes import of_new_scenes
from polytag.tagger.fit.stored_data import write_rejected
from polytag.tagger.fit.summary import FitResult
from polytag.tagger.fit.trained_heads import TAGS, UNSEEN, VOTED_TYPE, TrainedHeads
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.inference.votes import mean_votes
from polytag.tagger.model.derived import write_derived
from polytag.tagger.model.folder import MISSED_TARGET, UNFINISHED, Choice, TaggerFolder
from polytag.tagger.model.keyed_arrays import KEY, write_keyed
from polytag.tagger.model.trained_model import TrainedModel
from polytag.tagger.model.versions import new_version
from polytag.training.engines.failures import explained_failures
from polytag.training.weights_file import write_weights

_MOST_EXPLAINED_ANEW = 16  # Pictures whose heat maps need the backbone, so that a refit is quick.
_MOST_CHOSEN_SHARE = 0.05
_ABOUT = (
    "Each training photo is scored without its own labels; “in-sample” only means that it helped "
    "to choose a few settings"
)


class Version(NamedTuple):
    features: Featurized
    head: SolvedHead
    # A fine-tuned backbone has learned from most images, so only the frozen one's head scores all.
    frozen_head: SolvedHead | None = None
    fine_tuned_on: np.ndarray | None = None  # The content hashes of those images.
    trained: TrainedHeads | None = None  # Whether or not the head has mixed them in.

    @property
    def is_partial(self) -> bool:
        """Says whether only some images have out-of-fold scores from the model as it is."""
        return len(self.head.validation_rows) < len(self.head.labels)

    def mixed_in(self) -> dict[str, list[str]]:
        """Returns the tags of each trained head that is part of the model."""
        tags = self.trained.tags if self.trained else {}
        return {n: own for n, own in tags.items() if prefix_of(n) + MIX in self.head.fit.weights}

    @property
    def estimate(self) -> Estimate | str:
        """Returns what to expect on new photos, or else why that cannot be told."""
        if self.features.data.shares_scenes:
            return f"the photos are shots or frames of fewer than {FEWEST_GROUPS} scenes"
        if self.features.data.chosen_share > _MOST_CHOSEN_SHARE:
            return CHOSEN
        return self.head.estimate


def _whole_model(version: Version) -> TrainedModel:
    (plan, data, examples), head = version.features, version.head
    familiarity = fit_familiarity(examples.features, data.labels.groups)
    summary = {HEAD + n: v for n, v in familiarity.arrays().items()} if familiarity else {}
    chosen = [FIT, THRESHOLDS, PRIOR] if head.chose_prior else [FIT, THRESHOLDS]
    return dataclasses.replace(
        plan.model,
        config=dataclasses.replace(plan.model.config, prior_adjust=head.prior_adjust),
        classes=dataclasses.replace(plan.model.classes, positives=head.positives, known=head.known),
        weights=plan.model.weights | head.fit.weights | summary,
        thresholds=head.thresholds,
        choices=dict.fromkeys(chosen, data.images.sample()),
    )


def _aim(version: Version, model: TrainedModel, target: Target | None) -> dict[str, Any]:
    """Tunes the model's thresholds for the target. Returns what thresholds.json says of that."""
    if not target:
        return {}
    is_unfair = version.features.data.shares_scenes or version.estimate == CHOSEN
    unfair = str(version.estimate) if is_unfair else ""
    has_estimate = isinstance(version.estimate, Estimate)
    figures = Figures(version.head.measurement.metrics())
    notes = aim(model, target, (OUT_OF_FOLD, version.head.table, figures), unfair, has_estimate)
    if MISSED_TARGET in notes:
        log.info("the next fit tries again for %s", target)
    return notes


def _write_arrays(folder: TaggerFolder, version: Version) -> dict[str, str]:
    """Writes what is kept for each image, and returns the arrays' digests."""
    hashes, head = version.features.data.images.fingerprints(), version.head
    kept = scored_rows(np.arange(len(hashes)), len(head.known))
    parts = {folder.out_of_fold: (version.frozen_head or head, kept)}
    seen, digests = np.unique(hashes), {}
    if version.is_partial or version.frozen_head:
        parts[folder.held_out] = head, head.rows
    if version.trained and version.mixed_in():
        voted = version.trained.with_voted(hashes[version.features.examples.votes[0].voted])
        digests[folder.voted.name] = write_keyed(folder.voted, VOTED_TYPE, len(voted), [voted])
        seen = np.union1d(seen, voted[KEY][voted["fold"] != UNSEEN])
    if (tuned := version.fine_tuned_on) is not None:
        seen = np.union1d(seen, tuned)
        path = folder.fine_tuned_on
        digests[path.name] = write_keyed(path, FINGERPRINT_TYPE, len(tuned), [tuned])
    for path, (scorer, rows) in parts.items():
        digests[path.name] = write_logits(path, hashes[rows], len(head.known), scorer.batches(rows))
    if population := head.table.population:
        write_weights(folder.score_counts, arrays := population.arrays(), step=0)
        digests[folder.score_counts.name] = digest_of(arrays)
    groups = np.rec.fromarrays([hashes, head.labels.groups], GROUPS_TYPE)
    digests[folder.groups.name] = write_keyed(folder.groups, GROUPS_TYPE, len(groups), [groups])
    SeenImages.of(seen).write(folder.path, whole=True)
    return digests


def _measured(version: Version, model: TrainedModel) -> dict[str, tuple[Split, Figures]]:
    """Returns the figures of each held-out split, and last those of the out-of-fold scores."""
    (plan, data, _), head, about, measured = version.features, version.head, model.describe(), {}
    for name, whole in data.held_out.items():
        frozen = FrozenFeatures(model, plan.devices, plan.choice.precision, plan.sharing)
        with explained_failures(model.config.model_dir, [whole]):
            votes, means = mean_votes(frozen, whole), frozen.of(whole)[0]
        if len(rows := of_new_scenes(version.features, name, frozen.pooled(means))):
            held = Labelled(name, split := whole.subset(rows))
            labels = label_batches(split, None, split.class_num)
            votes = {voter: each[rows] for voter, each in votes.items()}
            batches = with_losses(
                model, from_means(model, means[rows], frozen.widths, labels, votes)
            )
            found = measure(batches, about.offsets, None, about.structure)
            found.evaluator.table.lacks_tags(head.listed and head.listed.value)
            measured[name] = split, evaluate(found, about, model.choices, held)
    # Out of fold, the images have chosen only the head's settings, and not its weights.
    weights = FIT if data.shares_scenes else SETTINGS
    chosen = {weights if c == FIT else c: f"split {OUT_OF_FOLD}" for c in model.choices}
    own = Labelled(OUT_OF_FOLD, data.images, groups=head.labels.groups[head.rows])
    return measured | {OUT_OF_FOLD: (data.images, evaluate(head.measurement, about, chosen, own))}


def _report(
    folder: TaggerFolder, version: Version, model: TrainedModel, figures: Figures
) -> Report:
    (plan, data, _), about = version.features, model.describe()
    parts = {OUT_OF_FOLD: (version.head, version.head.rows)}
    if version.is_partial or version.frozen_head:
        parts["train"] = (
            version.frozen_head or version.head,
            scored_rows(np.arange(len(data.images)), len(about.classes.names)),
        )
    scored = [
        ScoredSplit(name, data.images.subset(rows), None, about.structure).filled(
            head.batches(rows)
        )
        for name, (head, rows) in parts.items()
    ]
    scored[0].table.listed_shares = version.head.table.listed_shares
    scored[0].table.population = version.head.table.population
    report = build_report(folder, about, figures, scored, _ABOUT, ReportOptions(), not scored[1:])
    report.earlier_page, report.training = folder.report, scored[-1].name
    report.explainer = CachedExplainer(model, plan.frozen, _MOST_EXPLAINED_ANEW)
    report.shows_figures = isinstance(expected := version.estimate, Estimate)
    report.remark = f"Expect {expected}." if report.shows_figures else no_figures(str(expected))
    if isinstance(expected, Estimate) and expected.sets > 1:
        photos = f"{len(version.head.rows):,}" if version.head.table.population else "all"
        report.remark += f" The figures below are for {photos} photos at once, where mAP is lower."
    return report


def _log_head(head: SolvedHead, model: TrainedModel) -> None:
    facts = (f"{name.replace('_', ' ')} {value:.5g}" for name, value in head.fit.facts.items())
    log.info("head: %s", ", ".join([model.config.head, *facts]))
    if head.listed:
        log.info("the labels list about %.0f %% of the true tags", 100 * head.listed.value)
    elif share := head.seems_to_lack_tags():
        log.warning(
            "even of the model's surest tags, only %.0f %% are in the labels. If people tagged "
            "only some of what is there, add --missing_tags",
            100 * share.value,
        )
    if unseen := [name for at, name in enumerate(model.classes.names) if not head.positives[at]]:
        fate = "are scored by their names alone" if head.fit.uses_names else "are never given"
        log.info("%d tags, such as %r, have no photo and %s", len(unseen), unseen[0], fate)


def _keep_features(version: Version, folder: TaggerFolder) -> None:
    """Tells the cache what the next refit will need, and trims it."""
    splits = [version.features.data.images, *version.features.data.held_out.values()]
    used = dict.fromkeys(
        version.features.plan.caches, np.concatenate([s.feature_keys() for s in splits])
    )
    used[hash_cache().path] = np.concatenate([split.fingerprints() for split in splits])
    claim_rows(folder.fit, used)
    remove_parts(folder.shared_features, but={path.stem for path in used})
    trim_cache(sparing=folder.fit)


def _changes(request: Request, folder: TaggerFolder, choice: Choice) -> list[str]:
    earlier = (folder.read_fit() or {"choice": {}})["choice"]
    if all(earlier.get(name) == getattr(choice, name) for name in ("source", "image_size")):
        return request.changed
    return [
        *request.changed,
        f"{re.sub(r'@[0-9a-f]+', '', choice.source)} at {choice.image_size} px",
    ]


def save_version(
    version: Version, folder: TaggerFolder, request: Request, unfinished: str = ""
) -> FitResult:
    """Puts it in the place of the folder's model, which stays as an earlier version.

    After Ctrl-C, `unfinished` says what the next run is to go on with.
    """
    (plan, data, _), head, model = version.features, version.head, _whole_model(version)
    _log_head(head, model)
    notes = _aim(version, model, request.target)
    about, measured = model.describe(), _measured(version, model)
    figures = {name: found for name, (_, found) in measured.items()}
    report = _report(folder, version, model, figures[OUT_OF_FOLD])
    facts: dict[str, object] = {
        "images": len(data.images),
        **head.fit.facts,
        "fine_tuned": bool(version.frozen_head),
    }
    facts |= {TAGS: tags} if (tags := version.mixed_in()) else {}
    facts |= {UNFINISHED: unfinished} if unfinished else {}
    facts |= {"listed_share": head.listed.value} if head.listed else {}
    if isinstance(expected := version.estimate, Estimate):
        facts["estimate"] = expected._asdict()
    else:
        facts |= {"estimate": None, "no_estimate": expected, "shares_scenes": data.shares_scenes}
        del measured[OUT_OF_FOLD]
    with new_version(folder, _changes(request, folder, plan.choice), request.memory) as new:
        write_model(new, model, plan, data.images)
        if request.rejected:
            write_rejected(new.rejected, request.rejected)
        write_derived(new, model, tuned_on=OUT_OF_FOLD, threshold_notes=notes, measured=measured)
        digests = {new.last.name: model.digest()} | _write_arrays(new, version)
        new.write_fit(plan.choice, facts | {"digests": digests})
        report.write_page(new.report, new.suspects.name)
        report.write_suspects(new.suspects)
    _keep_features(version, folder)
    weakest = {weak.tag.name: weak.tag.average_precision or 0.0 for weak in report.weakest}
    return FitResult(folder.path, about, len(data.images), expected, figures, weakest)


def save_from_names(plan: Plan, folder: TaggerFolder, request: Request) -> FitResult:
    if not plan.names:
        raise UserError("a model from names alone needs SigLIP's tokenizer")
    model = plan.model
    model.weights |= kernel.from_names(plan.names)
    with new_version(folder, _changes(request, folder, plan.choice), request.memory) as new:
        write_model(new, model, plan, None)
        SeenImages.of(np.zeros(0, np.uint64)).write(new.path)
        digests = {new.last.name: model.digest()}
        new.write_fit(plan.choice, {"images": 0, "estimate": None, "digests": digests})
    return FitResult(folder.path, model.describe(), 0, "there are no labels for an estimate")
