"""Compares an export, as its runtime loads it, with the model."""

import io
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from polytag.data_processing.images.decoding import decode_photo
from polytag.data_processing.images.preprocessing import preprocess
from polytag.support.errors import UserError
from polytag.tagger.inference.runtime import Outputs, Runtime
from polytag.tagger.model.description import Description
from polytag.tagger.model.export_format import OUTPUTS

TOLERANCE = 1e-3
_BROKEN_INT8 = 0.5  # Its features' error, as a share of their length.


def _probe_files(size: int) -> list[bytes]:
    """Returns patches of colour: a PNG, and JPEGs of which one is large and lies on its side."""
    random, files = np.random.RandomState(0), []
    for kind, scale, orientation in (("PNG", 1, 1), ("JPEG", 1, 1), ("JPEG", 3, 6)):
        coarse = Image.fromarray(random.randint(0, 256, (6, 8, 3), np.uint8))
        exif, buffer = Image.Exif(), io.BytesIO()
        exif[0x0112] = orientation
        coarse.resize((size * scale * 4 // 3, size * scale)).save(buffer, kind, exif=exif)
        files.append(buffer.getvalue())
    return files


def _probe_inputs(description: Description) -> np.ndarray:
    settings = description.preprocessing
    photos = (decode_photo(data, settings) for data in _probe_files(settings.size))
    return np.stack([preprocess(photo, settings) for photo in photos])


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-12))


def _check(found: Outputs, expected: Outputs, what: str) -> float:
    """The features are compared too, since such pictures may score next to 0 for every tag."""
    if not all(np.isfinite(values).all() for values in expected[:2]):
        raise UserError("the model's outputs are not finite, so nothing was exported")
    same_shapes = [each.shape for each in found[:2]] == [each.shape for each in expected[:2]]
    gap = float(abs(found.scores - expected.scores).max()) if same_shapes else np.inf
    error = _relative_error(found.features, expected.features) if same_shapes else np.inf
    if not (gap <= TOLERANCE and error <= TOLERANCE):
        raise UserError(
            f"{what} does not match the model, so nothing was exported: its scores differ by up to "
            f"{gap:.2g}, and its features by {error:.2g} of their length"
        )
    return gap


def compare_saved_model(folder: Path, description: Description, reference: Runtime) -> float:
    """Returns the largest difference of a score. Raises UserError if that is too large."""
    loaded = tf.saved_model.load(str(folder))
    files = tf.constant(_probe_files(description.preprocessing.size))
    found = loaded.signatures["serving_default"](image_bytes=files)
    outputs = Outputs(*(found[name].numpy() for name in OUTPUTS))
    return _check(outputs, reference(_probe_inputs(description)), "the SavedModel")


def compare_network(network: Runtime, description: Description, reference: Runtime) -> float:
    """Does the same for a network that takes pixels, in batches of two sizes."""
    images = _probe_inputs(description)
    batches = images, images[:1]
    return max(_check(network(each), reference(each), "the converted network") for each in batches)


def int8_error(network: Runtime, images: np.ndarray, reference: Runtime) -> float:
    """Returns the features' error, as a share of their length."""
    found, expected = network(images), reference(images)
    return (
        _relative_error(found.features, expected.features)
        if np.isfinite(found.scores).all()
        else np.inf
    )


def check_int8(error: float) -> None:
    """Rounding moves every output, so this only tells a broken model from a sound one."""
    if not error <= _BROKEN_INT8:
        raise UserError(
            f"this network does not bear 8 bits, so nothing was exported: its features differ by "
            f"{error:.2g} of their length. Export it without --quantize"
        )
