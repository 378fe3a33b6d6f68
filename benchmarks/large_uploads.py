"""The server's memory while 64 clients send pictures at its default limits, side by side.

python -m benchmarks.large_uploads --model_dir MODEL_OR_EXPORT
"""

import collections
import io
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import flags
from PIL import Image

from polytag.benchmarks.own_flags import Definer
from polytag.benchmarks.serving import serving
from polytag.data_processing.images.decoding import as_file
from polytag.settings.commands import ServeOptions
from polytag.support import cli

_SIDES = 10_000, ServeOptions.max_megapixels * 100


def _bodies() -> list[bytes]:
    """Returns the kinds that take the most memory, each filled up to the largest body."""
    exif, grey = Image.Exif(), Image.linear_gradient("L").resize(_SIDES)
    exif[0x0112] = 6
    colour, clear = grey.convert("RGB"), Image.merge("RGBA", [grey] * 4)
    files = [as_file(np.dstack([np.asarray(grey, np.uint16)] * 4), None)]
    for picture, kind, options in (
        (colour, "JPEG", {}),
        (colour, "JPEG", {"progressive": True, "subsampling": 0}),
        (clear, "PNG", {"compress_level": 1}),
        (clear, "WEBP", {"method": 2}),
        (clear, "AVIF", {"speed": 10, "subsampling": "4:4:4"}),
        (grey.convert("F"), "TIFF", {"compression": "tiff_adobe_deflate"}),
    ):
        picture.save(buffer := io.BytesIO(), kind, exif=exif, **options)
        files.append(buffer.getvalue())
    return [data.ljust(ServeOptions.max_body_mb << 20, b"\0") for data in files]


def _megabytes(pid: int, key: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{key}:")[2].split()[0]) // 1000


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    Definer(values).text("model_dir", "A model folder or an export.")
    cli.parse(values, argv, __doc__, required=["model_dir"])
    bodies, clients = _bodies(), ServeOptions.max_queue
    with serving(Path(values.model_dir).resolve()) as server:
        idle, began = _megabytes(server.process.pid, "VmRSS"), time.perf_counter()
        answers = server.ask([bodies[at % len(bodies)] for at in range(clients)], clients)
        above = _megabytes(server.process.pid, "VmHWM") - idle
    statuses = dict(collections.Counter(answer.status for answer in answers))
    print(f"{statuses} in {time.perf_counter() - began:.0f} s; {above:,} MB above {idle:,} MB")


if __name__ == "__main__":
    sys.exit(cli.run(main))
