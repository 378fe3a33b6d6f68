"""polytag's side of the TensorFlow benchmarks, and the plain pipeline that it is compared with."""

import dataclasses
import itertools
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from polytag.support.process import load_tensorflow

load_tensorflow()
import tensorflow as tf

from polytag.benchmarks.workload import (
    CLASSES,
    FEATURE_WARM_UP,
    SIZE,
    TAGS,
    WARM_UP_STEPS,
    rate,
    read_list,
)
from polytag.data_processing.images.preprocessing import Preprocessing
from polytag.data_processing.pipeline.input_fn import RecordInput, in_batches
from polytag.data_processing.pipeline.order import Share
from polytag.data_processing.pipeline.read_plans import SHARD, plan_reads
from polytag.data_processing.pipeline.record_reading import (
    in_parallel,
    read_at_once,
    read_windows,
    untuned,
)
from polytag.data_processing.records.split import Split, open_split, shard_files
from polytag.data_processing.sources.pictures import find_pictures
from polytag.models.context import Context
from polytag.models.heads.mixed import Mixed
from polytag.settings.config import Config, make_config
from polytag.support.arrays import initial_value
from polytag.tagger.inference.batches import Batches
from polytag.tagger.inference.frozen_features import INT8, Describer
from polytag.tagger.inference.tensorflow_runtime import TensorFlowRuntime
from polytag.tagger.model.loading import load_pretrained
from polytag.tagger.model.trained_model import untrained_model
from polytag.tagger.train.defaults import for_tagging
from polytag.train import train as train_tagger
from polytag.training.engines.devices import set_up_devices
from polytag.training.engines.predictor import Predictor
from polytag.training.hooks.base import Hook, StepResult
from polytag.training.hooks.summaries import write_summaries
from polytag.training.resume import choose_order
from polytag.training.run import Run
from polytag.training.step.variable_store import VariableStore

# ResNet-50 at 224 px takes 4.09 G multiply-adds, and its backward pass twice that.
_FLOPS_PER_IMAGE = 6 * (4.09e9 + 2048 * CLASSES)


def train(records: str, batch_size: int, steps: int, **settings: Any) -> float:
    """The whole of `train.py`, on one device, timed from a hook."""
    times = []

    class Stopwatch(Hook):
        def after_step(self, run: Run, result: StepResult) -> None:
            times.append(time.perf_counter())

    first_gpu = {"num_gpus": min(1, len(tf.config.list_physical_devices("GPU")))}
    length = {"max_iter": WARM_UP_STEPS + steps, "log_interval": 100, "lr": 1e-4}
    with tempfile.TemporaryDirectory() as folder:
        fixed = {
            "data_dir": records,
            "model_dir": folder,
            "resnet_size": 50,
            "batch_size": batch_size,
        }
        train_tagger(make_config(fixed | length | first_gpu | settings), (Stopwatch(),))
    return steps * batch_size / (times[-1] - times[WARM_UP_STEPS - 1])


def limit() -> float:
    """Images per second if training were all large matrix products."""
    side = 16384 if tf.config.list_physical_devices("GPU") else 2048
    matrix = tf.random.normal([side, side])
    products = ((matrix @ matrix)[0, 0].numpy() for _ in range(100))
    return rate(products, 1, 3, 20) * 2 * side**3 / _FLOPS_PER_IMAGE


def _share(split: Split, batch_size: int) -> Share:
    config = for_tagging(make_config({"batch_size": batch_size}), split.manifest, 1)
    return Share(choose_order(config, split, None))


def feed(
    records: str, batch_size: int, steps: int, augment: str = "mlimages", on_device: bool = False
) -> float:
    split = open_split(records)
    source = RecordInput(split, Preprocessing(SIZE), augment, augments_on_device=on_device)
    return rate(source.training(_share(split, batch_size), batch_size), batch_size, 20, steps)


