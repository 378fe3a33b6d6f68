"""A tiny network takes no time to run, and seconds to build. These spare the tests some of that."""

import functools

import tensorflow as tf
from tensorflow.python.util import tf_stack

from polytag.data_processing.pipeline import input_fn
from polytag.models.heads import distilled
from polytag.support.arrays import digest_of
from polytag.tagger.export import saved_model


def _traced_once(view, tensors):
    """The first arguments of `view` are that many tensors, and the others its settings."""

    @functools.cache
    def traced(*settings):
        return tf.function(lambda *inputs: view(*inputs, *settings), autograph=False)

    return lambda *arguments: traced(*arguments[tensors:])(*arguments[:tensors])


def share_graphs():
    """Every pipeline and SavedModel holds the same decoders."""
    input_fn.evaluation_view = _traced_once(input_fn.evaluation_view, 1)
    input_fn.training_view = _traced_once(input_fn.training_view, 2)
    saved_model.strict_view = _traced_once(saved_model.strict_view, 1)


def share_distilled_heads():
    """Many tests export the same fit, and each export distils its head six times."""
    distil, done = distilled.distil, {}

    def once(weights, prefix):
        if (key := (digest_of(weights), prefix)) not in done:
            done[key] = distil(weights, prefix)
        return dict(done[key])

    distilled.distil = once


def skip_stack_traces():
    """TensorFlow records where each op was made, and pytest's stack is deep."""
    here = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: here
    tf.debugging.disable_traceback_filtering()


def optimise_graphs(wanted):
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not wanted})
