"""What the heads that attend to patches say of each image. Unlike patches, votes are small."""

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from polytag.data_processing.records.split import Split
from polytag.models.context import Context
from polytag.models.heads.attention import KEPT, MIX, PatchAttention, prefix_of
from polytag.support.arrays import Arrays, digest_of
from polytag.support.console import progress
from polytag.support.vector_cache import VectorCache
from polytag.tagger.inference.frozen_features import FrozenFeatures
from polytag.training.step.variable_store import ConstantStore

_AT_A_TIME = 16


def trained_weights(weights: Arrays, name: str) -> Arrays:
    """Returns those of the head of that name, without its mix, which each refit chooses anew."""
    prefix = prefix_of(name)
    own = (key for key in weights if key.startswith(prefix) and not key.endswith((MIX, KEPT)))
    return {key: weights[key] for key in own}


class Ballot:
    """Computes or looks up the votes of these heads, whose weights are among `weights`."""

    def __init__(
        self, frozen: FrozenFeatures, voters: list[PatchAttention], weights: Arrays
    ) -> None:
        self._frozen, self._voters = frozen, voters
        recipes = ((*frozen.recipe, digest_of(trained_weights(weights, v.name))) for v in voters)
        sizes = (each.members * each.tags for each in voters)
        self.caches = list(map(VectorCache, recipes, sizes))
        context = Context(ConstantStore(0, weights).get)

        def vote(patches: tf.Tensor) -> list[tf.Tensor]:
            return [each.votes(patches, context.within(prefix_of(each.name))) for each in voters]

        signature = [tf.TensorSpec([None, *frozen.patch_shape])]
        self._vote = tf.function(vote, input_signature=signature, autograph=False)

    def _patches(
        self, split: Split, positions: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields batches of positions with their patches, first those that the cache has."""
        frozen, keys = self._frozen, split.feature_keys()
        is_cached = frozen.patch_cache.has(keys[positions])
        cached, lacking = positions[is_cached], [positions[~is_cached]]
        for start in progress(range(0, len(cached), _AT_A_TIME), desc="votes", unit="batch"):
            rows, found = frozen.patch_cache.read(keys[part := cached[start : start + _AT_A_TIME]])
            lacking.append(part[~found])
            if found.any():
                yield part[found], rows[found].reshape(-1, *frozen.patch_shape).astype(np.float32)
        yield from frozen.computed(split, np.concatenate(lacking), with_patches=True)

    def of(
        self, split: Split, wanted: np.ndarray, is_late: Callable[[], bool] = lambda: False
    ) -> list[np.ndarray]:
        """Returns each head's logits, [images, members, tags], with NaN where it has not voted.

        It computes the missing ones at the positions `wanted`, until `is_late`.
        """
        keys = split.feature_keys()
        done = np.all([cache.read(keys[wanted])[1] for cache in self.caches], 0)
        for part, patches in self._patches(split, wanted[~done]) if self.caches else ():
            for cache, votes in zip(self.caches, self._vote(patches), strict=True):
                cache.add(keys[part], votes.numpy().reshape(len(part), -1))
            if is_late():
                break
        results = []
        for cache, voter in zip(self.caches, self._voters, strict=True):
            rows, found = cache.read(keys)
            rows[~found] = np.nan
            results.append(rows.reshape(-1, voter.members, voter.tags))
        return results


def mean_votes(frozen: FrozenFeatures, split: Split) -> dict[str, np.ndarray]:
    """Returns `Features.votes` for the model. Call it first, since its pass gives features too."""
    voters = list(frozen.model.head.voters)
    found = Ballot(frozen, voters, frozen.model.weights).of(split, np.arange(len(split)))
    return {voter.name: votes.mean(1) for voter, votes in zip(voters, found, strict=True)}
