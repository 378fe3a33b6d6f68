"""The steps of an export: write the network, load and compare it, and describe it."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from polytag.data_processing.sources.annotations import Annotations
from polytag.data_processing.sources.labelled_photos import read_photos
from polytag.evaluation.familiarity import Familiarity
from polytag.models.backbones.mobilenet import MobileNet
from polytag.models.backbones.resnet import ResNet
from polytag.models.eight_bits import TOP_IN_ONNX, TOP_VALUE
from polytag.models.heads import exemplars
from polytag.models.heads.linear import Linear
from polytag.models.heads.mlp import Mlp
from polytag.settings.commands import ExportOptions
from polytag.settings.config import Config
from polytag.support.console import log
from polytag.support.errors import UsageError, UserError, quoted, working_on
from polytag.support.extras import needing
from polytag.tagger.export import comparison
from polytag.tagger.export.calibration import calibrated
from polytag.tagger.export.folder import new_export, write_description
from polytag.tagger.export.graph import portable_graph
from polytag.tagger.export.int8_cost import LARGE_COST, cost_in_words, measure_cost, sample_inputs
from polytag.tagger.export.int8_images import Int8Images, held_out_split, int8_images
from polytag.tagger.export.litert_file import write_integer_litert, write_litert
from polytag.tagger.export.model_card import descriptors_held, model_card
from polytag.tagger.export.recipe import preprocessing_steps, scoring_rule, tagging_rule
from polytag.tagger.export.saved_model import write_saved_model
from polytag.tagger.export.shipped_head import head_cost_in_words, shipped_model
from polytag.tagger.inference.litert_runtime import LiteRtRuntime, interpreter_type
from polytag.tagger.inference.onnx_runtime import OnnxRuntime
from polytag.tagger.inference.opening import OpenedModel, open_trained
from polytag.tagger.inference.runtime import Runtime
from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime
from polytag.tagger.model.export_format import CARD, FAMILIARITY, FILES, as_content
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.engines.failures import explained_failures

_CPU = "/device:CPU:0"  # A GPU's products are less exact than the comparison.
_MOST_INT8_ERROR = 0.2


class Exported(NamedTuple):
    folder: Path
    sizes: dict[Path, int]  # Of its files, by their paths within the folder.
    score_gap: float  # In float32, the largest difference from the model's scores on test pictures.
    int8_cost: dict[str, Any] | None
    head_cost: dict[str, Any] | None  # As `shipped_model` returns it.

    def costs(self) -> list[str]:
        head = [] if self.head_cost is None else head_cost_in_words(self.head_cost)
        return head + (cost_in_words(self.int8_cost) if self.int8_cost else [])

    @property
    def is_costly(self) -> bool:
        int8, head = self.int8_cost or {}, self.head_cost or {}
        return (
            max(int8.get("float_mAP", 0) - int8.get("int8_mAP", 0), head.get("mAP", 0)) > LARGE_COST
        )


@contextlib.contextmanager
def _converting(kind: str) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, MemoryError):
        raise
    except Exception as error:  # Converters and runtimes raise many kinds.
        raise UserError(f"the conversion to {kind} failed: {quoted(str(error), 600)}") from None


def _converted(
    model: TrainedModel,
    kind: str,
    path: Path,
    samples: np.ndarray | None,
    rounds_inputs: bool = True,
) -> Runtime:
    """Writes the network, and opens it again."""
    log.info("converting to %s", kind)
    graph = portable_graph(model)
    if samples is not None:
        top = TOP_IN_ONNX if kind == "onnx" and rounds_inputs else TOP_VALUE
        graph = calibrated(graph, samples, top)
    log.info("writing %s", path.name)
    if kind == "litert":
        interpreter_type()  # So that its lack shows before the work.
        with _converting(kind):
            write_litert(graph, model.preprocessing, path, int8=samples is not None)
            return LiteRtRuntime(path, model.describe())
    with needing("onnx", "--format onnx"):
        from polytag.tagger.export.onnx_file import write_onnx
    with _converting(kind):
        write_onnx(graph, model.classes.names, path, samples, rounds_inputs)
        return OnnxRuntime(path, gpu=False)


def _quantized(
    model: TrainedModel, kind: str, path: Path, samples: np.ndarray, reference: Runtime
) -> Runtime:
    """A deep network can magnify the noise of ONNX's fixed ranges. It then does without them."""
    runtime = _converted(model, kind, path, samples)
    error = comparison.int8_error(runtime, few := samples[:8], reference)
    if kind == "onnx" and not error <= _MOST_INT8_ERROR:
        log.info(
            "integer products move the features by %.2g of their length; rounding only the weights",
            error,
        )
        del runtime
        runtime = _converted(model, kind, path, samples, rounds_inputs=False)
        error = comparison.int8_error(runtime, few, reference)
    comparison.check_int8(error)
    return runtime


def _in_integers(
    model: TrainedModel, path: Path, samples: np.ndarray, reference: Runtime
) -> Runtime:
    log.info("converting to litert, all in integers")
    interpreter_type()  # So that its lack shows before the work.
    graph = calibrated(portable_graph(model, for_integers=True), samples, TOP_VALUE)
    with _converting("litert"):
        write_integer_litert(graph, samples, path)
        runtime = LiteRtRuntime(path, model.describe())
    comparison.check_int8(comparison.int8_error(runtime, samples[:8], reference))
    return runtime


