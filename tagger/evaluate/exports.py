"""An export as a `Subject`. Only a SavedModel needs TensorFlow."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.pixel_range import stored_pixel_range
from polytag.data_processing.images.preprocessing import preprocess
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.records.examples import Record
from polytag.data_processing.records.seen_images import SeenImages
from polytag.data_processing.records.split import Split
from polytag.data_processing.sources.pictures import Picture
from polytag.evaluation.matching import in_model_order
from polytag.evaluation.operating_point import stored_target
from polytag.support.console import progress
from polytag.support.errors import DamagedError, UserError, op_cause
from polytag.support.parallel import in_batches, parallel_map
from polytag.support.process import cores
from polytag.tagger.evaluate.subject import Scored, Subject
from polytag.tagger.inference.opening import check_files, open_export
from polytag.tagger.model.description import DESCRIPTION, FORMAT, as_logits, per_class

Runner = Callable[[Iterable[Record]], Iterator[tuple[list[Record], np.ndarray]]]
_SAVED_MODEL_BATCH = 16


def _portable(folder: Path) -> Runner:
    description, network = open_export(folder)
    settings = description.preprocessing

    def prepare(record: Record) -> tuple[Record, np.ndarray]:
        try:
            photo = Picture(record.name, data=record.image).load(settings, None)
        except BadImage as error:
            raise UserError(f"the record {record.name}: {error}") from None
        return record, preprocess(photo, settings)

    def score(batch: list[tuple[Record, np.ndarray]]) -> tuple[list[Record], np.ndarray]:
        return [record for record, _ in batch], network(np.stack([s for _, s in batch]))[0]

    def run(records: Iterable[Record]) -> Iterator[tuple[list[Record], np.ndarray]]:
        squares = parallel_map(prepare, records, cores(), ahead=network.batch_size)
        return parallel_map(score, in_batches(squares, network.batch_size), network.lanes, ahead=1)

    return run


def _saved_model(folder: Path, content: Mapping[str, Any]) -> Runner:
    check_files(folder, "savedmodel", content["files"])
    import tensorflow as tf

    try:
        loaded = tf.saved_model.load(str(folder))
    except (tf.errors.OpError, OSError, ValueError, RuntimeError) as error:
        raise UserError(f"this TensorFlow cannot open {folder}: {op_cause(error)}") from None

    def run(records: Iterable[Record]) -> Iterator[tuple[list[Record], np.ndarray]]:
        for batch in in_batches(records, _SAVED_MODEL_BATCH):
            files = tf.constant([record.image for record in batch])
            try:
                found = loaded.signatures["serving_default"](image_bytes=files)
            except tf.errors.OpError as error:
                where = f"one of {batch[0].name} to {batch[-1].name}"
                raise UserError(f"{folder} refuses {where}: {op_cause(error)}") from None
            yield batch, found["scores"].numpy()

    return run


def export_subject(path: str, folder: Path, start_tensorflow: Callable[[], None]) -> Subject:
    content = FORMAT.read(folder / DESCRIPTION)
    if content["format"] == "savedmodel":
        start_tensorflow()
        run = _saved_model(folder, content)
    else:
        run = _portable(folder)
    try:
        thresholds, offsets = (per_class(content, k) for k in ("thresholds", "ranking_offsets"))
        target, pixel_range = stored_target(content), stored_pixel_range(content)
    except ValueError as error:
        raise DamagedError(folder / DESCRIPTION, error) from None
    names, softmax = content["classes"], content.get("scores") == "softmax"
    named = names != ClassList.of_size(len(names)).names

    def score(split: Split, places: np.ndarray) -> Iterator[Scored]:
        with progress(total=len(split), desc="evaluating") as bar:
            for records, scores in run(split.read()):
                labels = np.stack([in_model_order(each, places, len(names)) for each in records])
                keys = as_logits(scores, softmax) + (0 if offsets is None else offsets)
                yield Scored(scores, labels, keys)
                bar.update(len(records))

    weights, seen = content.get("weights"), SeenImages.read(folder)
    step = weights.get("step") if isinstance(weights, dict) else None
    return Subject(
        path=path,
        classes=ClassList(names, named=named, renumbered=bool(content.get("renumbered"))),
        pixel_range=pixel_range,
        thresholds=thresholds,
        target=target,
        seen=seen,
        choices=seen.chosen_on if seen else {},
        origin={"step": step, "weights": weights, "export": content["format"]},
        score=score,
    )
