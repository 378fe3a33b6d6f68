import shutil

import pytest
from PIL import Image

from tests import helpers


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """`model` is a tiny transformer that `fit` made from `photos`, and `onnx` is its export."""
    folder = tmp_path_factory.mktemp("shipped")
    (folder / "photos").mkdir()
    rows = [",".join(["image", *helpers.CLASSES])]
    for number, (pixels, labels) in enumerate(zip(*helpers.coloured_images(70), strict=True)):
        Image.fromarray(pixels).save(folder / f"photos/{number}.png")
        rows.append(",".join([f"{number}.png", *map(str, labels.astype(int))]))
    (folder / "train.csv").write_text("\n".join(rows[:51]))
    (folder / "test.csv").write_text("\n".join(rows[:1] + rows[51:]))
    weights = shutil.copytree(helpers.TRANSFORMERS / "dinov2_swiglu", folder / "weights")
    (weights / "README.md").write_text("---\ntags: []\nlicense: cc-by-4.0\n---\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        helpers.know_the_machine(patch)
        flags = {"images": "photos", "labels": "train.csv", "pretrain_ckpt": weights}
        assert helpers.command("fit", **flags, model_dir="model") == 0
        assert helpers.command("export", model_dir="model", output="onnx", format="onnx") == 0
    return folder
