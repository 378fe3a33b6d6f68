"""What an int8 model loses against the model that it was made from."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from polytag.data_processing.sources.labelled_photos import pictures_in
from polytag.data_processing.sources.picture import Picture
from polytag.evaluation.figures import FIT, chosen_on
from polytag.evaluation.matching import by_name, in_model_order
from polytag.support.console import log, progress
from polytag.support.errors import UserError
from polytag.tagger.evaluate.measurement import Scored, measure
from polytag.tagger.export.int8_images import Int8Images, spread
from polytag.tagger.inference.batches import Batches
from polytag.tagger.inference.runtime import Runtime
from polytag.tagger.model.description import Description
from polytag.tagger.model.trained_model import TrainedModel

_MOST_MEASURED, _MOST_MEASURED_IN_SAMPLE, _BATCH = 2000, 256, 16
LARGE_COST = 0.01


def _inputs(
    pictures: Iterable[Picture], about: Description
) -> Iterator[tuple[list[Picture], np.ndarray]]:
    batches = Batches(
        about, unreadable=lambda picture, why: log.warning("%s: %s", picture.name, why)
    )
    return ((batch, inputs["pixels"]) for batch, inputs in batches.inputs(pictures, _BATCH))


def sample_inputs(pictures: list[Picture], description: Description) -> np.ndarray:
    if not (batches := [pixels for _, pixels in _inputs(pictures, description)]):
        raise UserError("there is no readable image to calibrate on")
    return np.concatenate(batches)


def _agreement(about: Description, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
    pairs = list(zip(about.tags(before), about.tags(after), strict=True))
    return {
        "images": len(pairs),
        "tags": sum(len(first.keys() | second.keys()) for first, second in pairs),
        "same_tags": sum(len(first.keys() & second.keys()) for first, second in pairs),
        "score_gap": float(abs(before - after).max()),
    }


def measure_cost(
    model: TrainedModel, images: Int8Images, samples: np.ndarray, *runtimes: Runtime
) -> dict[str, Any]:
    """Returns the entry of polytag.json. The `runtimes` are the model's and the int8 one."""
    about, found = model.describe(), dict[str, Any](calibration_images=len(samples))
    if images.labelled is None:
        parts = np.split(samples, range(_BATCH, len(samples), _BATCH))
        scores = [np.concatenate([run(part).scores for part in parts]) for run in runtimes]
        return found | _agreement(about, *scores)
    name, split = images.labelled
    trained_on = images.is_training or FIT in chosen_on(model.choices, name, split)
    positions = spread(len(split), _MOST_MEASURED_IN_SAMPLE if trained_on else _MOST_MEASURED)
    places, classes, rows = by_name(about.classes, split).places, len(about.classes.names), []
    pictures = progress(pictures_in(split, positions), total=len(positions), desc="measuring int8")
    for batch, pixels in _inputs(pictures, about):
        labels = np.stack([in_model_order(each.record, places, classes) for each in batch])
        rows.append([labels, *(run(pixels).scores for run in runtimes)])
    if not rows:
        raise UserError(f"{name} has no readable image to measure on")
    labels, *scores = map(np.concatenate, zip(*rows, strict=True))
    before, after = (
        measure([Scored(s, about.as_logits(s), labels)], structure=about.structure).metrics()
        for s in scores
    )
    if before["mAP_classes"]:
        found |= {"trained_on": trained_on}
        found |= {"float_mAP": before["mAP"], "int8_mAP": after["mAP"]}
    return found | _agreement(about, *scores)


def cost_in_words(cost: dict[str, Any]) -> list[str]:
    lines = [
        f"int8 was calibrated on {cost['calibration_images']} images. On {cost['images']} images, "
        f"{cost['same_tags']} of the {cost['tags']} tags that it or the model lists are the same, "
        f"and no score moves by more than {np.ceil(cost['score_gap'] * 1e3) / 1e3:g}."
    ]
    remedy = "--images with --labels, or --data_dir, measures it on new photos."
    if "int8_mAP" not in cost:
        return [*lines, f"Its cost in mAP is not known, for lack of labels; {remedy}"]
    before, after = cost["float_mAP"], cost["int8_mAP"]
    change = f"{'gains' if after > before else 'costs'} {abs(before - after):.4f} mAP"
    lines.append(f"It {change}: {before:.4f} in float32, {after:.4f} in int8.")
    if cost["trained_on"]:
        lines.append(f"That is in-sample: the model learned from these images; {remedy}")
    if before - after > LARGE_COST:
        lines.append("That is a real loss. Where size allows, export without --quantize.")
    return lines
