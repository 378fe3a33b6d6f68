"""Leaves the calling program's logging, warnings and random generators as they were."""

import contextlib
import copy
import importlib
import logging
import random
import warnings
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.context import context

from polytag.support.console import messages_shown

# Neither TensorFlow nor Keras has a public way to read its seeds back, so these are private.
_BACKEND = importlib.import_module("keras.src.backend")
_KERAS = (
    getattr(_BACKEND, "_SEED_GENERATOR", None) or _BACKEND.common.global_state.GLOBAL_STATE_TRACKER
)
_KERAS_SEEDS = ("generator", "global_random_seed", "global_seed_generator")


@contextlib.contextmanager
def preserving_global_state() -> Iterator[None]:
    with messages_shown(), warnings.catch_warnings(), contextlib.ExitStack() as afterwards:
        afterwards.callback(random.setstate, random.getstate())
        afterwards.callback(np.random.set_state, np.random.get_state(legacy=False))
        for owner, names in ((context(), ("_seed", "_rng")), (_KERAS, _KERAS_SEEDS)):
            for name in names:
                seed = getattr(owner, name, None)
                seed = copy.copy(seed) if isinstance(seed, random.Random) else seed
                afterwards.callback(setattr, owner, name, seed)
        if not tf.get_logger().level:  # An Estimator warns of its own deprecation at length.
            afterwards.callback(tf.get_logger().setLevel, logging.NOTSET)
            tf.get_logger().setLevel(logging.ERROR)
        yield
