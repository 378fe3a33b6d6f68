import io
import json

import numpy as np
import pytest
from PIL import Image

from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.input_fn import RecordInput
from polytag.data_processing.pipeline.order import BlockOrder, Share
from polytag.data_processing.records.split import open_split
from polytag.support.buckets import locate
from polytag.support.errors import UserError
from polytag.training.engines.failures import explained_failures
from tests.helpers import coloured_images, command, contents, encoded, read_json


def objects(url):
    return {str(p)[len(url) + 1 :]: p.read_bytes() for p in locate(url).files_below()}


def convert(data, output, *switches, split="train", **flags):
    flags = {"shard_size": 19, "workers": 1} | flags
    return command("convert", *switches, images=data / f"{split}.npz", output=output, **flags)


@pytest.mark.parametrize("root", ["s3://private/same", "gs://open/same"])
def test_a_bucket_gets_the_files_of_a_disk_and_the_manifest_last(loopback, data, root):
    assert convert(data, f"{root}/train") == 0
    assert objects(f"{root}/train") == contents(data / "train")
    written = [request for request in loopback.requests if request.startswith("PUT")]
    assert written[-1].endswith("manifest.json")
    split, on_disk = open_split(f"{root}/train"), open_split(data / "train")
    share = Share(BlockOrder(44, 4, 0, 32, split.stretches()))
    found, expected = (
        [
            batch["image"]
            for batch, _ in RecordInput(each, Preprocessing(8)).training(share, 4).take(25)
        ]
        for each in (split, on_disk)
    )
    assert np.array_equal(found, expected)


def test_an_unfinished_conversion_is_invisible_and_continues(loopback, bucket, data, capsys):
    assert convert(data, f"{bucket}/train", task_index=1, task_count=2) == 0
    with pytest.raises(UserError, match="unfinished"):
        open_split(f"{bucket}/train")
    assert convert(data, f"{bucket}/train") == 0
    assert "19 images are done" in capsys.readouterr().err
    assert objects(f"{bucket}/train") == contents(data / "train")


def test_overwriting_loses_nothing_when_a_request_fails(loopback, bucket, data, capsys):
    assert convert(data, output := f"{bucket}/train", split="val") == 0
    old = objects(output)
    assert convert(data, output) == 1
    assert "--overwrite replaces them" in capsys.readouterr().err

    loopback.refused, loopback.refusals = rb"PUT \S*replacing/index", [403]
    assert convert(data, output, "--overwrite") == 1
    assert old.items() <= objects(output).items() and len(open_split(output)) == 21

    loopback.refused, loopback.refusals = rb"PUT \S*train/part-00001", [403]
    assert convert(data, output, "--overwrite") == 1
    with pytest.raises(UserError, match="unfinished"):
        open_split(output)

    assert convert(data, output, "--overwrite") == 0
    assert objects(output) == contents(data / "train")


def test_other_peoples_objects_are_left_alone(bucket, data, capsys):
    (locate(bucket) / "train/manifest.json").upload(io.BytesIO(b'{"mine": 1}'))
    assert convert(data, f"{bucket}/train", "--overwrite") == 1
    assert "left as it is" in capsys.readouterr().err
    assert objects(bucket) == {"train/manifest.json": b'{"mine": 1}'}


def test_a_validation_split_is_written_beside(bucket, data):
    assert convert(data, f"{bucket}/train", val_fraction=0.25) == 0
    assert [len(open_split(f"{bucket}/{name}")) for name in ("train", "val")] == [33, 11]


def test_shards_without_a_manifest_are_indexed(bucket, data):
    for shard in (data / "train").glob("*.tfrecords"):
        (locate(bucket) / shard.name).upload(io.BytesIO(shard.read_bytes()))
    assert open_split(bucket).content() == open_split(data / "train").content()


def test_a_refused_read_names_the_shard(loopback, bucket, data):
    assert convert(data, f"{bucket}/train") == 0
    split = open_split(f"{bucket}/train")
    loopback.refused, loopback.refusals = b"part-00001", [403]
    expected = f"cannot read {bucket}/train/part-00001-of-00003.tfrecords: "
    with pytest.raises(UserError, match=expected), explained_failures("model", [split]):
        list(RecordInput(split, Preprocessing(8)).evaluation(8))


def test_commands_that_use_a_model_read_pictures_from_a_bucket(bucket, trained, tmp_path):
    files = {
        f"{'deep/' * (n % 2)}{n} é.png": encoded(Image.fromarray(pixels), "PNG")
        for n, pixels in enumerate(coloured_images(5)[0])
    }
    labels = "".join(f"{name},{['red', 'blue'][n % 2]}\n" for n, name in enumerate(files))
    files |= {"tags.csv": f"image,tag\n{labels}".encode(), "bad.jpg": b"no", ".hidden/a.png": b""}
    for name, content in files.items():
        (locate(bucket) / name).upload(io.BytesIO(content))
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).write_bytes(content)
    for place, root in (("disk", tmp_path / "photos"), ("bucket", bucket)):
        out, model = tmp_path / place, {"model_dir": trained}
        assert command("predict", **model, images=root, result=out / "all") == 0
        assert command("predict", **model, images=f"{root}/tags.csv", result=out / "listed") == 0
        labelled = {"images": root, "labels": f"{root}/tags.csv"}
        assert command("evaluate", **model, **labelled, result=out / "metrics.json") == 0
    assert contents(tmp_path / "bucket") == contents(tmp_path / "disk")
    assert len([json.loads(line) for line in (out / "all").read_text().splitlines()]) == 5
    assert read_json(out / "metrics.json")["images"] == 5
