"""Makes logits agree with the tags' groups and hierarchy, in ops that every export format has."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from polytag.models.ops import softplus

_LEAST_REST = 1e-7  # Of a group's other tags, beside its best. Less is lost in float32.


def _within_groups(logits: tf.Tensor, one_of: Sequence[Sequence[int]]) -> tf.Tensor:
    """Each logit becomes the log-odds of its tag's share in the group's sum of scores.

    A softmax of the logits would count the evidence twice: for a tag, and against its rivals.
    """
    parts, places, count = [logits], np.arange(logits.shape[1]), logits.shape[1]
    for members in map(list, one_of):
        own = -softplus(-tf.gather(logits, members, axis=1))
        own -= tf.reduce_max(own, 1, keepdims=True)
        rest = tf.reduce_sum(tf.exp(own), 1, keepdims=True) - tf.exp(own)
        parts.append(own - tf.math.log(tf.maximum(rest, _LEAST_REST)))
        places[members], count = count + np.arange(len(members)), count + len(members)
    return tf.gather(tf.concat(parts, 1), places.astype(np.int32), axis=1)


def _subtrees(parents: Sequence[int]) -> tuple[list[int], np.ndarray]:
    """Returns an order in which descendants follow their class, and the size of each subtree."""
    children: dict[int, list[int]] = {}
    for child, parent in enumerate(parents):
        children.setdefault(parent, []).append(child)
    order, waiting, sizes = [], [*children[-1]], np.ones(len(parents), int)
    while waiting:
        order.append(waiting.pop())
        waiting += children.get(order[-1], [])
    for index in reversed(order):
        if parents[index] >= 0:
            sizes[parents[index]] += sizes[index]
    return order, sizes


def _lifted(logits: tf.Tensor, parents: Sequence[int], kept: Sequence[int]) -> tf.Tensor:
    """Raises each class but the `kept` ones to the highest logit among its descendants.

    A subtree is a range of `_subtrees`' order, which two windows of a power of two cover.
    """
    order, sizes = _subtrees(parents)
    sizes[list(kept)] = 1
    starts, count = np.argsort(order), len(order)
    windows, levels = [tf.gather(logits, order, axis=1)], np.log2(sizes).astype(int)
    for level in range(levels.max()):
        ahead = np.minimum(np.arange(count) + 2**level, count - 1).astype(np.int32)
        windows.append(tf.maximum(windows[-1], tf.gather(windows[-1], ahead, axis=1)))
    first, table = levels * count + starts, tf.concat(windows, 1)
    places = (each.astype(np.int32) for each in (first, first + sizes - 2**levels))
    return tf.maximum(*(tf.gather(table, each, axis=1) for each in places))


def structured_logits(
    logits: tf.Tensor, one_of: Sequence[Sequence[int]], parents: Sequence[int]
) -> tf.Tensor:
    """Their sigmoids sum to one in each group. Outside groups, no parent's is below a child's."""
    if one_of:
        logits = _within_groups(logits, one_of)
    grouped = [index for group in one_of for index in group]
    return _lifted(logits, parents, grouped) if parents else logits
