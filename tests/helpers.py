"""Shared by the tests. `python -m tests.helpers FLAGS` is train.py with a tiny network."""

import contextlib
import csv
import dataclasses
import functools
import html
import io
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest

import polytag
from polytag import flags
from polytag.settings.checks import checked_config
from polytag.settings.config import make_config
from polytag.support import cli
from polytag.support.process import load_tensorflow

load_tensorflow()
ROOT = Path(__file__).resolve().parent.parent
TRANSFORMERS = ROOT / "tests/reference/transformers"  # Tiny ones, in the hub's layout.
TINY = {"resnet_size": 18, "image_size": 16, "batch_size": 8}
CLASSES = ["red", "green", "blue", "<script>", "=1+1"]


def reference(name):
    return json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text())


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def ruled(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)


def ruled_weights(shapes):
    def value(name, shape):
        if name.endswith("kernel"):
            return ruled(name, shape) * np.sqrt(3 / np.prod(shape[:-1]))
        return 0.1 * ruled(name, shape) + name.endswith(("gamma", "moving_variance"))

    return {name: value(name, shape).astype(np.float32) for name, shape in shapes.items()}


def shrink_network(patch, blocks=(1, 0, 0, 1)):
    """Most of a test's time goes into tracing layers, so only the first and last stage remain."""
    from polytag.models.backbones import mobilenet, resnet

    # No narrower: oneDNN corrupts memory on some convolutions with fewer than 16 channels.
    patch.setattr(resnet, "FIRST_WIDTH", 16)
    patch.setitem(resnet.BLOCKS, 18, blocks)
    block = mobilenet.Block  # One of each kind.
    third = [[block(16, 3, 16)], [block(24, 5, 48, 2, squeezed=16), block(24, 3, 48)]]
    fourth = [*[[block(16, 3, stride=2)]] * 2, [block(24, 3, 48, 2, 5), block(24, 0, 48, 1, 3)]]
    for network, groups, relu_groups in (("V3", third, 1), ("V4", fourth, 4)):
        kind = getattr(mobilenet, f"MobileNet{network}")
        layout = mobilenet.Layout(16, [*groups, [block(48, 1)]], 64, 1e6, relu_groups)
        patch.setitem(kind.layouts, kind.variant, layout)


def know_the_machine(patch, explains=False):
    """`fit` plans for a fast one, and spends no time on measuring, or on the report's heat maps."""
    from polytag.tagger.evaluate.explainer import CachedExplainer
    from polytag.tagger.fit import machine, planning, saving

    patch.setattr(saving, "CachedExplainer", CachedExplainer if explains else lambda *_: None)
    fast = machine.Machine("float32", 1e12, 1e12, 1e-4)
    patch.setattr(planning, "measure_machine", lambda *_: fast)


def coloured_images(count, seed=0):
    """Noisy pictures, bright in the channels of their first three tags. The last tag is random."""
    random = np.random.RandomState(seed)
    labels = np.float32(random.rand(count, len(CLASSES)) < 0.4)
    labels[:, 3] = 1 - labels[:, 0]
    images = random.randint(0, 100, (count, 20, 24, 3)) + 150 * labels[:, None, None, :3]
    return images.astype(np.uint8), labels


def as_flags(**values):
    return [f"--{name}={value}" for name, value in values.items()]


def parse_flags(argv):
    return checked_config(flags.parse(argv))


def command(name, *arguments, **values):
    """Runs a polytag command in this process and returns its exit status."""
    from polytag.tools.commands import dispatch

    return dispatch([name, *map(str, arguments), *as_flags(**values)], "")


@functools.cache
def flags_of(name):
    found = {}

    def record(values, *_, **__):
        found.update({flag: values[flag] for flag in values})
        raise SystemExit

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SystemExit):
        patch.setattr(cli, "parse", record)
        command(name)
    return found


def own_split(model_dir, name="train"):
    """A split of a fit, as its label store has it."""
    from polytag.tagger.model.loading import load_model
    from polytag.tagger.model.own_records import own_splits

    return own_splits(load_model(model_dir), str(model_dir), (name,))[1][name]


def own_tags(model_dir):
    split = own_split(model_dir)
    return {r.name: {split.manifest.classes[at] for at in r.positives()} for r in split.records}


def train_config(hooks=(), **settings):
    from polytag.train import train as train_tagger

    return train_tagger(make_config(settings), hooks)


def train(hooks=(), **settings):
    return train_config(hooks, **TINY | settings)


def untrained(architecture, depth, class_num, **settings):
    from polytag.tagger.model.trained_model import untrained_model

    sizes = {"architecture": architecture, "resnet_size": depth, "class_num": class_num}
    return untrained_model(make_config(sizes | settings))


def shapes_of(model):
    return {name: shape for name, (shape, _) in model.trace()[0].items()}


