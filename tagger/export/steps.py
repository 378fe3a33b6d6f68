"""The steps of an export: write the network, load and compare it, and describe it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from polytag.support.console import log
from polytag.support.errors import UserError, quoted
from polytag.support.extras import needing
from polytag.tagger.export import comparison
from polytag.tagger.export.calibration import calibrated
from polytag.tagger.export.eight_bits import LARGEST_VALUE, LARGEST_VALUE_IN_ONNX_BACKBONE
from polytag.tagger.export.folder import write_description
from polytag.tagger.export.graph import portable_graph
from polytag.tagger.export.int8_cost import cost_in_words, measure_cost, sample_inputs
from polytag.tagger.export.int8_images import Int8Images
from polytag.tagger.export.litert_file import write_litert
from polytag.tagger.export.model_card import descriptors_held, model_card
from polytag.tagger.export.recipe import preprocessing_steps, tagging_rule
from polytag.tagger.export.saved_model import write_saved_model
from polytag.tagger.inference.litert_runtime import LiteRtRuntime, interpreter_type
from polytag.tagger.inference.onnx_runtime import OnnxRuntime
from polytag.tagger.inference.runtime import Runtime
from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime, description_of
from polytag.tagger.model.description import CARD, FILES, Description
from polytag.tagger.model.own_records import seen_images
from polytag.tagger.model.trained_model import TrainedModel

_CPU = "/device:CPU:0"  # A GPU's products are less exact than the comparison.


@contextlib.contextmanager
def _converting(kind: str) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, MemoryError):
        raise
    except Exception as error:  # Converters and runtimes raise many kinds.
        raise UserError(f"the conversion to {kind} failed: {quoted(str(error), 600)}") from None


def _converted(model: TrainedModel, kind: str, path: Path, samples: np.ndarray | None) -> Runtime:
    """Writes the network, and opens it again."""
    log.info("converting to %s", kind)
    graph = portable_graph(model)
    if samples is not None:
        top = LARGEST_VALUE_IN_ONNX_BACKBONE if kind == "onnx" else LARGEST_VALUE
        graph = calibrated(graph, samples, top)
    if kind == "litert":
        interpreter_type()  # So that its lack shows before the work.
        with _converting(kind):
            write_litert(graph, model.preprocessing, path, int8=samples is not None)
            return LiteRtRuntime(path)
    with needing("onnx", "--format onnx"):
        from polytag.tagger.export.onnx_file import write_onnx
    with _converting(kind):
        write_onnx(graph, model.classes.names, path, samples)
        return OnnxRuntime(path, gpu=False)


def _describe(
    model: TrainedModel,
    description: Description,
    kind: str,
    cost: dict[str, Any] | None,
    folder: Path,
) -> None:
    content = description.content()
    content["preprocessing"] |= {
        "steps": preprocessing_steps(description),
        "inside_the_network": {"mean": list(model.backbone.mean), "std": list(model.backbone.std)},
    }
    about = {
        "format": kind,
        "int8": cost,
        "training_descriptors": descriptors_held(model),
        "rule": tagging_rule(description),
    }
    about |= {"target": model.target._asdict()} if model.target else {}
    about |= {"renumbered": True} if model.classes.renumbered else {}
    write_description(folder, about | content | {"weights": model.provenance()})


def export(
    model: TrainedModel, source: str, kind: str, folder: Path, int8: Int8Images | None = None
) -> list[str]:
    """Fills `folder` with the model of `source`, and returns what the comparison found."""
    description, cost, path = description_of(model), None, folder / FILES[kind][0]
    samples = sample_inputs(int8.samples, description) if int8 else None
    with tf.device(_CPU):
        reference = TensorFlowRuntime(model, source, [_CPU])  # It refuses weights that do not fit.
        if kind == "savedmodel":
            write_saved_model(model, folder)
        else:
            network = _converted(model, kind, path, samples)
        if int8 and samples is not None:
            comparison.check_int8(network, samples[:8], reference)
            cost = measure_cost(model, description, int8, samples, (reference, network))
        elif kind == "savedmodel":
            gap = comparison.compare_saved_model(folder, description, reference)
        else:
            gap = comparison.compare_network(network, description, reference)
    (folder / CARD).write_text(model_card(model, source, description, kind, cost), "utf-8")
    if seen := seen_images(model, source):
        dataclasses.replace(seen, chosen_on=model.choices).write(folder)
    _describe(model, description, kind, cost, folder)
    if cost:
        return cost_in_words(cost)
    bound = 10 ** np.ceil(np.log10(max(gap, 1e-7)))
    return [f"Loaded again, it gives the model's scores on test pictures, within {bound:.0e}."]