def serial_microseconds(records: str, batch_size: int, steps: int) -> float:
    """Processor time per image of the stages that exist once, whatever the number of cores.

    Those are all up to where a batch is handed to its decoders, less the parallel reads, which are
    timed apart on the same plans. Opening a read takes a lock, so it counts. The figure is a small
    difference of large ones, so it is the median of many short turns.
    """
    split = open_split(records)
    share, images = _share(split, batch_size), batch_size * steps
    sizes = itertools.accumulate(len(window.positions) for window in share.windows())
    count, images = next((n, total) for n, total in enumerate(sizes, 1) if total >= images)

    def windows() -> Any:
        return itertools.islice(share.windows(), count)

    def seconds(dataset: tf.data.Dataset) -> float:
        iterator = iter(dataset)
        began = time.process_time()
        next(iterator, None)
        return time.process_time() - began

    reads = np.vstack([plan.reads for plan in plan_reads(split.index, windows())])
    files = np.array([str(path) for path in split.files])[reads[:, SHARD]]
    whole, reading, opening = (
        untuned(dataset).filter(lambda *_: False)
        for dataset in (
            in_batches(read_windows(split, windows), batch_size),
            # It holds two windows as the whole does, and so writes to memory that is as cold.
            in_parallel(read_at_once, files, reads).shuffle(2 * len(reads) // count),
            in_parallel(lambda *read: read_at_once(*read).take(0), files, reads),
        )
    )
    turns = [seconds(whole) - seconds(reading) + seconds(opening) for _ in range(9)]
    return 1e6 * float(np.median(turns)) / images


def decode_only(listing: str, batch_size: int, steps: int) -> float:
    """The ceiling of any pipeline that reads whole photos at full size."""
    paths = tf.data.Dataset.from_tensor_slices([str(path) for path, _ in read_list(listing)])
    corners = paths.repeat().map(
        lambda path: tf.io.decode_jpeg(tf.io.read_file(path), 3)[0, 0],
        num_parallel_calls=tf.data.AUTOTUNE,
    )
    return rate(corners.batch(batch_size).prefetch(2), batch_size, 20, steps)


def _plain_example(payload: tf.Tensor) -> Any:
    schema = dict.fromkeys(("image", "label"), tf.io.FixedLenFeature([], tf.string))
    found = tf.io.parse_single_example(payload, schema)
    image = tf.image.convert_image_dtype(tf.io.decode_jpeg(found["image"], 3), tf.float32)
    begin, extent, _ = tf.image.sample_distorted_bounding_box(
        tf.shape(image),
        tf.zeros([1, 0, 4]),
        area_range=(0.7, 1.0),
        use_image_if_no_bounding_boxes=True,
    )
    image = tf.ensure_shape(tf.slice(image, begin, extent), [None, None, 3])
    image = tf.image.random_flip_left_right(tf.image.resize(image, [SIZE, SIZE]))

    def jitter(pixels: tf.Tensor) -> tf.Tensor:
        pixels = tf.image.random_saturation(tf.image.random_brightness(pixels, 32 / 255), 0.5, 1.5)
        pixels = tf.image.random_contrast(tf.image.random_hue(pixels, 0.2), 0.5, 1.5)
        return tf.clip_by_value(pixels, 0.0, 1.0)

    def rotated() -> tf.Tensor:
        angle, centre = tf.random.uniform([], -math.pi / 4, math.pi / 4), (SIZE - 1) / 2
        cos, sin = tf.cos(angle), tf.sin(angle)
        turn = [cos, -sin, centre * (1 - cos + sin), sin, cos, centre * (1 - sin - cos), 0, 0]
        return tf.raw_ops.ImageProjectiveTransformV2(
            images=image[None],
            transforms=[turn],
            output_shape=[SIZE, SIZE],
            interpolation="NEAREST",
        )[0]

    third = tf.random.uniform([], 0, 3, tf.int32)
    image = tf.switch_case(third, [lambda: jitter(rotated()), lambda: jitter(image), lambda: image])
    return image * 2 - 1, tf.io.decode_raw(found["label"], tf.float32)


def feed_plain(records: str, batch_size: int, steps: int) -> float:
    """Decodes whole, converts to float, augments, shuffles decoded images; dense labels."""
    payloads = tf.data.TFRecordDataset([str(path) for path in shard_files(Path(records))]).repeat()
    examples = payloads.map(_plain_example, num_parallel_calls=tf.data.AUTOTUNE).shuffle(2048)
    return rate(examples.batch(batch_size).prefetch(2), batch_size, 20, steps)


def predict(listing: str, batch_size: int, steps: int) -> float:
    """From image files to scores, as `polytag predict` does."""
    gpus = (0,) * bool(tf.config.list_physical_devices("GPU"))
    config = Config(
        architecture="standard",
        resnet_size=50,
        class_num=CLASSES,
        resize="center",
        visiable_gpu=gpus,
    )
    model = untrained_model(config)
    model.weights = {name: initial_value(0, name, *v) for name, v in model.trace()[0].items()}
    runtime = TensorFlowRuntime(model, "", set_up_devices(config).names)
    batches = Batches(model.describe(), images_at_a_time=batch_size)
    found = batches.predict(runtime, find_pictures(listing))
    pictures = (each for batch in found for each in batch.pictures)
    ends = itertools.islice(pictures, batch_size - 1, None, batch_size)
    return rate(ends, batch_size, WARM_UP_STEPS, steps)


def features(
    records: str, source: str, size: int, precision: str, batch_size: int, steps: int
) -> float:
    """From records to features, as `polytag fit` computes those that its cache lacks."""
    model = load_pretrained(source)
    gpus = (0,) * bool(tf.config.list_physical_devices("GPU"))
    devices = set_up_devices(Config(visiable_gpu=gpus))
    blocks = model.backbone.integer_blocks(model.weights) if precision == INT8 else {}
    describer = Describer(model.backbone, precision, Mixed(0), blocks)
    predictor = Predictor(describer, devices, paired=True)
    squares = dataclasses.replace(model.preprocessing, size=size)
    batches = RecordInput(open_split(records), squares).evaluation(batch_size)
    outputs = predictor.run(model.weights, batches.map(lambda images, _: (images,)))
    return rate(outputs, batch_size, FEATURE_WARM_UP, steps)


def loss_milliseconds(classes: int, batch_size: int, summaries: bool) -> float:
    """Per step: dense labels, counters, loss and gradient, and summaries every 100th step."""
    model_fn = untrained_model(Config(class_num=classes)).model_fn
    store = VariableStore(0, {})
    sparse = {
        "ids": tf.random.uniform([batch_size, TAGS], 1, classes, tf.int64),
        "values": tf.ones([batch_size, TAGS]),
        "unlisted": tf.zeros([batch_size]),
    }

    @tf.function(autograph=False)
    def step(logits: tf.Tensor, sparse: Any, number: tf.Tensor) -> Any:
        labels, pooled = model_fn.prepare(sparse, tf.ones([batch_size], tf.bool))
        context = Context(store.get, training=True, step=number)
        with tf.GradientTape() as tape:
            tape.watch(logits)
            cells = model_fn.loss(logits, labels)
            loss = tf.reduce_sum(model_fn.loss.in_training(cells, pooled, context)) / batch_size
        for name, value in context.updates.items():
            store.variables[name].assign(value)
        return loss, tape.gradient(loss, logits), context.summaries | {"cell_loss": cells}

    logits = tf.random.normal([batch_size, classes])
    images = np.random.default_rng(0).integers(0, 256, (6, SIZE, SIZE, 3), np.uint8)

    def steps() -> Any:
        for number in range(110):
            loss, _, shown = step(logits, sparse, tf.constant(number, tf.int64))
            if summaries and number == 50:
                write_summaries(writer, number, shown | {"images": images})
            yield float(loss)

    with tempfile.TemporaryDirectory() as folder:
        writer = tf.summary.create_file_writer(folder)
        return 1000 / rate(steps(), 1, 10, 100)
