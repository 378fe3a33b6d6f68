"""The perceptual hashes of a split's images, by which its near-copies are found."""

import numpy as np

from polytag.data_processing.images.near_duplicates import PERCEPTUAL_HASH, perceptual_hash
from polytag.data_processing.records.examples import Record
from polytag.data_processing.records.split import Split
from polytag.support.console import progress
from polytag.support.parallel import parallel_map
from polytag.support.process import cores
from polytag.support.vector_cache import VectorCache

_HASHES_AT_A_TIME = 1024


def perceptual_hashes(split: Split) -> np.ndarray:
    """Returns one for each image. They are cached."""

    def hashed(record: Record) -> bytes:
        found = np.frombuffer(perceptual_hash(record.image), PERCEPTUAL_HASH).copy()
        found["taken"] = record.taken or found["taken"]
        return found.tobytes()

    cache, fingerprints = VectorCache("looks", PERCEPTUAL_HASH.itemsize, "u1"), split.fingerprints()
    hashes, found = cache.read(fingerprints)
    missing = np.flatnonzero(~found)
    with progress(total=len(missing), desc="finding near-copies") as bar:
        for start in range(0, len(missing), _HASHES_AT_A_TIME):
            part = missing[start : start + _HASHES_AT_A_TIME]
            made = b"".join(parallel_map(hashed, split.read(part), cores()))
            hashes[part] = np.frombuffer(made, np.uint8).reshape(len(part), -1)
            cache.add(fingerprints[part], hashes[part])
            bar.update(len(part))
    return hashes.view(PERCEPTUAL_HASH)[:, 0]
