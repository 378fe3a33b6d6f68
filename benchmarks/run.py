"""`make bench`: polytag beside its peers, on an idle machine. A GPU is used if there is one."""

import math
import os
import platform
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from PIL import Image

from polytag.benchmarks.harness import KEEP_FREED_MEMORY, ROOT, Contender, compare, run_once
from polytag.benchmarks.loopback import PRIVATE, loopback_buckets
from polytag.benchmarks.own_flags import Definer
from polytag.benchmarks.workload import CLASSES, write_list
from polytag.data_processing.conversion.converter import convert
from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.readers.mlimages_list import ListReader
from polytag.data_processing.records.manifest import MANIFEST
from polytag.support import cli
from polytag.support.buckets import locate
from polytag.support.errors import UserError
from polytag.support.files import existing_folder
from polytag.support.machine_limits import cores

SECTIONS = (
    "training",
    "mobile",
    "input",
    "bucket",
    "prediction",
    "features",
    "metrics",
    "conversion",
    "startup",
)
_PHOTOS = 4000


@dataclass
class Bench:
    folder: Path
    values: flags.FlagValues

    def __post_init__(self) -> None:
        self.listing, self.rounds = self.folder / "photos" / "list.txt", self.values.rounds
        self.listing.parent.mkdir()
        photos = sorted(existing_folder(self.values.photos, "--photos").glob("*.jp*g"))
        if not photos:
            raise UserError(f"{self.values.photos} holds no JPEG photos")
        write_list(self.listing, photos, _PHOTOS)
        for layout in ("polytag", "mlimages"):
            output = self.folder / layout / "train"
            convert(
                Conversion(output, self.listing.parent, CLASSES, layout=layout),
                ListReader(self.listing),
            )
        self.size = {"batch_size": self.values.batch_size, "steps": self.values.steps}

    def _ours(self, function: str, layout: str = "polytag", **settings: Any) -> Contender:
        return Contender(
            "ours", function, self.size | {"records": self.folder / layout / "train"} | settings
        )

    def _peer(self, function: str, **settings: object) -> Contender:
        return Contender(
            "peers", function, self.size | {"listing": self.listing} | settings, self.values.peers
        )

    def training(self) -> None:
        tuned, estimator = (
            self._peer("train"),
            self._ours("train", architecture="standard", engine="estimator"),
        )
        tuned.environment, estimator.python = KEEP_FREED_MEMORY, self.values.estimator
        contenders = {
            "timm": self._peer("train"),
            "timm, allocator tuned": tuned,
            "polytag": self._ours("train", architecture="standard"),
            "polytag, ML-Images ResNet": self._ours("train"),
            "polytag, bfloat16": self._ours("train", architecture="standard", precision="bfloat16"),
            "Limit from the matrix-product rate": Contender("ours", "limit", {}),
        }
        if Path(estimator.python).exists():
            contenders["polytag, estimator"] = estimator
        step = (
            self.values.batch_size
            / compare("Training", "images/s", contenders, self.rounds)["polytag"].median
        )
        for classes, summaries in ((CLASSES, True), (100_000, False)):
            settings = {
                "classes": classes,
                "batch_size": self.values.batch_size,
                "summaries": summaries,
            }
            cost = run_once(Contender("ours", "loss_milliseconds", settings))[0]
            print(
                f"Adaptive loss, {settings}: {cost:.1f} ms, {cost / 1000 / step:.2%} of "
                "polytag's step"
            )

    def mobile(self) -> None:
        size: dict[str, Any] = {"batch_size": 32, "steps": 4 * self.values.steps}
        for architecture, network in (
            ("mobilenetv4", "mobilenetv4_conv_small"),
            ("mobilenetv3", "mobilenetv3_large_100"),
        ):
            peer = self._peer("train", **size, network=network)
            peer.environment = KEEP_FREED_MEMORY
            ours = self._ours("train", **size, architecture=architecture)
            contenders = {"timm, allocator tuned": peer, "polytag": ours}
            compare(f"Training {network}", "images/s", contenders, self.rounds)

    def input(self) -> None:
        size: dict[str, Any] = {"batch_size": 32, "steps": 200}
        contenders = {
            "Plain tf.data": self._ours("feed_plain", "mlimages", **size),
            "torchvision DataLoader": self._peer("feed", **size),
            "polytag": self._ours("feed", "polytag", **size),
            "polytag, the host's part": self._ours("feed", on_device=True, **size),
            "polytag, --augment=light": self._ours("feed", "polytag", augment="light", **size),
            "Only decoding": Contender("ours", "decode_only", size | {"listing": self.listing}),
        }
        ours = compare("Input", "images/s", contenders, self.rounds)["polytag, the host's part"]
        print(f"Cores for 22,000 images/s: {math.ceil(22_000 / ours.median * cores())}")
        serial = {
            f"Batch {batch}": self._ours(
                "serial_microseconds", batch_size=batch, steps=16384 // batch
            )
            for batch in (32, 256)
        }
        compare("Serial work", "microseconds per image", serial, self.rounds)

    def bucket(self) -> None:
        size: dict[str, Any] = {"batch_size": 32, "steps": 400, "on_device": True}
        with loopback_buckets(self.folder) as loopback:
            os.environ.update(loopback.environment())
            convert(
                Conversion(
                    records := locate(f"s3://{PRIVATE}/train"), self.listing.parent, CLASSES
                ),
                ListReader(self.listing),
            )
            loopback.delay = 0.02
            contenders = {
                "A local disk": self._ours("feed", **size),
                "MinIO, 20 ms away": self._ours("feed", **size, records=records),
            }
            compare("Input", "images/s", contenders, self.rounds)

    def prediction(self) -> None:
        size = {"batch_size": 32, "steps": self.values.steps}
        ours = Contender("ours", "predict", size | {"listing": self.listing})
        compare(
            "Prediction",
            "images/s",
            {"timm": self._peer("predict", **size), "polytag": ours},
            self.rounds,
        )

    def features(self) -> None:
        for source, size, steps in (
            ("facebook/dinov2-small", 224, 8),
            ("google/siglip-base-patch16-224", 224, 4),
        ):
            work: dict[str, Any] = {
                "source": source,
                "size": size,
                "batch_size": 16,
                "steps": steps,
            }
            contenders = {}
            for precision in self.values.precisions.split(","):
                peer = self._peer("features", **work, precision=precision)
                peer.environment = KEEP_FREED_MEMORY
                contenders[f"transformers, allocator tuned, {precision}"] = peer
                contenders[f"polytag, {precision}"] = self._ours(
                    "features", **work, precision=precision
                )
            contenders["polytag, int8"] = self._ours("features", **work, precision="int8")
            compare(f"{source} at {size} px", "images/s", contenders, self.rounds)

    def metrics(self) -> None:
        contenders = {"polytag": "metrics_seconds", "scikit-learn": "sklearn_seconds"}
        compare(
            "Metrics",
            "s",
            {k: Contender("plain", v, {}) for k, v in contenders.items()},
            self.rounds,
        )

    def conversion(self) -> None:
        sizes = {p.name: p.stat().st_size for p in (self.folder / "polytag/train").iterdir()}
        manifest = sizes.pop(MANIFEST)
        own = sum(path.stat().st_size for path in self.listing.parent.glob("*/*"))
        print(
            f"Bytes per image beyond its own: {(sum(sizes.values()) - own) / _PHOTOS:.0f} in "
            f"records and index, beside one manifest of {manifest:,} bytes"
        )
        contenders = {
            "Only decoding": Contender("plain", "decode_rate", {"listing": self.listing}),
            "polytag convert": Contender(
                "plain", "convert_rate", {"listing": self.listing, "images": _PHOTOS}
            ),
        }
        compare("Conversion of photos", "images/s", contenders, self.rounds)
        small = self.folder / "small"
        small.mkdir()
        pictures = [small / f"{number}.jpg" for number in range(20_000)]
        for number, path in enumerate(pictures):
            Image.fromarray(
                np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
            ).save(path)
        for count in (20_000, 200_000):
            write_list(small / f"{count}.txt", pictures, count)
        for fraction in (0, 0.1):
            contenders = {
                f"{n:,} images": Contender(
                    "plain",
                    "convert_rate",
                    {"listing": small / f"{n}.txt", "images": n, "val_fraction": fraction},
                )
                for n in (20_000, 200_000)
            }
            few, many = compare(f"--val_fraction={fraction}", "images/s", contenders, 1).values()
            print(f"Memory per further image: {(many.peak - few.peak) / 180_000:.0f} bytes")

    def startup(self) -> None:
        contenders = {
            f: Contender("plain", "answer_seconds", {"flag": f}) for f in ("--help", "--lr=fast")
        }
        compare("train.py", "s", contenders, self.rounds)


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = Definer(values)
    add.text("photos", "A folder of JPEG photos.", "../shared/data/voc100/JPEGImages")
    add.text("only", "The sections to run.", ",".join(SECTIONS))
    add.text("precisions", "For features. Add bfloat16 where the hardware has it.", "float32")
    add.integer("rounds", 3, "Runs of each contender.", low=1)
    add.integer("batch_size", 16, "Images per training step.", low=1)
    add.integer("steps", 5, "Timed steps per run; use about 100 on a GPU.", low=1)
    add.text("peers", "The Python that has timm.", str(ROOT / ".venv-peers/bin/python"))
    add.text(
        "estimator", "The Python that has tf.estimator.", str(ROOT / ".venv-estimator/bin/python")
    )
    cli.parse(values, argv, __doc__)
    if not set(sections := values.only.split(",")) <= set(SECTIONS):
        raise cli.UsageError(f"--only takes any of {','.join(SECTIONS)}")
    print(f"{cores()} cores, {platform.platform()}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), values)
        for section in sections:
            getattr(bench, section)()


if __name__ == "__main__":
    sys.exit(cli.run(main))
