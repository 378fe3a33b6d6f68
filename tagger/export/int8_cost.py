"""What an int8 model loses against the model that it was made from."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.preprocessing import preprocess
from polytag.data_processing.records.split import Split
from polytag.data_processing.sources.pictures import Picture, Pictures
from polytag.evaluation.figures import FIT
from polytag.evaluation.matching import by_name
from polytag.evaluation.metrics import Evaluator
from polytag.support.console import log, progress
from polytag.support.errors import UserError
from polytag.support.parallel import parallel_map
from polytag.support.process import cores
from polytag.tagger.export.int8_images import Int8Images
from polytag.tagger.inference.runtime import Runtime
from polytag.tagger.model.description import Description
from polytag.tagger.model.trained_model import TrainedModel

_CALIBRATION_IMAGES, _MOST_JUDGED, _MOST_JUDGED_IN_SAMPLE, _BATCH = 64, 2000, 256, 16
_LARGE_COST = 0.01


def _evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _square(picture: Picture, description: Description) -> np.ndarray | None:
    try:
        photo = picture.load(description.preprocessing, description.pixel_range)
    except BadImage as error:
        log.warning("%s: %s", picture.name, error)
        return None
    return preprocess(photo, description.preprocessing)


def sample_inputs(pictures: Pictures, description: Description) -> np.ndarray:
    """From all over the list, which may be sorted by class."""
    places = set(_evenly(pictures.total, _CALIBRATION_IMAGES).tolist())
    chosen = [entry for place, entry in enumerate(pictures.entries()) if place in places]
    made = parallel_map(lambda each: _square(each, description), pictures.look_up(chosen), cores())
    if not (squares := [pixels for pixels in made if pixels is not None]):
        raise UserError("there is no readable image to calibrate on")
    return np.stack(squares)


def _labelled(
    split: Split, places: np.ndarray, description: Description, most: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Squares, and labels in the order of the model's classes."""

    def prepare(record: Any) -> tuple[np.ndarray | None, np.ndarray]:
        labels = np.full(len(description.classes), -1, np.float32)
        labels[places[places >= 0]] = record.dense(split.class_num)[places >= 0]
        return _square(Picture(record.name, data=record.image), description), labels

    positions = _evenly(len(split), most)
    made = parallel_map(prepare, split.read(positions), cores())
    for pixels, labels in progress(made, total=len(positions), desc="measuring int8"):
        if pixels is not None:
            yield pixels, labels


def _compared(
    images: Iterable[tuple[np.ndarray, np.ndarray]], description: Description, *networks: Runtime
) -> tuple[list[Evaluator], dict[str, Any]]:
    evaluators, waiting = [Evaluator(len(description.classes)) for _ in networks], iter(images)
    count, shared, listed, gap = 0, 0, 0, 0.0
    while batch := list(itertools.islice(waiting, _BATCH)):
        squares, labels = map(np.stack, zip(*batch, strict=True))
        scores = [network(squares)[0] for network in networks]
        for evaluator, each in zip(evaluators, scores, strict=True):
            evaluator.add(each, labels)
        for first, second in zip(*map(description.tags, scores), strict=True):
            shared += len(first.keys() & second.keys())
            listed += len(first.keys() | second.keys())
        count, gap = count + len(batch), max(gap, float(abs(scores[0] - scores[1]).max()))
    return evaluators, {"images": count, "tags": listed, "same_tags": shared, "score_gap": gap}


def measure_cost(
    model: TrainedModel,
    description: Description,
    images: Int8Images,
    samples: np.ndarray,
    networks: tuple[Runtime, Runtime],
) -> dict[str, Any]:
    """For polytag.json. `networks` are the model's and the int8 one."""
    found: dict[str, Any] = {"calibration_images": len(samples)}
    if images.judges is None:
        unknown = np.full(len(description.classes), -1, np.float32)
        return found | _compared(((each, unknown) for each in samples), description, *networks)[1]
    name, split = images.judges
    chosen = {*model.chosen_on(name, split), *([FIT] if images.trained_on_judges else [])}
    most = _MOST_JUDGED_IN_SAMPLE if FIT in chosen else _MOST_JUDGED
    labelled = _labelled(split, by_name(model.classes, split).places, description, most)
    evaluators, agreement = _compared(labelled, description, *networks)
    before, after = (evaluator.result() for evaluator in evaluators)
    if before["mAP_classes"]:
        found |= {"split": name, "float_mAP": before["mAP"], "int8_mAP": after["mAP"]}
        found |= {"trained_on": FIT in chosen}
    return found | agreement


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
    if before - after > _LARGE_COST:
        lines.append("That is a real loss. Where size allows, export without --quantize.")
    return lines
