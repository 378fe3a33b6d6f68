"""An image has the same scores wherever a model runs."""

import functools
import json

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import polytag
from tests.awkward import awkward_files, exif
from tests.helpers import CLASSES, command, encoded
from tests.servers import open_export, serving_here

pytestmark = [
    pytest.mark.engines,
    pytest.mark.filterwarnings("ignore:Corrupt EXIF"),
    pytest.mark.usefixtures("optimised"),
]


@functools.cache
def files_with_photos(real_data):
    real = sorted((real_data / "voc100/JPEGImages").iterdir())[:4]
    large = Image.open(real[0]).resize((4032, 3024))
    return awkward_files() | {
        **{path.name: path.read_bytes() for path in real},
        "large.jpg": encoded(large, "JPEG"),
        "upright.jpg": encoded(large, "JPEG", exif=exif(6)),
    }


@pytest.mark.parametrize("network", ["resnet", "transformer"])
def test_predict_load_the_server_and_all_exports_agree(network, real_data, tmp_path, request):
    fixture = request.getfixturevalue("trained" if network == "resnet" else "shipped")
    model = fixture if network == "resnet" else fixture / "model"
    (photos := tmp_path / "photos").mkdir()
    for name, data in (files := files_with_photos(real_data)).items():
        (photos / name).write_bytes(data)
    assert (
        command("predict", model_dir=model, images=photos, result=tmp_path / "p", threshold=0) == 0
    )
    lines = map(json.loads, (tmp_path / "p").read_text().splitlines())
    predicted = {line["name"]: [line["tags"][name] for name in CLASSES] for line in lines}
    expected = np.array([predicted[name] for name in files])
    assert abs(np.subtract(predicted["large.jpg"], predicted["upright.jpg"])).max() > 3e-3

    for kind in ("savedmodel", "onnx", "litert"):
        if network == "resnet":
            assert command("export", model_dir=model, output=tmp_path / kind, format=kind) == 0
        else:
            (tmp_path / kind).symlink_to(fixture / kind)
    for place in (model, *(tmp_path / kind for kind in ("savedmodel", "onnx", "litert"))):
        np.testing.assert_allclose(polytag.load(place).scores(files.values()), expected, atol=1e-4)
    with serving_here(*open_export(tmp_path / "onnx")) as server:
        served = [server.tag(data, "threshold=0").json()["tags"] for data in files.values()]
    np.testing.assert_allclose([[t[name] for name in CLASSES] for t in served], expected, atol=1e-4)

    loaded, refused = tf.saved_model.load(str(tmp_path / "savedmodel")), set()
    for name, data in files.items():
        try:
            found = loaded.signatures["serving_default"](image_bytes=tf.constant([data]))
        except tf.errors.InvalidArgumentError:
            refused.add(name)
        else:
            np.testing.assert_allclose(found["scores"][0], predicted[name], atol=1e-4, err_msg=name)
    assert {name for name in refused if name.endswith(".jpg")} == {"cmyk.jpg", "xmp.jpg"}
