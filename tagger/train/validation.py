"""The forward passes beside training: validation, mining, and what a finished run leaves."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.records.split import Split
from polytag.evaluation.figures import EXEMPLARS, FIT, THRESHOLDS, Figures
from polytag.evaluation.names import shown
from polytag.evaluation.thresholds import tune_thresholds
from polytag.models.heads import exemplars
from polytag.settings.config import Config
from polytag.support.arrays import Arrays
from polytag.support.console import log
from polytag.tagger.evaluate.labelled_data import records_for
from polytag.tagger.evaluate.measurement import Labelled, Measurement, evaluate, measure
from polytag.tagger.evaluate.scoring import score
from polytag.tagger.evaluate.tensorflow_scoring import from_outputs
from polytag.tagger.inference.opening import open_trained
from polytag.tagger.model.derived import has_metrics_of, read_model, write_derived
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.model_fn import DESCRIPTORS, image_errors
from polytag.tagger.model.trained_model import TrainedModel
from polytag.tagger.train.shared_validation import Scorer, SharedValidation
from polytag.training.engines.base import Engine
from polytag.training.engines.predictor import Predictor, with_progress
from polytag.training.run import Results, Run

Measurements = dict[str, Measurement]


def _no_worse(alone: Measurements, blended: Measurements) -> bool:
    """Compares the first split's mAP without and with exemplars, and logs the verdict."""
    name = next(iter(alone))
    before, after = alone[name].metrics(), blended[name].metrics()
    kept = after["mAP"] >= before["mAP"]
    log.info(
        "%s: %s without exemplars, %s with them: %s",
        *(name, shown(before, "mAP"), shown(after, "mAP"), "kept" if kept else "left out"),
    )
    return kept


