"""The first tag from ONNX, and the server beside `predict` and under a long, partly bad load.

  python -m benchmarks.serving --model_dir MODEL --images PHOTOS

The clients run on the same cores as the server.
"""

import collections
import contextlib
import io
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import urllib3
from absl import flags
from PIL import Image

from benchmarks.harness import ROOT
from polytag.benchmarks.own_flags import Definer
from polytag.support import cli
from polytag.support.console import progress

_CLIENTS, _WARM_UP, _BAD_EVERY, _MEMORY_READINGS = 16, 64, 10, 10
_POLYTAG = sys.executable, "-m", "polytag"
_FIRST_TAG = """import sys, polytag
polytag.load(sys.argv[1]).tag(sys.argv[2])
peak = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
print(peak, "tensorflow" in sys.modules, flush=True)"""


class Answer(NamedTuple):
    status: int  # 0 if there was none.
    seconds: float


def _polytag(*arguments: str) -> float:
    """Seconds."""
    began = time.perf_counter()
    done = subprocess.run([*_POLYTAG, *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return time.perf_counter() - began


def _first_tag(export: Path, photo: Path) -> tuple[float, float]:
    """Seconds from starting Python, and its peak in bytes."""
    command = [sys.executable, "-c", _FIRST_TAG, str(export), str(photo)]
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as python:
        assert python.stdout
        peak, imported = python.stdout.readline().split()
        assert imported == "False"
        return time.perf_counter() - began, float(peak) * 1024


def _predict_rate(model: Path, photos: Sequence[Path]) -> float:
    """Without its start-up: the time of the first few photos alone is taken off."""
    seconds = []
    for part in (photos[:_WARM_UP], photos):
        with tempfile.TemporaryDirectory() as scratch:
            (listing := Path(scratch, "list.txt")).write_text("".join(f"{p}\n" for p in part))
            where = f"--model_dir={model}", f"--images={listing}", f"--result={scratch}/tags.jsonl"
            seconds.append(_polytag("predict", *where))
    return (len(photos) - _WARM_UP) / (seconds[1] - seconds[0])


class Server:
    def __init__(self, url: str, process: psutil.Process) -> None:
        self._url, self.process = url, process
        self._pool = urllib3.PoolManager(maxsize=_CLIENTS, retries=False, timeout=600)

    def _ask(self, body: bytes) -> Answer:
        began, status = time.perf_counter(), 0
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            status = self._pool.request("POST", f"{self._url}tag", body=body).status
        return Answer(status, time.perf_counter() - began)

    def ask(self, bodies: Sequence[bytes], clients: int = _CLIENTS) -> list[Answer]:
        with ThreadPoolExecutor(clients) as threads:
            return list(threads.map(self._ask, bodies))


@contextlib.contextmanager
def serving(model: Path) -> Iterator[Server]:
    command = [*_POLYTAG, "serve", f"--model_dir={model}", "--port=0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield Server(process.stdout.readline().split()[-1], psutil.Process(process.pid))
        finally:
            process.terminate()


def _latency(answers: Sequence[Answer]) -> str:
    median, slow = np.percentile([1000 * answer.seconds for answer in answers], [50, 99])
    return f"median {median:.0f} ms, 99th percentile {slow:.0f} ms"


def _server_rate(model: Path, photos: Sequence[Path]) -> float:
    bodies = [photo.read_bytes() for photo in photos]
    with serving(model) as server:
        server.ask(bodies[:_WARM_UP])
        began = time.perf_counter()
        answers = server.ask(bodies[_WARM_UP:])
        assert {answer.status for answer in answers} == {200}
        return len(answers) / (time.perf_counter() - began)


def _bad_bodies(photo: bytes) -> dict[str, bytes]:
    Image.new("1", (20_000, 20_000)).save(bomb := io.BytesIO(), "PNG")
    return {
        "empty": b"",
        "text": b"no picture",
        "cut short": photo[: len(photo) // 2],
        "400 megapixels": bomb.getvalue(),
        "40 MB": bytes(40 << 20),
    }


def _soak(model: Path, photos: Sequence[Path], count: int) -> None:
    good = [photo.read_bytes() for photo in photos]
    streams = itertools.cycle(_bad_bodies(good[0]).items()), itertools.cycle(good)
    requests = [
        ("good", next(streams[1])) if number % _BAD_EVERY else next(streams[0])
        for number in range(count)
    ]
    answers, memory = collections.defaultdict(list), []
    with serving(model) as server:
        for places in progress(np.array_split(range(count), _MEMORY_READINGS), unit="part"):
            kinds, bodies = zip(*(requests[place] for place in places), strict=True)
            for kind, answer in zip(kinds, server.ask(bodies), strict=True):
                answers[kind].append(answer)
            memory.append(round(server.process.memory_info().rss / 1e6))
        answers["good, one client"] = server.ask(good[:100], clients=1)
    for kind, own in answers.items():
        statuses = dict(collections.Counter(answer.status for answer in own))
        print(f"  {kind}: statuses {statuses}; {_latency(own)}")
    print(f"  resident MB after each tenth: {memory}", flush=True)


def _spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    add = Definer(values)
    add.text("model_dir", "A model folder.")
    add.text("images", "A folder of JPEGs.")
    add.integer("count", 400, "The photos of a timed run.", low=1)
    add.integer("rounds", 3, "Alternating timed runs; 0 leaves them out.")
    add.integer("requests", 5000, "Of each long load; 0 leaves them out.")
    cli.parse(values, argv, __doc__, required=["model_dir", "images"])
    found = sorted(Path(values.images).resolve().glob("*.jp*g"))
    photos = list(itertools.islice(itertools.cycle(found), _WARM_UP + values.count))
    with tempfile.TemporaryDirectory() as scratch:
        model, export = Path(values.model_dir).resolve(), Path(scratch, "onnx")
        _polytag("export", f"--model_dir={model}", f"--output={export}", "--format=onnx")
        seconds, peaks = zip(*(_first_tag(export, photo) for photo in photos[:7]), strict=True)
        print(f"first tag from ONNX: {_spread(seconds)} s, {max(peaks) / 1e6:.0f} MB", flush=True)
        served = {"serve, model folder": model, "serve, ONNX": export}
        rates = collections.defaultdict(list)
        for _ in progress(range(values.rounds), unit="round"):
            rates["predict"].append(_predict_rate(model, photos))
            for name, place in served.items():
                rates[name].append(_server_rate(place, photos))
        for name, own in rates.items():
            ratios = np.divide(own, rates["predict"]).tolist()
            print(f"{name}: {_spread(own)} images/s, {_spread(ratios)} of predict", flush=True)
        for name, place in served.items() if values.requests else ():
            print(f"{name}, {values.requests:,} requests:")
            _soak(place, photos, values.requests)


if __name__ == "__main__":
    sys.exit(cli.run(main))
