"""A fit's last step: a new version in the model folder, with its figures and its report."""

import dataclasses
from typing import NamedTuple

import numpy as np

from polytag.data_processing.pipeline.order import BlockOrder
from polytag.data_processing.records.manifest import FINGERPRINT_TYPE
from polytag.data_processing.records.seen_images import SeenImages
from polytag.data_processing.records.split import Split
from polytag.evaluation.estimate import FEWEST_GROUPS, Estimate
from polytag.evaluation.figures import FIT, PRIOR, SETTINGS, THRESHOLDS, Figures
from polytag.evaluation.matching import label_batches
from polytag.evaluation.report.page import Report
from polytag.evaluation.report.scored import ScoredSplit
from polytag.models.heads import kernel
from polytag.settings.commands import ReportOptions
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.tagger.evaluate.measurement import Labelled, evaluate, measure
from polytag.tagger.evaluate.out_of_fold import GROUPS_TYPE, OUT_OF_FOLD, write_logits
from polytag.tagger.evaluate.report import build_report, no_figures
from polytag.tagger.evaluate.tensorflow_scoring import from_means, with_losses
from polytag.tagger.fit.features import Featurized
from polytag.tagger.fit.heads import SolvedHead
from polytag.tagger.fit.planning import Plan
from polytag.tagger.fit.scenes import of_new_scenes
from polytag.tagger.fit.summary import FitResult
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.model.derived import FITTED_ON, write_derived
from polytag.tagger.model.description import Description
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.keyed_arrays import write_keyed
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.engines.failures import explained_failures
from polytag.training.model_folder import DESCRIPTION
from polytag.training.weights_file import write_weights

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

    @property
    def estimate(self) -> Estimate | str:
        """Returns what to expect on new photos, or else why that cannot be told."""
        if self.features.data.shares_scenes:
            return f"the photos are shots or frames of fewer than {FEWEST_GROUPS} scenes"
        return self.head.estimate


def _whole_model(version: Version) -> TrainedModel:
    (plan, data, _), head = version.features, version.head
    chosen = [FIT, THRESHOLDS, PRIOR] if head.chose_prior else [FIT, THRESHOLDS]
    return dataclasses.replace(
        plan.model,
        config=dataclasses.replace(plan.model.config, prior_adjust=head.prior_adjust),
        classes=dataclasses.replace(plan.model.classes, positives=head.positives, known=head.known),
        weights=plan.model.weights | head.fit.weights,
        thresholds=head.thresholds,
        choices=dict.fromkeys(chosen, data.images.sample()),
    )


def _write_model(folder: TaggerFolder, model: TrainedModel, images: Split | None) -> None:
    about = {
        "engine": model.engine,
        "order": BlockOrder.name,
        "data": "",
        "content": "",
        "images": 0,
    }
    if images:
        about |= {"data": images.digest(), "content": images.content(), "images": len(images)}
    # The prior adjustment belongs with the thresholds, which `calibrate` may replace.
    flags = dataclasses.replace(model.config, prior_adjust=0.0).description()
    DESCRIPTION.write(folder.description, about | flags | model.content())
    write_weights(folder.last, model.weights, 0, **({FITTED_ON: images.sample()} if images else {}))
    model.weights_file = folder.last.name


def _write_arrays(folder: TaggerFolder, version: Version) -> dict[str, str]:
    """Writes what is kept for each image, and returns the arrays' digests."""
    hashes, head = version.features.data.images.fingerprints(), version.head
    parts = {folder.out_of_fold: (version.frozen_head or head, np.arange(len(hashes)))}
    seen, digests = np.unique(hashes), {}
    if (tuned := version.fine_tuned_on) is not None:
        parts[folder.held_out], seen = (head, head.rows), np.union1d(seen, tuned)
        path = folder.fine_tuned_on
        digests[path.name] = write_keyed(path, FINGERPRINT_TYPE, len(tuned), [tuned])
    for path, (scorer, rows) in parts.items():
        digests[path.name] = write_logits(path, hashes[rows], len(head.known), scorer.batches(rows))
    groups = np.rec.fromarrays([hashes, head.labels.groups], GROUPS_TYPE)
    digests[folder.groups.name] = write_keyed(folder.groups, GROUPS_TYPE, len(groups), [groups])
    SeenImages.of(seen).write(folder.path, whole=True)
    return digests


