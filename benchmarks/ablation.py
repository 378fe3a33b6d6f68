"""What each loss, head, mining mode and VPL does to validation mAP, on a frozen backbone.

  python -m benchmarks.ablation --data_dir DATA     (DATA holds train/ and val/)

The backbone's feature maps are computed once; the ordinary trainer then trains the heads.
"""

import logging
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from polytag.benchmarks.own_flags import Definer
from polytag.support import cli
from polytag.support.console import log
from polytag.support.process import load_tensorflow

load_tensorflow()
import tensorflow as tf

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.pipeline.parsing import dense_labels
from polytag.data_processing.pipeline.user_data import ArrayInput
from polytag.data_processing.records.split import open_split
from polytag.evaluation.metrics import Evaluator
from polytag.models.backbones.base import Backbone, Features
from polytag.models.context import Context
from polytag.models.heads.base import BIAS
from polytag.settings.config import make_config
from polytag.support.arrays import Arrays
from polytag.tagger.model.description import Classes
from polytag.tagger.model.loading import load_pretrained
from polytag.tagger.model.model_fn import image_errors
from polytag.tagger.model.trained_model import TrainedModel
from polytag.tagger.train import defaults
from polytag.tagger.train.mining import EpochMiner
from polytag.tagger.train.starting_weights import prior_log_odds
from polytag.training.cluster import Cluster
from polytag.training.controller import Controller
from polytag.training.engines import start_engine
from polytag.training.step.variable_store import ConstantStore

EPOCHS, BATCH = 5, 32
BASE = {"loss": "bce", "head": "linear", "optimizer": "adamw", "lr_schedule": "cosine"}
RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
VARIANTS: dict[str, dict[str, Any]] = {
    "bce, linear head": {},
    "adaptive": {"loss": "adaptive"},
    "focal": {"loss": "focal"},
    "asl": {"loss": "asl"},
    "softmax (rarest tag only)": {"loss": "softmax"},
    "arcface (rarest tag only)": {"loss": "arcface", "head": "cosine"},
    "csra head": {"head": "csra"},
    "cosine head": {"head": "cosine"},
    "cosine head + VPL": {"head": "cosine", "vpl": True},
    "batch mining": {"ohem": "batch"},
    "epoch mining": {"ohem": "epoch"},
    "epoch mining, reusing errors": {"ohem": "epoch", "ohem_reuse": True},
    "moving average": {"ema_decay": 0.999},
}


class Precomputed(Backbone):
    def build(self, pixels: tf.Tensor, context: Context) -> Features:
        return Features.of([pixels])


class Maps(ArrayInput):
    def training(self, share: Any, batch_size: int) -> tf.data.Dataset:
        batches = super().training(share, batch_size)
        return batches.map(
            lambda features, labels: (features | {"image": features["inputs"]}, labels)
        )


class Study:
    def __init__(self, data_dir: Path, weights: str, size: int) -> None:
        model = load_pretrained(weights)
        context = Context(ConstantStore(0, model.weights).get)
        backbone = tf.function(
            lambda images: model.backbone(images, context).maps[-1], autograph=False
        )
        self.parts = {}
        for name in ("train", "val"):
            split = open_split(data_dir / name)
            batches = RecordInput(split, Preprocessing(size, 3, "squash")).evaluation(BATCH)
            pairs = [(backbone(f["image"]), dense_labels(y, split.class_num)) for f, y in batches]
            self.parts[name] = tuple(np.concatenate(part) for part in zip(*pairs, strict=True))
        self.data = open_split(data_dir / "train").manifest

    def _steps(self, settings: dict[str, Any]) -> int:
        """Equal compute: a scoring pass over an image counts as a third of a training step's."""
        scored = (0.2 if settings.get("ohem_reuse") else 1) * (settings.get("ohem") == "epoch")
        epochs = 1 + (EPOCHS - 1) * 0.8 / (0.8 + scored / 3)
        return round(epochs * self.data.images / BATCH)

    def score(self, **settings: Any) -> float:
        """Validation mAP after training a head with these flags."""
        (maps, labels), (val_maps, val_labels) = self.parts["train"], self.parts["val"]
        with tempfile.TemporaryDirectory() as folder:
            fixed = {"model_dir": folder, "batch_size": BATCH, "max_iter": self._steps(settings)}
            quiet = {"snapshot": 10**6, "log_interval": 10**6}
            config = defaults.for_tagging(
                make_config(BASE | fixed | quiet | settings), self.data, 1
            )
            model_fn = TrainedModel(Precomputed(), config, Classes(self.data.classes)).model_fn
            bias = prior_log_odds(self.data.positives, self.data.known)
            if model_fn.loss.single_label:
                rarest = (labels / np.maximum(self.data.positives, 1)).argmax(1)
                labels, bias = labels * np.eye(config.class_num, dtype=np.float32)[rarest], 0 * bias

            def scores(weights: Arrays, inputs: np.ndarray) -> np.ndarray:
                found = model_fn.infer(({"image": tf.constant(inputs)},), ConstantStore(0, weights))
                return found["predictions"]["scores"].numpy()

            def errors(weights: Arrays, at: np.ndarray) -> np.ndarray:
                return image_errors(scores(weights, maps[at]), labels[at]).numpy()

            miner = EpochMiner(len(maps), config.ohem_ratio, errors)
            controller = Controller(
                config.general(),
                Cluster(),
                data=(source := Maps((maps, labels))),
                description=config.description(),
                starting_weights=lambda: {BIAS: bias},
                selector=miner if config.ohem == "epoch" else None,
            )
            engine = start_engine(config.general(), Cluster())
            run = engine.train(model_fn, source.training, controller)
            evaluator = Evaluator(config.class_num)
            evaluator.add(scores(run.weights(), val_maps), val_labels)
        return evaluator.result()["mAP"]


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = Definer(values)
    add.text("data_dir", "Holds train/ and val/.")
    add.text("pretrain_ckpt", "The frozen backbone.", "timm/resnet18.a1_in1k")
    add.integer("image_size", 128, "The input's side.", low=32)
    add.integer("seeds", 3, "Runs per variant.", low=2)
    cli.parse(values, argv, __doc__, required=["data_dir"])
    log.setLevel(logging.ERROR)
    study = Study(Path(values.data_dir), values.pretrain_ckpt, values.image_size)
    print("| Variant | Rate | Validation mAP | Standard deviation |\n|---|---|---|---|")
    for name, settings in VARIANTS.items():
        # Each variant gets its own best rate, chosen with the first seed.
        first = {rate: study.score(**settings, lr=rate, random_seed=0) for rate in RATES}
        rate = max(first, key=lambda rate: first[rate])
        found = [
            first[rate],
            *(study.score(**settings, lr=rate, random_seed=s) for s in range(1, values.seeds)),
        ]
        print(
            f"| {name} | {rate:g} | {np.mean(found):.3f} | {np.std(found, ddof=1):.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    sys.exit(cli.run(main))
