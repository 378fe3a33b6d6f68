"""A trained tagger in the formats that servers load."""

from pathlib import Path

import tensorflow as tf

from polytag.data_processing.pipeline.preprocessing import evaluation_view
from polytag.models.backbones.resnet import ResNet
from polytag.models.keras_copy import KERAS_HEADS, keras_model
from polytag.support.files import write_json
from polytag.tagger.trained_model import TrainedModel
from polytag.training.step.variable_store import VariableStore

KERAS_FILE, DESCRIPTION = "model.keras", "polytag.json"


def _save_serving_model(model: TrainedModel, folder: Path) -> None:
    store, model_fn, settings = VariableStore(0, model.weights), model.model_fn, model.preprocessing
    square = tf.TensorSpec([settings.size, settings.size, settings.channels], tf.uint8)

    # TensorFlow Serving's REST API decodes base64 for names that end in "_bytes".
    def serve(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        views = tf.map_fn(
            lambda data: evaluation_view(data, settings), image_bytes, fn_output_signature=square
        )
        found = model_fn.infer(({"image": views},), store)["predictions"]
        # Serving wants every output to have a row per image.
        names = tf.broadcast_to(model.classes.names, tf.shape(found["scores"]))
        return {"scores": found["scores"], "class_names": names, "features": found["features"]}

    signature = [tf.TensorSpec([None], tf.string, name="image_bytes")]
    module = tf.Module()
    module.serve = tf.function(serve, input_signature=signature, autograph=False)
    traced = module.serve.get_concrete_function()
    module.weights = list(store.variables.values())
    tf.saved_model.save(module, str(folder), {"serving_default": traced})


def export(model: TrainedModel, folder: Path) -> None:
    """Fills `folder` with a SavedModel, its description, and for a ResNet a Keras file."""
    _save_serving_model(model, folder)
    if isinstance(model.backbone, ResNet) and type(model.head) in KERAS_HEADS:
        size, softmax = model.config.image_size, model.model_fn.softmax_scores
        keras_model(model.backbone, model.head, model.weights, size, softmax).save(
            folder / KERAS_FILE
        )
    write_json(
        folder / DESCRIPTION,
        {
            "format_version": 1,
            "classes": model.classes.names,
            "thresholds": None if model.thresholds is None else model.thresholds.tolist(),
            "preprocessing": model.preprocessing.description(),
        },
    )
