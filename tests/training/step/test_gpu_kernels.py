"""An op without a GPU kernel runs on the host without a word, and each step then waits for it."""

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from polytag.models import cpu_convolutions
from polytag.training.engines import native
from tests.helpers import TRANSFORMERS, train

pytestmark = [
    pytest.mark.engines,
    pytest.mark.usefixtures("optimised", "tiny"),
    pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build has no GPU kernels"),
]
RECIPES = {
    "mlimages": {},
    "mining": {"ohem": "batch", "head": "cosine", "precision": "bfloat16", "clip_norm": 1},
    "scratch": {"recipe": "scratch", "precision": "float16", "grad_accum_steps": 2},
    "mobilenet": {"architecture": "mobilenetv3"},
    "finetune": {"recipe": "finetune", "pretrain_ckpt": TRANSFORMERS / "dinov2", "ema_decay": 0.9},
}


def has_gpu_kernel(node):
    def allows(constraint):
        value = node.attr[constraint.name]
        return set(value.list.type or [value.type]) <= set(constraint.allowed_values.list.type)

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
    )


def left_to_the_host(function):
    """The ops, in called functions too, that nobody put on the host and that a GPU cannot run."""
    graph = function.get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return {
        f"{node.op} ({node.name})"
        for node in nodes
        if "CPU" not in node.device and node.op != "Placeholder" and not has_gpu_kernel(node)
    }


class Traced(Exception):
    pass


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gpu_can_run_the_whole_step(recipe, data, tmp_path, monkeypatch):
    def trace(step, run_step, batches, driver):
        raise Traced(run_step)

    monkeypatch.setattr(native, "_take_steps", trace)
    monkeypatch.setattr(cpu_convolutions, "has_no_gpu", lambda: False)
    with pytest.raises(Traced) as caught:
        train(
            data_dir=data,
            model_dir=tmp_path,
            engine="native",
            augment_on="device",
            **RECIPES[recipe],
        )
    assert left_to_the_host(caught.value.args[0]) == set()


def test_the_walk_finds_a_missing_op_and_a_missing_type():
    @tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
    def step(text):
        def branch():
            return tf.cumsum(tf.io.decode_raw(text, tf.int8, name="op"), name="type")

        return tf.cond(tf.random.uniform([]) > 0, branch, lambda: tf.zeros([1], tf.int8))

    assert left_to_the_host(step) == {"DecodeRaw (cond/op)", "Cumsum (cond/type)"}
