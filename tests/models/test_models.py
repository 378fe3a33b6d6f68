import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from polytag.models.backbones.base import Features
from polytag.models.backbones.mobilenet import MobileNetV4
from polytag.models.context import Context
from polytag.models.heads.csra import Csra
from polytag.models.keras_copy import keras_model
from polytag.models.ops import dense
from polytag.models.regions import pool_regions
from polytag.support.errors import UserError
from polytag.tagger.model.loading import load_pretrained, recognise
from polytag.training.step.variable_store import ConstantStore
from tests.helpers import (
    reference,
    ruled_weights,
    shapes_of,
    unavailable,
    untrained,
)

RANDOM = np.random.RandomState(0)


def predictions(model, images):
    batch = ({"image": tf.constant(images)},)
    return model.model_fn.infer(batch, ConstantStore(0, model.weights))["predictions"]


def test_region_pooling_against_numpy():
    maps = RANDOM.rand(2, 5, 7, 3).astype(np.float32)
    sizes, boxes = (
        np.float32([[100, 200], [60, 30]]),
        np.float32([[1, 3, 10, 20, 55], [0, 0, 0, 200, 100]]),
    )
    for box, found in zip(boxes, pool_regions(maps, boxes, sizes).numpy(), strict=True):
        image, (height, width) = maps[int(box[0])], sizes[int(box[0])]
        ys, xs = (
            np.linspace(box[2], box[4], 14) / height * 4,
            np.linspace(box[1], box[3], 14) / width * 6,
        )
        down, across = (
            np.maximum(0, 1 - np.abs(at[:, None] - np.arange(n))) for at, n in ((ys, 5), (xs, 7))
        )
        crop = np.einsum("yi,xj,ijc->yxc", down, across, image)
        np.testing.assert_allclose(found, crop.reshape(7, 2, 7, 2, 3).max((1, 3)), atol=1e-4)


def test_heads_against_numpy():
    maps, kernel = np.float32(RANDOM.randn(2, 3, 4, 5)), np.float32(RANDOM.randn(5, 6))
    np.testing.assert_allclose(dense(tf.constant(maps), kernel), maps @ kernel, atol=1e-5)
    scores = (maps @ kernel).reshape(2, 12, 6)
    attended = (np.exp(2 * scores) * scores).sum(1) / np.exp(2 * scores).sum(1)
    np.testing.assert_allclose(
        Csra(6, 0.3, 2).project(Features.of([tf.constant(maps)]), kernel, None),
        scores.mean(1) + 0.3 * attended,
        atol=1e-5,
    )


@pytest.mark.parametrize("family", ["mlimages", "standard"])
@pytest.mark.parametrize("depth", [18, 34, 50, 101, 152, 200])
def test_every_network_is_recognised_by_its_weights(family, depth):
    weights = {n: np.broadcast_to(0, s) for n, s in shapes_of(untrained(family, depth, 3)).items()}
    found = recognise(weights, "x", {}).config
    assert (found.architecture, found.resnet_size, found.class_num) == (family, depth, 3)
    del weights[missing := list(weights)[9]]
    with pytest.raises(UserError, match=f"{missing} is missing"):
        recognise(weights, "x", {})


@pytest.mark.parametrize(("family", "head"), [("mlimages", "csra"), ("standard", "cosine")])
def test_the_keras_twin_agrees(tiny, family, head):
    model, images = (
        untrained(family, 18, 4, head=head),
        RANDOM.randint(0, 256, (2, 70, 70, 3), np.uint8),
    )
    model.backbone = dataclasses.replace(model.backbone, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25))
    model.weights = ruled_weights(shapes_of(model))
    found = keras_model(model.backbone, model.head, model.weights, 70, False)(np.float32(images))
    np.testing.assert_allclose(found["scores"], predictions(model, images)["scores"], atol=1e-5)


@pytest.mark.parametrize("name", reference("timm"))
def test_hub_weights_give_timms_outputs(real_data, name):
    try:
        model = load_pretrained(f"timm/{name}")
    except UserError as error:
        unavailable(str(error))
    photo = np.asarray(Image.open(real_data / "voc100/JPEGImages/2007_000027.jpg"))[
        100:324, 150:374
    ]
    found = predictions(model, photo[None])
    for output, expected in reference("timm")[name].items():
        np.testing.assert_allclose(found[output][0, ::10], expected, atol=1e-3)


@pytest.mark.parametrize("family", ["mobilenetv3", "mobilenetv4"])
def test_a_mobilenets_feature_is_the_mean_of_its_last_map(tiny, family):
    model, images = untrained(family, 18, 3), RANDOM.randint(0, 256, (2, 40, 40, 3), np.uint8)
    context = Context(ConstantStore(0, ruled_weights(shapes_of(model))).get)
    for backbone, width in ((model.backbone, 64), (model.backbone.trunk(), 48)):
        maps, pooled, *_ = backbone(tf.constant(images), context)
        assert maps[-1].shape[1] > 1 and pooled.shape == (2, width) and np.ptp(pooled) > 0.01
        np.testing.assert_allclose(np.mean(maps[-1], (1, 2)), pooled, atol=1e-5)


@pytest.mark.parametrize(
    "stated",
    [
        {"architecture": "tf_mobilenetv3_large_100"},  # It pads otherwise, with the same tensors.
        {"architecture": "mobilenetv3_large_100", "model_args": {"act_layer": "gelu"}},
    ],
)
def test_another_mobilenet_is_refused_by_name(stated):
    tensors = {f"conv_{name}.weight": np.zeros((1280, 3, 1, 1)) for name in ("stem", "head")}
    with pytest.raises(UserError, match="polytag implements only mobilenetv3_large_100"):
        recognise(tensors | {"conv_head.bias": np.zeros(1280)}, "x", stated)


def test_a_mobilenet_needs_a_variant_of_its_own_generation():
    with pytest.raises(ValueError, match="none of mobilenetv4_conv_small"):
        MobileNetV4(3, variant="mobilenetv3_large_100")


@pytest.mark.engines
def test_no_convolution_gets_a_lone_image(tiny, monkeypatch):
    """oneDNN would take its reference code for it, on some CPUs."""
    model, sizes, convolve = untrained("standard", 18, 5), [], tf.nn.conv2d
    model.weights = ruled_weights(shapes_of(model))
    images = np.random.RandomState(0).randint(0, 256, (3, 16, 16, 3), np.uint8)
    monkeypatch.setattr(
        tf.nn, "conv2d", lambda x, *more: sizes.append(len(x)) or convolve(x, *more)
    )
    alone = predictions(model, images[:1])["logits"]
    assert set(sizes) == {2}
    np.testing.assert_allclose(alone, predictions(model, images)["logits"][:1], atol=1e-5)
