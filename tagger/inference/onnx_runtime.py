"""Runs model.onnx in ONNX Runtime."""

import contextlib
import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from polytag.support.batch_limit import BatchLimit
from polytag.support.console import log
from polytag.support.errors import op_cause
from polytag.support.machine_limits import cores
from polytag.support.onnx_runtime import CPU, onnx_module
from polytag.tagger.inference.runtime import Outputs, is_small, within_memory
from polytag.tagger.model.export_format import OUTPUTS, PIXELS

_GPU = "CUDAExecutionProvider"
# The runtime packs kernels into new memory, and the old is not given back. That gains about a
# tenth of the speed for 1.7 times the weights' memory, which only a small model is worth.
_LARGEST_PACKED = 300_000_000
_OUT_OF_MEMORY = re.compile(r"failed to allocate|out of memory|_ALLOC_FAILED", re.IGNORECASE)


def _session(model: Path | bytes, callers: int, providers: list[Any]) -> Any:
    options = onnx_module().SessionOptions()
    # The count includes one caller. The runtime's own would ignore a container's share.
    options.intra_op_num_threads = cores() - callers + 1
    options.log_severity_level = 4  # Errors come as exceptions too.
    options.enable_mem_pattern = False  # It would keep a block for each size of batch.
    # Idle threads would spin, on the cores that decode the next images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if isinstance(model, Path) and model.stat().st_size > _LARGEST_PACKED:
        options.add_session_config_entry("session.disable_prepacking", "1")
    # Its fallback would move to the CPU on any failure, and say so only on standard output.
    return onnx_module().InferenceSession(model, options, providers, enable_fallback=0)


def gpu_session(model: Path | bytes) -> tuple[Any, str]:
    """Returns one that really has a GPU, or else None and why not, which is "" in a CPU's build.

    The available providers describe only the build. The session knows which have started.
    """
    if _GPU not in onnx_module().get_available_providers():
        return None, ""
    with contextlib.redirect_stdout(io.StringIO()):  # It would print each missing library.
        getattr(onnx_module(), "preload_dlls", lambda: None)()  # From version 1.21 on.
    try:
        session = _session(model, 1, [(_GPU, {"use_tf32": "0"}), CPU])
    except Exception as error:  # The runtime has error types of its own.
        return None, op_cause(error)[:300]
    if _GPU in session.get_providers():
        return session, ""
    return None, 'it lacks a driver or CUDA libraries: pip install "onnxruntime-gpu[cuda,cudnn]"'


class OnnxRuntime:
    """A CPU takes two small batches at a time: threads that share an op wait for each other."""

    def __init__(self, path: Path, gpu: bool = True) -> None:
        """It takes a GPU if onnxruntime-gpu is installed, and can use one."""
        session, obstacle = gpu_session(path) if gpu else (None, "")
        on_cpu = cores() if is_small(path) else min(2, cores())
        self.concurrency, self.batch_size = (1, 32) if session else (on_cpu, 2)
        self._session = session or _session(path, self.concurrency, [CPU])
        self._limit = BatchLimit(lambda error: bool(_OUT_OF_MEMORY.search(str(error))))
        if obstacle:
            log.warning("ONNX Runtime runs on the CPU, though it is built for GPUs: %s", obstacle)
        elif session:
            log.info("ONNX Runtime runs on the GPU")

    def _run(self, pixels: np.ndarray) -> Outputs:
        return Outputs(*self._session.run(OUTPUTS, {PIXELS: pixels}))

    def __call__(self, pixels: np.ndarray, **_: np.ndarray) -> Outputs:
        return within_memory(self._limit, self._run, pixels)