class Validator:
    """All passes share one traced copy of the network."""

    def __init__(
        self,
        model: TrainedModel,
        engine: Engine,
        splits: dict[str, Split],
        source: Callable[[Split], RecordInput],
    ) -> None:
        self._model, self._engine, self._splits, self._source = model, engine, splits, source
        self._predictor = Predictor(model.model_fn, engine.devices)
        config = model.config
        self._batch_size = max(1, config.batch_size // (engine.replicas * config.grad_accum_steps))
        self._batches: dict[tuple[str, int, int], object] = {}
        self._shared = SharedValidation(
            TaggerFolder(config.model_dir).path, engine.cluster, self._batch_size
        )
        # The newest validation, by the digest of its weights and by its prior adjustment.
        self._latest: dict[tuple[str, float], Measurements] = {}

    def _dataset(self, split: Split, positions: np.ndarray | None = None) -> object:
        return self._source(split).evaluation(self._batch_size, positions)

    def _score(self, model: TrainedModel, name: str, positions: np.ndarray) -> Measurement:
        """`positions` follow each other."""
        if (key := (name, int(positions[0]), len(positions))) not in self._batches:
            self._batches[key] = self._dataset(self._splits[name], positions)
        outputs = self._predictor.run(model.weights, self._batches[key])
        batches, about = from_outputs(outputs, len(positions), name), model.describe()
        return measure(batches, about.offsets, structure=about.structure)

    def _tasks(self, model: TrainedModel) -> dict[str, tuple[str, int, Scorer]]:
        """Returns the arguments of `SharedValidation`, by split."""
        weights = f"{model.digest()}-{model.config.prior_adjust}"
        return {
            name: (
                f"{weights}-{split.content()}",
                len(split),
                functools.partial(self._score, model, name),
            )
            for name, split in self._splits.items()
        }

    def _measure(self, model: TrainedModel, shared: bool = False) -> Measurements:
        key = model.digest(), model.config.prior_adjust
        if key not in self._latest:
            self._latest = {}
            if shared:
                found = {name: self._shared.join(*t) for name, t in self._tasks(model).items()}
            else:
                sizes = {name: len(split) for name, split in self._splits.items()}
                found = {name: self._score(model, name, np.arange(n)) for name, n in sizes.items()}
            self._latest[key] = found
        return self._latest[key]

    def _measure_any(self, model: TrainedModel) -> Measurements:
        """Exemplars make another network, which needs a trace of its own."""
        if exemplars.count(model.weights):
            return Validator(model, self._engine, self._splits, self._source)._measure(model)
        return self._measure(model)

    def validate(self, run: Run) -> Results:
        model = dataclasses.replace(self._model, weights=run.weights())
        found = self._measure(model, shared=self._engine.cluster.workers > 1)
        self._shared.tidy()
        return {name: measurement.metrics() for name, measurement in found.items()}

    def assist(self, run: Run) -> None:
        """The other workers call this while the chief runs `validate`."""
        for task in self._tasks(dataclasses.replace(self._model, weights=run.weights())).values():
            self._shared.contribute(*task)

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

    def _fit(self, split: Split, head: exemplars.Exemplars, weights: Arrays) -> Arrays:
        """Fits `head` to the images of `split`. The model's scores stand in for unknown labels."""
        descriptors, labels = [], []
        outputs = self._predictor.run(weights, self._dataset(split))
        for batch in with_progress(outputs, len(split), "fitting"):
            found = batch["predictions"]
            descriptors.append(found[DESCRIPTORS])
            labels.append(np.where(batch["labels"] >= 0, batch["labels"], found["scores"]))
        return head.fit(np.concatenate(descriptors), np.concatenate(labels))

    def _refitted(self, model: TrainedModel, training: Split) -> tuple[TrainedModel, Measurements]:
        """Gives the model new exemplars if they are wanted and do not hurt, and else none."""
        plain = model.without_exemplars()
        if not (head := plain.model_fn.exemplars):
            return plain, self._measure(plain)
        blended = plain.with_exemplars(self._fit(training, head, plain.weights))
        if not self._splits:
            return blended, {}
        alone, together = self._measure(plain), self._measure_any(blended)
        blended.choices[EXEMPLARS] = next(iter(self._splits.values())).sample()
        return (blended, together) if _no_worse(alone, together) else (plain, alone)

    def finish(self, training: Split) -> None:
        """Writes what the weights that will be used still lack: exemplars, thresholds, metrics."""
        folder, first = TaggerFolder(self._model.config.model_dir), next(iter(self._splits), "")
        if not (first or self._model.config.exemplars or folder.exemplars.exists()):
            return
        model = stored = read_model(folder, "auto")
        if bool(exemplars.count(model.weights)) != model.config.exemplars:
            model, found = self._refitted(stored, training)
        elif first and (
            model.thresholds is None
            or not has_metrics_of(folder, model, first, self._splits[first])
        ):
            found = self._measure_any(model)
        else:
            return
        changed = model.digest() != stored.digest()
        model = model if changed else stored  # Its thresholds may be the user's own.
        tunes = bool(first) and model.thresholds is None
        if tunes:
            model.thresholds = tune_thresholds(found[first].evaluator.table)[0]
            model.choices[THRESHOLDS] = self._splits[first].sample()
        choices = model.choices | {FIT: training.sample()}
        measured = {
            name: (
                split,
                evaluate(found[name], model.describe(), choices, Labelled(name, split)),
            )
            for name, split in self._splits.items()
        }
        write_derived(
            folder, model, its_exemplars=changed, tuned_on=first if tunes else "", measured=measured
        )
        for name, (_, figures) in measured.items():
            log.info("%s", "\n".join(figures.lines(name)))


def store_metrics(config: Config) -> dict[str, Figures]:
    """Measures the validation splits for `--mode=eval`, and stores the metrics with the model."""
    model, folder = open_trained(config.model_dir, config), TaggerFolder(config.model_dir)
    folder = folder if folder.path.is_dir() else TaggerFolder(folder.path.parent)
    folder.claim(folder.metrics)
    about, measured = model.description, {}
    for data in records_for(model):
        found = measure(score(model, data), about.offsets, structure=about.structure)
        measured[data.name] = data.split, evaluate(found, about, model.choices, data)
    assert model.trained
    write_derived(folder, model.trained, measured=measured)
    return {name: figures for name, (_, figures) in measured.items()}