def _measured(version: Version, model: TrainedModel) -> dict[str, tuple[Split, Figures]]:
    """Returns the figures of each held-out split, and last those of the out-of-fold scores."""
    (plan, data, _), head, about, measured = version.features, version.head, model.describe(), {}
    for name, whole in data.held_out.items():
        frozen = FrozenFeatures(model, plan.devices, plan.choice.precision)
        with explained_failures(model.config.model_dir, [whole]):
            means = frozen.of(whole)[0]
        if len(rows := of_new_scenes(version.features, name, frozen.pooled(means))):
            held = Labelled(name, split := whole.subset(rows))
            labels = label_batches(split, None, split.class_num)
            batches = with_losses(model, from_means(model, means[rows], frozen.widths, labels))
            measured[name] = (
                split,
                evaluate(
                    measure(batches, about.offsets, None, about.structure),
                    about,
                    model.choices,
                    held,
                ),
            )
    # Out of fold, the images have chosen only the head's settings, and not its weights.
    weights = FIT if data.shares_scenes else SETTINGS
    chosen = {weights if c == FIT else c: f"split {OUT_OF_FOLD}" for c in model.choices}
    own = Labelled(OUT_OF_FOLD, data.images, groups=head.labels.groups[head.rows])
    return measured | {OUT_OF_FOLD: (data.images, evaluate(head.measurement, about, chosen, own))}


def _report(folder: TaggerFolder, version: Version, about: Description, figures: Figures) -> Report:
    images, heads = version.features.data.images, (version.head, version.frozen_head)
    scored = [
        ScoredSplit(name, images.subset(head.rows), None, about.structure).filled(
            head.batches(head.rows)
        )
        for name, head in zip((OUT_OF_FOLD, "train"), heads, strict=True)
        if head
    ]
    report = build_report(folder, about, figures, scored, _ABOUT, ReportOptions(), not scored[1:])
    report.shows_figures = isinstance(expected := version.estimate, Estimate)
    report.remark = f"Expect {expected}." if report.shows_figures else no_figures(str(expected))
    if isinstance(expected, Estimate) and expected.sets > 1:
        report.remark += " The figures below are for all photos at once, where mAP is lower."
    return report


def _log_head(head: SolvedHead, model: TrainedModel) -> None:
    facts = (f"{name.replace('_', ' ')} {value:.5g}" for name, value in head.fit.facts.items())
    log.info("head: %s", ", ".join([model.config.head, *facts]))
    if unseen := [name for at, name in enumerate(model.classes.names) if not head.positives[at]]:
        fate = "are scored by their names alone" if head.fit.uses_names else "are never given"
        log.info("%d tags, such as %r, have no photo and %s", len(unseen), unseen[0], fate)


def save_version(version: Version, folder: TaggerFolder) -> FitResult:
    """Puts it in the place of the folder's model, which stays as an earlier version."""
    (plan, data, _), head, model = version.features, version.head, _whole_model(version)
    _log_head(head, model)
    about, measured, target = model.describe(), _measured(version, model), folder.read_target()
    figures = {name: found for name, (_, found) in measured.items()}
    report = _report(folder, version, about, figures[OUT_OF_FOLD])
    facts: dict[str, object] = {
        "images": len(data.images),
        **head.fit.facts,
        "fine_tuned": bool(version.frozen_head),
    }
    if isinstance(expected := version.estimate, Estimate):
        facts["estimate"] = expected._asdict()
    else:
        facts |= {"estimate": None, "no_estimate": expected, "shares_scenes": data.shares_scenes}
        del measured[OUT_OF_FOLD]
    with folder.replaced() as new:
        _write_model(new, model, data.images)
        write_derived(new, model, tuned_on=OUT_OF_FOLD, measured=measured)
        digests = {new.last.name: model.digest()} | _write_arrays(new, version)
        new.write_fit(plan.choice, facts | {"digests": digests})
        report.write_page(new.report, new.suspects.name)
        report.write_suspects(new.suspects)
    if target:
        log.warning(
            "the new thresholds are tuned for F1; `polytag calibrate --%s_target %g%s` sets the "
            "earlier model's operating point again",
            *(target.measure, target.value, " --per_tag" if target.per_tag else ""),
        )
    weakest = {weak.tag.name: weak.tag.average_precision or 0.0 for weak in report.weakest}
    return FitResult(folder.path, about, len(data.images), expected, figures, weakest)


def save_from_names(plan: Plan, folder: TaggerFolder) -> FitResult:
    if not plan.names:
        raise UserError("a model from names alone needs SigLIP's tokenizer")
    model = plan.model
    model.weights |= kernel.from_names(plan.names)
    with folder.replaced() as new:
        _write_model(new, model, None)
        SeenImages.of(np.zeros(0, np.uint64)).write(new.path)
        digests = {new.last.name: model.digest()}
        new.write_fit(plan.choice, {"images": 0, "estimate": None, "digests": digests})
    return FitResult(folder.path, model.describe(), 0, "there are no labels for an estimate")
