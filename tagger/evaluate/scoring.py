"""Scores labelled images with a model or an export, batch by batch."""

from collections.abc import Iterator

import numpy as np

from polytag.data_processing.sources.labelled_photos import LabelledPhotos, pictures_in
from polytag.evaluation.matching import in_model_order
from polytag.support.console import progress
from polytag.tagger.evaluate.measurement import Labelled, Scored
from polytag.tagger.inference.batches import Batches
from polytag.tagger.inference.opening import OpenedModel
from polytag.tagger.model.small_copies import StoredSplit


def _from_pictures(model: OpenedModel, data: Labelled) -> Iterator[Scored]:
    """Decodes and scores the images as `predict` does."""
    batches = Batches(model.description, model.config.batch_size)
    with progress(total=len(data.split), desc="evaluating") as bar:
        for pictures, scores, _, logits in batches.predict(model.runtime, pictures_in(data.split)):
            labels = [in_model_order(p.record, data.places, scores.shape[1]) for p in pictures]
            yield Scored(scores, logits, np.stack(labels))
            bar.update(len(labels))


def score(model: OpenedModel, data: Labelled) -> Iterator[Scored]:
    """A model folder's batches come with their loss."""
    if not (trained := model.trained):
        return _from_pictures(model, data)
    from polytag.tagger.evaluate import tensorflow_scoring as scoring

    if cached := scoring.from_cached_features(trained, model.config, data):
        return cached
    if isinstance(data.split, LabelledPhotos | StoredSplit):  # No records have their labels.
        return scoring.with_losses(trained, _from_pictures(model, data))
    return scoring.from_records(trained, model.config, data)
