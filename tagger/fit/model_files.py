"""Writes a fit's description and weights. The backbone has a file that versions can share."""

import dataclasses

from polytag.data_processing.pipeline.order import BlockOrder
from polytag.data_processing.records.split import Split
from polytag.models.heads import kernel
from polytag.support.arrays import digest_of
from polytag.support.files import link_or_copy
from polytag.tagger.fit.planning import Plan, backbone_only, without_backbone
from polytag.tagger.model.derived import FITTED_ON
from polytag.tagger.model.folder import BACKBONE, TaggerFolder
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.model_folder import DESCRIPTION
from polytag.training.weights_file import read_notes, write_weights

_DIGEST = "digest"  # A note of the backbone's file, so that a refit need not write it again.


def _write_weights(new: TaggerFolder, model: TrainedModel, plan: Plan, **notes: str) -> None:
    backbone, head = backbone_only(model.weights), without_backbone(model.weights)
    notes[BACKBONE] = digest_of(backbone)
    if plan.own_backbone and read_notes(plan.own_backbone).get(_DIGEST) == notes[BACKBONE]:
        link_or_copy(plan.own_backbone, new.backbone)
    else:
        write_weights(new.backbone, backbone, 0, **{_DIGEST: notes[BACKBONE]})
    write_weights(new.last, head, 0, **notes)
    if plan.names:
        write_weights(new.name_vectors, kernel.from_names(plan.names), 0)


def write_model(
    folder: TaggerFolder, model: TrainedModel, plan: Plan, images: Split | None
) -> None:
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
    _write_weights(folder, model, plan, **({FITTED_ON: images.sample()} if images else {}))
    model.weights_file = folder.last.name
