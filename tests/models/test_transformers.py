"""The transformers against outputs of Hugging Face's own, and in every part of training."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from polytag.data_processing.records.split import open_split
from polytag.models import transformer_ops
from polytag.models.context import Context
from polytag.models.transformer_ops import TransformerLayers
from polytag.support.errors import UserError
from polytag.tagger.fit import choice
from polytag.tagger.fit.class_names import TextEncoder
from polytag.tagger.model import hub
from polytag.tagger.model.loading import load_model, load_pretrained
from polytag.training.engines.devices import Devices
from polytag.training.step.variable_store import ConstantStore
from tests.helpers import (
    TRANSFORMERS,
    StopAt,
    assert_same_state,
    command,
    history,
    read_json,
    train_config,
    unavailable,
)

OUTPUTS = read_json(TRANSFORMERS / "outputs.json")
PAIR = f"{TRANSFORMERS / 'siglip'}+{TRANSFORMERS / 'dinov2'}"
PINNED = {source.partition("@")[0]: source for source in choice.MEGABYTES}


def text_encoder(weights):
    return TextEncoder(weights, weights.with_name("spiece.model"))


def pixels(size):
    return tf.constant(np.random.RandomState(size).uniform(-1, 1, (1, size, size, 3)), tf.float32)


def context(model):
    return Context(ConstantStore(0, model.weights).get)


def pooled(model, images):
    return model.backbone(images, context(model)).pooled[0].numpy()


def published(name):
    try:
        return load_pretrained(PINNED.get(name, name))
    except hub.HubError as error:
        unavailable(str(error))


@pytest.mark.engines
@pytest.mark.parametrize("family", ["vit", "dinov2", "dinov2_swiglu", "siglip"])
def test_a_family_gives_transformers_features_at_any_size(family):
    model = load_pretrained(str(TRANSFORMERS / family))
    for size, expected in OUTPUTS[family].items():
        np.testing.assert_allclose(pooled(model, pixels(int(size))), expected, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in OUTPUTS if "/" in name and " " not in name])
@pytest.mark.slow
def test_published_weights_give_transformers_features(name):
    model = published(name)
    for size, expected in OUTPUTS[name].items():
        np.testing.assert_allclose(pooled(model, pixels(int(size)))[::16], expected, atol=1e-3)
    assert model.backbone.mean[0] == (0.5 if name.startswith("google") else 0.485)
    for planned in (each.backbone for each in choice.LADDER if each.source == PINNED.get(name)):
        assert planned.multiply_adds(224) == model.backbone.multiply_adds(224)


def test_vit_keeps_its_classifier():
    model = load_pretrained(str(TRANSFORMERS / "vit"))
    logits = model.head(model.backbone(pixels(16), context(model)), context(model))
    np.testing.assert_allclose(logits[0], OUTPUTS["vit logits"], atol=1e-4)


@pytest.mark.engines
def test_texts_get_transformers_vectors():
    found = text_encoder(TRANSFORMERS / "siglip" / hub.WEIGHTS).vectors(
        OUTPUTS["captions"], Devices()
    )
    np.testing.assert_allclose(found, OUTPUTS["siglip texts"], atol=1e-4)


@pytest.mark.slow
def test_the_published_text_tower_and_tokenizer():
    try:
        hub.download(choice.SIGLIP, "spiece.model")
        encoder = text_encoder(hub.download_weights(choice.SIGLIP))
    except hub.HubError as error:
        unavailable(str(error))
    expected = OUTPUTS["google/siglip-base-patch16-224 texts"]
    found = encoder.vectors(OUTPUTS["captions"], Devices())
    np.testing.assert_allclose(found[:, ::16], expected, atol=1e-3)


def test_a_pair_gives_both_features_each_with_its_own_normalisation():
    images = tf.cast(127 * pixels(16) + 128, tf.uint8)
    apart = [pooled(load_pretrained(part), images) for part in PAIR.split("+")]
    np.testing.assert_allclose(pooled(load_pretrained(PAIR), images), np.hstack(apart), atol=1e-4)


@pytest.mark.engines
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_spare_units_change_neither_outputs_nor_gradients(monkeypatch, activation):
    def results():
        weights, random = {}, np.random.RandomState(0)

        def variable(name, shape, *_, **__):
            tape.watch(weights.setdefault(name, tf.constant(random.randn(*shape), tf.float32) / 30))
            return weights[name]

        with tf.GradientTape() as tape:
            layers = TransformerLayers(Context(variable), 1, 1536, activation, 1e-6)
            output = layers.mlp(tf.reshape(pixels(4), [-1, 3]), "mlp")
        return [output, *tape.gradient(output, weights).values()]

    assert [transformer_ops.spare_units(n) for n in (384, 1536, 3072, 4096)] == [0, 16, 16, 0]
    padded = results()
    monkeypatch.setattr(transformer_ops, "spare_units", lambda _: 0)
    for found, expected in zip(padded, results(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_maps_mean_is_the_feature():
    model = load_pretrained(str(TRANSFORMERS / "dinov2"))
    found = model.backbone(pixels(16), context(model))
    np.testing.assert_allclose(tf.reduce_mean(found.maps[-1], [1, 2]), found.pooled, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "relu"}, "hidden_act=relu"),
        ({"qkv_bias": False}, "qkv_bias=False"),
        ({"patch_size": [4, 2]}, r"patch_size=\[4, 2\]"),
        ({"model_type": "dinov2_with_registers"}, "dinov2_with_registers"),
        ({"num_hidden_layers": 5}, "blocks/4/.* is missing"),
        ({"num_attention_heads": 3}, "3 heads"),
        ({"model_type": "siglip"}, "not the siglip network"),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
    ],
)
def test_another_configuration_is_refused_by_name(tmp_path, change, named):
    config = shutil.copytree(TRANSFORMERS / "dinov2", tmp_path / "other") / "config.json"
    config.write_text(json.dumps(read_json(config) | change))
    with pytest.raises(UserError, match=named):
        load_pretrained(str(config.parent))


def test_a_size_that_the_patch_does_not_divide_is_refused(data, tmp_path, capsys):
    flags = {"data_dir": data, "model_dir": tmp_path, "pretrain_ckpt": TRANSFORMERS / "vit"}
    assert command("train", **flags, image_size=18) == 1
    assert "take 16 or 20" in capsys.readouterr().err


@pytest.mark.engines
@pytest.mark.slow
def test_fine_tuning_resumes_exactly_and_the_model_is_used_everywhere(data, tmp_path, engine):
    flags = {"data_dir": data, "engine": engine, "pretrain_ckpt": TRANSFORMERS / "siglip"}
    flags |= {"recipe": "finetune", "head": "csra", "ohem": "batch", "precision": "bfloat16"}
    flags |= {"freeze_stages": 3, "batch_size": 8, "epochs": 3, "lr": 3e-3, "exemplars": False}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train_config(**flags, model_dir=whole)
    train_config([StopAt(7)], **flags, model_dir=parts)
    train_config(data_dir=data, model_dir=parts)
    assert_same_state(whole, parts)
    assert history(whole)[-1]["loss"] < history(whole)[0]["loss"]

    start, model = load_pretrained(str(TRANSFORMERS / "siglip")), load_model(whole)
    moved = {n for n, value in start.weights.items() if not np.array_equal(value, model.weights[n])}
    assert {"/".join(n.split("/")[:2]) for n in moved if "head/" not in n} == {
        *("blocks/3", "norm/gamma", "norm/beta")
    }

    name = next(open_split(data / "val").read()).name
    (tmp_path / "boxes.csv").write_text(f"name,x0,y0,x1,y1\n{name},0,0,8,8\n{name},12,10,24,20\n")
    asked = {"images": data / "val", "boxes": tmp_path / "boxes.csv", "result": tmp_path / "boxes"}
    assert command("predict", model_dir=whole, **asked) == 0
    first, second = map(json.loads, (tmp_path / "boxes").read_text().splitlines())
    assert first["tags"] != second["tags"]


def test_each_block_has_a_share_of_the_next_ones_rate(data, tmp_path):
    from polytag.settings.config import make_config
    from polytag.tagger.train.preparation import prepare

    flags = {"data_dir": data, "model_dir": tmp_path, "pretrain_ckpt": PAIR, "recipe": "finetune"}
    rate = prepare(make_config(flags)).model.model_fn.relative_rate
    names = ("norm/gamma", "blocks/3/x", "blocks/2/x", "dinov2/blocks/0/x", "embedding/positions")
    assert [rate(name) for name in names] == [1, 1, 0.75, 0.75**3, 0.75**4]
    assert rate("logits/dense/kernel") == pytest.approx(20)