def _check_for_integers(model: TrainedModel, source: str) -> None:
    """Attention, norms of vectors and exponentials lose too much in eight bits."""
    is_plain = type(model.head) in (Linear, Mlp) and not exemplars.are_in(model.weights)
    if not (is_plain and isinstance(model.backbone, MobileNet | ResNet)):
        raise UserError(
            "--full_integer needs a MobileNet or a ResNet, a linear or mlp head, and no exemplars; "
            f"`polytag distill --model_dir {source}` makes one"
        )


def _describe(
    opened: OpenedModel, shipped: TrainedModel, options: ExportOptions, exported: Exported
) -> None:
    description, folder, kind = shipped.describe(), exported.folder, options.format
    if seen := opened.seen if options.keep_exemplars else None:
        dataclasses.replace(seen, chosen_on=shipped.choices).write(folder)
    card = model_card(opened, shipped, options, exported.costs(), bool(seen))
    (folder / CARD).write_text(card, "utf-8")
    if familiarity := Familiarity.among(shipped.weights):
        arrays: dict[str, Any] = familiarity.arrays()
        np.savez(buffer := io.BytesIO(), **arrays)
        (folder / FAMILIARITY).write_bytes(buffer.getvalue())
    content = as_content(description)
    content["preprocessing"] |= {
        "steps": preprocessing_steps(description),
        "inside_the_network": {
            "mean": list(shipped.backbone.mean),
            "std": list(shipped.backbone.std),
        },
    }
    about: dict[str, Any] = {"format": kind, "int8": exported.int8_cost}
    about |= {"distillation": exported.head_cost, "training_descriptors": descriptors_held(shipped)}
    about |= {"rule": tagging_rule(description), "feature_width": shipped.trace()[1]}
    about |= {"scores_from_logits": scoring_rule(description)} if options.full_integer else {}
    write_description(folder, about | content | {"weights": opened.origin["weights"]})


def write_network(
    model: TrainedModel,
    source: str,
    kind: str,
    folder: Path,
    int8: Int8Images | None = None,
    full_integer: bool = False,
) -> tuple[float, dict[str, Any] | None]:
    """Writes the model of `source` and checks it in its runtime. Returns `Exported`'s figures."""
    description, gap, cost, path = model.describe(), 0.0, None, folder / FILES[kind][0]
    with tf.device(_CPU):
        samples = sample_inputs(int8.samples, description) if int8 else None
        reference = TensorFlowRuntime(model, source, [_CPU])  # It refuses weights that do not fit.
        if kind == "savedmodel":
            write_saved_model(model, folder)
            gap = comparison.compare_saved_model(folder, description, reference)
        elif int8 and samples is not None:
            if full_integer:
                runtime = _in_integers(model, path, samples, reference)
            else:
                runtime = _quantized(model, kind, path, samples, reference)
            cost = measure_cost(model, int8, samples, reference, runtime)
        else:
            runtime = _converted(model, kind, path, None)
            gap = comparison.compare_network(runtime, description, reference)
    return gap, cost


def _check(config: Config, annotations: Annotations, options: ExportOptions, output: Path) -> None:
    if options.quantize and options.format == "savedmodel":
        raise UsageError("--quantize needs --format onnx or --format litert")
    if options.full_integer and not (options.quantize and options.format == "litert"):
        raise UsageError("--full_integer needs --format litert and --quantize")
    if annotations.images and not (options.quantize or _has_labels(annotations)):
        raise UsageError("--images is for --quantize, unless it comes with --labels")
    if "data_dir" in config.given and annotations.has_images:
        raise UsageError("give either --images or --data_dir")
    if output == Path(config.model_dir).expanduser().resolve():
        raise UserError(f"{output} is the model folder; give the export a folder of its own")


def _has_labels(annotations: Annotations) -> bool:
    return bool(
        annotations.labels or annotations.format or annotations.tfds_name or annotations.in_memory
    )


def export_model(config: Config, annotations: Annotations, options: ExportOptions) -> Exported:
    """The annotations, or else the flags' records, are for measuring it and calibrating int8."""
    _check(config, annotations, options, output := Path(options.output).expanduser().resolve())
    with new_export(output, options.format, options.overwrite) as folder:
        opened, images, head_cost = open_trained(config.model_dir, config), None, None
        model = opened.trained
        assert model
        if options.full_integer:
            _check_for_integers(model, config.model_dir)
        labelled = read_photos(annotations, model.pixel_range) if _has_labels(annotations) else {}
        if options.quantize:
            images = int8_images(model, config, annotations.images, labelled)
        with explained_failures(config.model_dir), working_on(folder):
            if descriptors_held(model) and not options.keep_exemplars:
                model, head_cost = shipped_model(opened, held_out_split(model, config, labelled))
            gap, cost = write_network(
                model, config.model_dir, options.format, folder, images, options.full_integer
            )
            _describe(
                opened, model, options, exported := Exported(folder, {}, gap, cost, head_cost)
            )
        sizes = {p.relative_to(folder): p.stat().st_size for p in folder.rglob("*") if p.is_file()}
    return exported._replace(folder=output, sizes=sizes)
