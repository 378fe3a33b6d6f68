"""Runs model.tflite in LiteRT."""

import queue
from pathlib import Path
from typing import Any

import numpy as np

from polytag.support.extras import needing
from polytag.support.machine_limits import cores
from polytag.tagger.inference.runtime import Outputs, is_small
from polytag.tagger.model.description import Description
from polytag.tagger.model.export_format import INTEGER_OUTPUTS, OUTPUTS, PIXELS


def interpreter_type() -> Any:
    with needing("litert", "LiteRT"):
        from ai_edge_litert.interpreter import Interpreter
    return Interpreter


class LiteRtRuntime:
    batch_size = 1  # A batch of another size has all tensors allocated anew.

    def __init__(self, path: Path, description: Description) -> None:
        self.concurrency, self._description = cores() if is_small(path) else 1, description
        self._free: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(self.concurrency):
            interpreter = interpreter_type()(str(path), num_threads=cores() // self.concurrency)
            self._free.put(runner := interpreter.get_signature_runner())
        self._outputs = runner.get_output_details()

    def _run(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        runner = self._free.get()
        try:
            return runner(**{PIXELS: pixels})
        finally:
            self._free.put(runner)

    def _from_integers(self, pixels: np.ndarray) -> Outputs:
        found = [self._run(image[None]) for image in pixels]

        def real(name: str) -> np.ndarray:
            scale, zero_point = self._outputs[name]["quantization"]
            return (np.concatenate([each[name] for each in found], dtype="f") - zero_point) * scale

        logits, features = map(real, INTEGER_OUTPUTS)
        return Outputs(self._description.as_scores(logits), features)

    def __call__(self, pixels: np.ndarray, **_: np.ndarray) -> Outputs:
        if self._outputs.keys() == set(INTEGER_OUTPUTS):
            return self._from_integers(pixels)
        found = self._run(pixels)
        return Outputs(*(found[name] for name in OUTPUTS))
