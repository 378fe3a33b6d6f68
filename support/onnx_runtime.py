"""Imports ONNX Runtime, with its telemetry off."""

import functools
import os
from typing import Any

from polytag.support.extras import needing

CPU = "CPUExecutionProvider"


@functools.cache
def onnx_module() -> Any:
    """Imports `onnxruntime`, which would by default report its use to Microsoft."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with needing("onnx", "ONNX"):
        import onnxruntime
    return onnxruntime
