import gc
import os
import shutil
import uuid
from pathlib import Path

import hypothesis
import pytest
from PIL import Image

from polytag.support.console import messages_shown
from polytag.support.process import load_tensorflow
from tests import helpers

load_tensorflow()
import tensorflow as tf  # noqa: E402

from tests import shortcuts  # noqa: E402

tf.config.set_visible_devices([], "GPU")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
shortcuts.share_graphs()
shortcuts.share_distilled_heads()
shortcuts.skip_stack_traces()
shortcuts.optimise_graphs(False)
gc.set_threshold(50_000)  # Tracing makes objects by the million.
hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")
SLOW_FIXTURES = {"tiny", "known_machine", "shipped", "browser", "loopback", "real_data"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES & {*item.fixturenames}:
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _only_slow_tests_train(request, monkeypatch):
    def refuse(*_):
        pytest.fail("a test that trains must be marked `slow`")

    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("polytag.training.engines.base.Engine.train", refuse)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        hub = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(hub)))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def optimised():
    """Optimising a tiny graph takes longer than running it, so only tests of numbers ask for it."""
    shortcuts.optimise_graphs(True)
    yield
    shortcuts.optimise_graphs(False)


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def known_machine(monkeypatch):
    helpers.know_the_machine(monkeypatch)


@pytest.fixture(autouse=True)
def _messages():
    with messages_shown():
        yield


@pytest.fixture(scope="session")
def engine():
    """`make test` runs the tests marked `engines` once on each TensorFlow line."""
    return "estimator" if hasattr(tf, "estimator") else "native"


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("POLYTAG_TEST_DATA") or helpers.ROOT.parent / "shared" / "data")
    if not folder.is_dir():
        helpers.unavailable(f"the real photos are not in {folder}; set POLYTAG_TEST_DATA")
    return folder


@pytest.fixture
def tiny(monkeypatch):
    helpers.shrink_network(monkeypatch)


@pytest.fixture
def four_stages(tiny, monkeypatch):
    helpers.shrink_network(monkeypatch, (1, 1, 1, 1))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """44 training images in three uneven shards, and 21 for validation."""
    import numpy as np

    folder = tmp_path_factory.mktemp("data")
    for split, count in (("train", 44), ("val", 21)):
        images, labels = helpers.coloured_images(count, seed=count)
        arrays = folder / f"{split}.npz"
        np.savez(arrays, images=images, labels=labels, classes=helpers.CLASSES)
        assert helpers.command("convert", images=arrays, output=folder / split, shard_size=19) == 0
    return folder


@pytest.fixture(scope="session")
def _trained(tmp_path_factory, data, engine):
    folder = tmp_path_factory.mktemp("trained") / "model"
    with pytest.MonkeyPatch.context() as patch:
        helpers.shrink_network(patch)
        helpers.train(
            data_dir=data,
            model_dir=folder,
            engine=engine,
            epochs=12,
            augment="light",
            optimizer="adam",
            snapshot=30,
        )
    return folder


@pytest.fixture
def trained(_trained, tiny, tmp_path):
    """A copy of a finished run: 72 steps of the tiny network."""
    return Path(shutil.copytree(_trained, tmp_path / "model"))


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """`model` is a tiny transformer that `fit` made from `photos`, beside its exact exports."""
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
        for kind in ("savedmodel", "onnx", "litert"):
            assert (
                helpers.command(
                    "export", "--keep_exemplars", model_dir="model", output=kind, format=kind
                )
                == 0
            )
    return folder


@pytest.fixture
def documented_parts(tmp_path_factory, monkeypatch):
    """Makes the backbone, head and loss of docs/development.md the module `documented_parts`."""
    path = tmp_path_factory.mktemp("parts") / "documented_parts.py"
    path.write_text("\n".join(helpers.blocks("docs/development.md", "python")))
    monkeypatch.syspath_prepend(path.parent)


@pytest.fixture(scope="session")
def browser():
    from selenium import webdriver

    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        helpers.unavailable("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    quiet = "gpu quic background-networking component-update sync dev-shm-usage".split()  # noqa: SIM905
    for argument in ("--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)):
        options.add_argument(argument)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        chrome.set_window_size(1300, 1000)
        yield chrome


@pytest.fixture(scope="session")
def _loopback(tmp_path_factory):
    from polytag.benchmarks.loopback import loopback_buckets, minio_program

    if not minio_program():
        helpers.unavailable("minio is not installed; `make test` gets it with micromamba")
    with loopback_buckets(tmp_path_factory.mktemp("minio")) as state:
        yield state


@pytest.fixture
def loopback(_loopback, monkeypatch):
    """The only place that a client is ever pointed at."""
    from polytag.support import bucket_clients

    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name, value in _loopback.environment().items():
        monkeypatch.setenv(name, value)
    bucket_clients.client.cache_clear()
    _loopback.refusals, _loopback.requests = [], []
    yield _loopback
    assert not [line for line in _loopback.requests if "Metadata" in line or " /latest/" in line]


@pytest.fixture
def bucket(loopback):
    """The URL of an empty folder."""
    return f"s3://private/{uuid.uuid4().hex[:8]}"
