"""A fit's .npy files, whose rows begin with the content hash of their image."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import xxhash

from polytag.data_processing.records.manifest import FINGERPRINT_TYPE, array_header, write_array
from polytag.support.errors import DamagedError
from polytag.support.ownership import Kind

KEY = FINGERPRINT_TYPE.descr[0][0]


def _is_keyed(path: Path) -> bool:
    with open(path, "rb") as stream:
        kind = array_header(stream)[1]
        return kind is not None and np.load(path, "r").dtype.descr[:1] == FINGERPRINT_TYPE.descr


KEYED_ARRAY = Kind("an array by image", _is_keyed)


def write_keyed(path: Path, kind: np.dtype, count: int, parts: Iterable[np.ndarray]) -> str:
    """Returns the digest of the rows."""
    return write_array(path, kind, count, (part.tobytes() for part in parts), xxhash.xxh3_128())


def read_keyed(path: Path, digest: str, remedy: str) -> np.ndarray:
    found = np.load(path, "r") if KEYED_ARRAY.holds(path) else None
    if found is None or xxhash.xxh3_128_hexdigest(found.view(np.uint8).data) != digest:
        raise DamagedError(path, "its digest differs", remedy)
    return found