def trial(engine, batches, devices=1, values=None, watch=(), change=None, **settings):
    """`change` may replace parts of the tagger."""
    from polytag.tagger.doctor.step_recorder import StepRecorder
    from polytag.tagger.model.trained_model import untrained_model
    from polytag.tagger.train import defaults
    from polytag.training.cluster import Cluster
    from polytag.training.engines import make_engine
    from polytag.training.engines.devices import Devices

    size, classes = batches[0][1].shape
    fixed = {"resnet_size": 18, "batch_size": size, "class_num": classes, "max_iter": len(batches)}
    config = defaults.for_length(make_config(fixed | settings), size * len(batches), devices)
    tagger, runner = (
        untrained_model(config).model_fn,
        make_engine(engine, Devices(cpus=devices), Cluster()),
    )
    return StepRecorder(batches, watch).run(
        runner, change(tagger) if change else tagger, config, values
    )


def without_backbone(tagger):
    """Makes the tagger take its input as the feature map."""
    from tests.models.toys import Unchanged

    return dataclasses.replace(tagger, backbone=Unchanged())


def small_batches(steps=3, size=8):
    images, labels = coloured_images(steps * size)
    labels[::3, 4] = -1
    return list(zip(np.split(images[:, :16, :16], steps), np.split(labels, steps), strict=True))


def checkpoint(model_dir):
    from polytag.training.checkpoints import Checkpoints

    return Checkpoints(model_dir).latest()


def history(model_dir):
    return json.loads((model_dir / "history.json").read_text())["epochs"]


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def flip(path, place=0.5):
    """Changes one bit: at a share of the file's length, or in the last of these bytes."""
    content = bytearray(path.read_bytes())
    at = content.index(place) + len(place) - 1 if isinstance(place, bytes) else place * len(content)
    content[int(at)] ^= 1
    path.write_bytes(content)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def convert_arrays(output, images, labels, **options):
    polytag.convert_arrays(images, labels, output, classes=CLASSES, overwrite=True, **options)


@contextlib.contextmanager
def files_limited_to(size):
    """Writing past this size fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [s.getsockname()[1] for s in sockets]
    for s in sockets:
        s.close()
    return ports


def start_training(environment=None, popen=None, **settings):
    arguments = [sys.executable, "-m", "tests.helpers", *as_flags(**TINY | settings)]
    options = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | (popen or {})
    return subprocess.Popen(arguments, cwd=ROOT, env=os.environ | (environment or {}), **options)


def wait_for(condition, *processes, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.02)


class StopAt(polytag.Hook):
    def __init__(self, step):
        self.step = step

    def after_step(self, run, result):
        if result.step == self.step:
            run.stop(interrupted=True)


def assert_same_state(first, second):
    one, two = checkpoint(first), checkpoint(second)
    assert one.step == two.step and one.values.keys() == two.values.keys()
    for name, value in one.values.items():
        assert np.array_equal(value, two.values[name]), name
    assert history(first) == history(second)


def feature_batches(steps, size=4, seed=0):
    random = np.random.RandomState(seed)
    features = random.randn(steps, size, 1, 1, 6).astype(np.float32)
    return list(zip(features, np.float32(random.rand(steps, size, 3) < 0.4), strict=True))


def encoded(picture, kind, **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


if __name__ == "__main__":
    from polytag.train import main
    from tests import shortcuts

    shortcuts.share_graphs()
    shortcuts.skip_stack_traces()
    shrink_network(pytest.MonkeyPatch())
    sys.exit(cli.run(main))


def exiftool(*arguments):
    """Runs it, and returns what it printed. It must have no warning to give."""
    if not shutil.which("exiftool"):
        unavailable("ExifTool is not installed")
    flags = ["exiftool", "-q", "-overwrite_original", *map(str, arguments)]
    done = subprocess.run(flags, capture_output=True, text=True, check=True)
    assert not done.stderr
    return done.stdout


def xmp_of(**lists):
    """A sidecar with these of `subject`, `hierarchicalSubject` and `TagsList`."""
    spaces = {
        "subject": "http://purl.org/dc/elements/1.1/",
        "hierarchicalSubject": "http://ns.adobe.com/lightroom/1.0/",
        "TagsList": "http://www.digikam.org/ns/1.0/",
    }
    inner = "".join(
        f'<n{len(name)}:{name} xmlns:n{len(name)}="{spaces[name]}"><rdf:Bag>'
        + "".join(f"<rdf:li>{html.escape(text)}</rdf:li>" for text in texts)
        + f"</rdf:Bag></n{len(name)}:{name}>"
        for name, texts in lists.items()
    )
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-'
        f'syntax-ns#"><rdf:Description rdf:about="">{inner}</rdf:Description></rdf:RDF></x:xmpmeta>'
    ).encode()
