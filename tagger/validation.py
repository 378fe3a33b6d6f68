"""The forward passes beside training: validation, mining, and what a finished run leaves."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.records.split import Split
from polytag.evaluation.thresholds import tune_thresholds
from polytag.models.heads import exemplars
from polytag.models.heads.base import FittedHead
from polytag.support.arrays import Arrays
from polytag.support.console import log
from polytag.tagger.evaluation import measure, write_metrics
from polytag.tagger.loading import load_model
from polytag.tagger.mining import image_errors
from polytag.tagger.model_fn import descriptor_key
from polytag.tagger.trained_model import TaggerFolder, TrainedModel
from polytag.training.engines.base import Engine
from polytag.training.engines.predictor import Predictor, with_progress
from polytag.training.model_folder import write_weights
from polytag.training.run import Results, Run


class _Validation(NamedTuple):
    step: int
    results: Results
    thresholds: np.ndarray  # Tuned on the first split.


def _no_worse(alone: _Validation, blended: _Validation) -> bool:
    """Compares the first split's mAP without and with exemplars, and logs the verdict."""
    name = next(iter(alone.results))
    before, after = alone.results[name]["mAP"], blended.results[name]["mAP"]
    kept = after >= before
    verdict = "kept" if kept else "left out"
    log.info("%s: mAP %.4f without exemplars, %.4f with them: %s", name, before, after, verdict)
    return kept


class Validator:
    """All passes share one traced copy of the network."""

    def __init__(self, model: TrainedModel, engine: Engine, splits: dict[str, Split]) -> None:
        self._model, self._engine, self._splits = model, engine, splits
        self._predictor = Predictor(model.model_fn, engine.devices)
        config = model.config
        self._batch_size = max(1, config.batch_size // (engine.replicas * config.grad_accum_steps))
        self._batches = functools.cache(lambda name: self._dataset(splits[name]))
        self._latest: _Validation | None = None

    def _dataset(self, split: Split, positions: np.ndarray | None = None) -> object:
        model = self._model
        source = RecordInput(
            split, model.preprocessing, threads=model.config.num_preprocess_threads
        )
        return source.evaluation(self._batch_size, positions)

    def _measure(self, weights: Arrays, step: int) -> _Validation:
        results, thresholds = {}, np.empty(0)
        for name, split in self._splits.items():
            outputs = with_progress(
                self._predictor.run(weights, self._batches(name)), len(split), name
            )
            results[name], evaluator = measure(self._model, outputs)
            if len(results) == 1:
                thresholds = tune_thresholds(evaluator.table)[0]
        return _Validation(step, results, thresholds)

    def validate(self, run: Run) -> Results:
        self._latest = self._measure(run.weights(), run.step)
        return self._latest.results

    def _validated(self, model: TrainedModel) -> _Validation:
        """Reuses the run's last validation if it was of these weights."""
        if self._latest and self._latest.step == model.step:
            return self._latest
        return self._measure(model.weights, model.step)

    def errors(self, split: Split, weights: Arrays, positions: np.ndarray) -> np.ndarray:
        """Each worker scores a share of the images."""
        cluster, errors = self._engine.cluster, np.zeros(len(positions), np.float32)
        own = np.array_split(np.arange(len(positions)), cluster.workers)[cluster.index]
        outputs = self._predictor.run(weights, self._dataset(split, positions[own]))
        found = [
            image_errors(batch["predictions"]["scores"], batch["labels"]).numpy()
            for batch in with_progress(outputs, len(own), "mining")
        ]
        errors[own] = np.concatenate([np.empty(0), *found])
        return self._engine.sum_over_workers(errors)

    def fit(self, split: Split, head: FittedHead, weights: Arrays) -> Arrays:
        """Fits `head` to the images of `split`. The model's scores stand in for unknown labels."""
        descriptors, labels = [], []
        outputs = self._predictor.run(weights, self._dataset(split))
        for batch in with_progress(outputs, len(split), "fitting"):
            found = batch["predictions"]
            descriptors.append(found[descriptor_key(head)])
            labels.append(np.where(batch["labels"] >= 0, batch["labels"], found["scores"]))
        return head.fit(np.concatenate(descriptors), np.concatenate(labels))

    def finish(self, training: Split) -> None:
        """Writes exemplars, metrics and thresholds for the weights that will be used."""
        folder = TaggerFolder(self._model.config.model_dir)
        if not (self._splits or self._model.config.exemplars or folder.exemplars.exists()):
            return
        model = load_model(folder.path)
        measured = model.thresholds is not None and folder.metrics.exists()
        as_wanted = bool(exemplars.count(model.weights)) == model.config.exemplars
        if as_wanted and (measured or not self._splits):
            return
        model = model.without_exemplars()
        second = model.model_fn.exemplars
        fitted = self.fit(training, second, model.weights) if second else {}
        found = self._validated(model) if self._splits else None
        if fitted and found:
            blended = dataclasses.replace(model, weights=model.weights | fitted)
            trial = Validator(blended, self._engine, self._splits)._measure(
                blended.weights, model.step
            )
            if _no_worse(found, trial):
                found = trial
            else:
                fitted = {}
        if fitted or folder.exemplars.exists():
            folder.thresholds.unlink(missing_ok=True)  # They were tuned for other scores.
        if fitted:
            write_weights(folder.exemplars, fitted, model.step)
        else:
            folder.exemplars.unlink(missing_ok=True)
        if found:
            write_metrics(folder, found.results, model.step)
            model.save_thresholds(folder, found.thresholds, split=next(iter(found.results)))
