"""Trains the members of a head that attends to patches, one after another, from cached patches.

Each member is a run of the trainer in the fit's work folder, so a killed fit resumes it.
"""

import math
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.data_processing.pipeline.user_data import ArrayInput
from polytag.data_processing.records.labels import POSITIVE_FROM
from polytag.data_processing.records.split import Split
from polytag.losses.bce import Bce
from polytag.models.context import Context
from polytag.models.heads import attention
from polytag.models.heads.attention import PatchAttention, member_prefix, prefix_of
from polytag.models.heads.examples import Labels
from polytag.support.arrays import FOLDS, Arrays, digest_of, evenly
from polytag.support.console import progress
from polytag.support.vector_cache import scratch_array
from polytag.tagger.fit.side_run import SideRun, lone_engine, side_config
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.tagger.train.starting_weights import prior_log_odds
from polytag.training.step.model_fn import ModelFn, Params, StepSpec
from polytag.training.step.variable_store import ConstantStore

BATCH = 16
_FEWEST_PER_TAG, _MOST_TAGS = 10, 300  # The fewest positives, and the fewest negatives.
_STEP_COST, _PATCH_COST, _TAG_COST = 3e8, 1e5, 1.5e3  # As multiply-adds; measured on two cores.
_SAMPLED_IMAGES, _SAMPLED_TOKENS, _AT_A_TIME = 96, 12_000, 16


@dataclass(frozen=True)
class Recipe:
    epochs: int
    steps: tuple[int, int]  # The fewest and the most.
    seen_patches: float  # Each step sees a random share of them, which is quicker.
    rate: float = 3e-3
    block_rate: float = 1e-4
    weight_decay: float = 0.3

    def steps_for(self, images: int) -> int:
        """Takes the images of all folds."""
        return int(np.clip(self.epochs * 0.8 * images / BATCH, *self.steps))


RECIPES = {
    attention.ATTENTION: Recipe(13, (300, 1200), 1.0),
    attention.TUNED: Recipe(3, (200, 1500), 0.5, rate=2e-3),
}


def attention_multiply_adds(images: int, patches: int, classes: int) -> float:
    """Returns the work of a transformer that takes as long as all members of the attention head."""
    recipe = RECIPES[attention.ATTENTION]
    per_patch = _PATCH_COST + _TAG_COST * min(classes, _MOST_TAGS)
    per_step = _STEP_COST + BATCH * recipe.seen_patches * patches * per_patch
    return FOLDS * recipe.steps_for(images) * per_step


def trainable_tags(labels: Labels) -> np.ndarray:
    """Returns the commonest classes. A rare one is better served by its few photos themselves."""
    positives = labels.totals(lambda cells: cells >= POSITIVE_FROM)
    counts = np.minimum(positives, labels.totals(lambda cells: cells >= 0) - positives)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_TAGS]
    return np.sort(commonest[counts[commonest] >= _FEWEST_PER_TAG])


@dataclass
class _Member(ModelFn):
    """Its inputs are rows of `tokens`, and its variables are named as within a member."""

    head: PatchAttention
    tokens: np.ndarray
    projection: Arrays
    recipe: Recipe

    def relative_rate(self, name: str) -> float:
        return self.recipe.block_rate / self.recipe.rate if name.startswith("blocks/") else 1.0

    def logits(self, tokens: tf.Tensor, context: Context) -> tf.Tensor:
        if self.head.tunes_blocks:
            fixed = Context(lambda name, *_, **__: tf.constant(self.projection[name]))
            tokens = self.head.project(self.head.tuned(tokens, context), fixed)
        return self.head.logits(tokens, context)

    def build(self, features: Any, labels: Any, mode: str, params: Params) -> StepSpec:
        context = Context(params.variable, training=True, step=params.step)
        logits = self.logits(features["inputs"], context)
        cells = Bce()(logits, tf.where(params.valid[:, None], labels, -1.0))
        return StepSpec(logits, tf.reduce_sum(cells) / params.batch_size)

    def with_tokens(self, features: Any, labels: Any) -> Any:
        """Looks up a batch's tokens. Which of them it sees follows from the batch's images."""
        _, count, width = self.tokens.shape
        seen = math.ceil(self.recipe.seen_patches * count)

        def look_up(rows: np.ndarray) -> np.ndarray:
            chosen = np.sort(np.random.default_rng(rows).permutation(count)[:seen])
            return self.tokens[rows[:, None], chosen].astype(np.float32, copy=False)

        rows = features["inputs"]
        tokens = tf.numpy_function(look_up, [rows], tf.float32, stateful=False)
        return features | {"inputs": tf.ensure_shape(tokens, [rows.shape[0], seen, width])}, labels


