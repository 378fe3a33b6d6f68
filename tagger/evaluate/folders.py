"""A model folder or a checkpoint as a `Subject`."""

from collections.abc import Iterator

import numpy as np

from polytag.data_processing.records.split import Split
from polytag.settings.config import Config
from polytag.tagger.evaluate.measurement import score_split
from polytag.tagger.evaluate.subject import Scored, Subject
from polytag.tagger.model.own_records import seen_images
from polytag.tagger.model.trained_model import TrainedModel


def model_subject(path: str, model: TrainedModel, config: Config) -> Subject:
    def score(split: Split, places: np.ndarray) -> Iterator[Scored]:
        offsets = model.ranking_offsets()
        for batch in score_split(model, config, split, places):
            found, loss = batch["predictions"], float(batch["losses"]["loss"].sum())
            yield Scored(found["scores"], batch["labels"], found["logits"] + offsets, loss)

    return Subject(
        path=path,
        classes=model.classes,
        pixel_range=model.pixel_range,
        thresholds=model.thresholds,
        target=model.target,
        seen=seen_images(model, path),
        choices=model.choices,
        origin={"step": model.step, "weights": model.provenance()},
        score=score,
    )
