"""Writes a SavedModel that takes encoded images, and for a ResNet a Keras file."""

from pathlib import Path

import tensorflow as tf

from polytag.data_processing.pipeline.strict_decoding import strict_view
from polytag.models.backbones.resnet import ResNet
from polytag.models.context import Context
from polytag.models.keras_copy import KERAS_HEADS, keras_model
from polytag.support.errors import is_disk_failure, op_cause
from polytag.tagger.model.export_format import KERAS_FILE
from polytag.tagger.model.trained_model import TrainedModel
from polytag.training.step.variable_store import VariableStore


def _save(model: TrainedModel, folder: Path) -> None:
    store, model_fn, settings = VariableStore(0, model.weights), model.model_fn, model.preprocessing
    square = tf.TensorSpec([settings.size, settings.size, settings.channels], tf.uint8)

    def view(data: tf.Tensor) -> tf.Tensor:
        return strict_view(data, settings, model.pixel_range)

    # TensorFlow Serving's REST API decodes base64 for names that end in "_bytes".
    def serve(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        views = tf.map_fn(view, image_bytes, fn_output_signature=square)
        found = model_fn.predictions({"image": views}, Context(store.get, shared=True))
        # Serving wants every output to have a row per image.
        names = tf.broadcast_to(model.classes.names, tf.shape(found["scores"]))
        return {"scores": found["scores"], "class_names": names, "features": found["features"]}

    signature = [tf.TensorSpec([None], tf.string, name="image_bytes")]
    module = tf.Module()
    module.serve = tf.function(serve, input_signature=signature, autograph=False)
    traced = module.serve.get_concrete_function()
    module.weights = list(store.variables.values())
    tf.saved_model.save(module, str(folder), {"serving_default": traced})


def write_saved_model(model: TrainedModel, folder: Path) -> None:
    try:
        _save(model, folder)
    except tf.errors.OpError as error:
        if not is_disk_failure(error):
            raise
        raise OSError(0, op_cause(error).rpartition("; ")[2], str(folder)) from None
    # Keras has no stock layers for groups or a hierarchy.
    is_plain = type(model.head) in KERAS_HEADS and not model.describe().structure
    if isinstance(model.backbone, ResNet) and is_plain:
        size, softmax = model.config.image_size, model.model_fn.softmax_scores
        keras_model(model.backbone, model.head, model.weights, size, softmax).save(
            folder / KERAS_FILE
        )