class HeadTrainer:
    """Learns the `classes` from all images of `split`, whose patches the cache should have."""

    def __init__(
        self, name: str, frozen: FrozenFeatures, split: Split, labels: Labels, classes: np.ndarray
    ) -> None:
        self._frozen, self._split, self._folds = frozen, split, labels.folds
        parts = labels.in_parts(np.arange(len(labels)))
        self._labels = np.concatenate([labels.dense(rows)[:, classes] for rows in parts], dtype="f")
        head = PatchAttention(name, frozen.model.backbone, len(classes), axes=0)
        sample = frozen.patches(split.subset(evenly(np.arange(len(split)), _SAMPLED_IMAGES)))
        tokens = np.concatenate([head.frozen_tokens(each[None].astype("f"))[0] for each in sample])
        chosen = np.random.default_rng(0).permutation(len(tokens))[:_SAMPLED_TOKENS]
        projection = attention.projection_for(tokens[chosen])
        head = replace(head, axes=len(projection[attention.OFFSET]))
        self._member = _Member(head, self._tokens(head, projection), projection, RECIPES[name])
        self.weights = {prefix_of(name) + key: value for key, value in projection.items()}

    def _tokens(self, head: PatchAttention, projection: Arrays) -> np.ndarray:
        """Returns what no step changes: projected tokens, or else the input of the tuned blocks."""
        context, count = Context(ConstantStore(0, projection).get), len(self._split)

        @tf.function(autograph=False, reduce_retracing=True)
        def fixed_part(halves: tf.Tensor) -> tf.Tensor:
            patches = tf.cast(
                tf.ensure_shape(halves, [None, *self._frozen.patch_shape]), tf.float32
            )
            if head.tunes_blocks:
                return head.before_last_blocks(patches)
            return head.project(head.frozen_tokens(patches), context)

        found = None
        for start in progress(range(0, count, _AT_A_TIME), desc="patches", unit="batch"):
            rows = np.arange(start, min(count, start + _AT_A_TIME))
            part = fixed_part(self._frozen.patches(self._split.subset(rows))).numpy()
            if found is None:
                kind = np.float16 if head.tunes_blocks else np.float32
                found = scratch_array(count, part[0].size, kind).reshape(count, *part.shape[1:])
            found[rows] = part
        assert found is not None
        return found

    def lengthen(self, times: int) -> None:
        """Multiplies the steps of the members that are trained from now on."""
        steps = times * self._member.recipe.steps_for(len(self._split))
        self._member.recipe = replace(self._member.recipe, steps=(steps, steps))

    def train(self, fold: int, work: Path) -> None:
        """Trains the member that does without this fold, and adds it to `weights`."""
        member, model = self._member, self._frozen.model
        engine = lone_engine(model.engine, self._frozen.devices, self._frozen.sharing.workers)
        recipe, rows = member.recipe, np.flatnonzero(self._folds != fold)
        source, known = ArrayInput((rows, cells := self._labels[rows])), self._labels[rows] >= 0
        start = model.backbone.tuning_start(model.weights) if member.head.tunes_blocks else {}
        start[attention.BIAS] = prior_log_odds((cells >= POSITIVE_FROM).sum(0), known.sum(0))
        decisive = {"keys": self._split.feature_keys(), "rows": rows, "labels": cells}
        decisive["recipe"] = np.hstack(astuple(recipe))
        folder = work / f"{member.head.name}-{digest_of(decisive | member.projection)}"
        numbers = {"lr": recipe.rate, "weight_decay": recipe.weight_decay, "random_seed": fold}
        numbers |= {"max_iter": recipe.steps_for(len(self._split))}
        numbers |= {"snapshot": 50 if member.head.tunes_blocks else 500}
        config = side_config(folder, len(rows), engine.replicas, BATCH, **numbers)
        title = f"{member.head.name} head, member {fold + 1}"
        trained = SideRun(title, config, source, start).train(
            engine,
            member,
            lambda *share: source.training(*share).map(member.with_tokens).prefetch(2),
        )
        prefix = prefix_of(member.head.name) + member_prefix(fold)
        self.weights |= {prefix + name: value for name, value in trained.items()}

    def held_out_logits(self, fold: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the fold's rows, and what its member says of them."""
        prefix = prefix_of(self._member.head.name) + member_prefix(fold)
        context = Context(ConstantStore(0, self.weights).get).within(prefix)
        rows, tokens = np.flatnonzero(self._folds == fold), self._member.tokens
        logits = tf.function(
            lambda inputs: self._member.logits(inputs, context),
            input_signature=[tf.TensorSpec([None, *tokens.shape[1:]])],
            autograph=False,
        )
        parts = np.array_split(rows, -(-len(rows) // _AT_A_TIME))
        return rows, np.concatenate([logits(tokens[part].astype("f")) for part in parts])
