import os

import numpy as np
import pytest

from polytag.support.cache_bound import claim_rows, trim_cache
from polytag.support.vector_cache import VectorCache

KEYS = np.arange(2**63 - 150, 2**63 + 150, dtype=np.uint64)
OLD, NEW, GONE = np.split(KEYS, 3)


@pytest.mark.parametrize(
    ("megabytes", "kept"),
    [(9, [1, 1, 1, 1]), (2.2, [1, 1, 0, 0]), (1.2, [0, 1, 0, 0]), (0, [0, 1, 0, 0])],
)
def test_unused_rows_go_first_and_then_the_oldest_models(megabytes, kept, cold_cache, monkeypatch):
    monkeypatch.setenv("POLYTAG_CACHE_GB", str(megabytes / 1000))
    unused, shared = VectorCache("unused", 2000), VectorCache("shared", 2000)
    for cache in (unused, shared):
        cache.add(KEYS, np.ones((300, 2000)))
    os.utime(unused.path, (0, 0))
    for name, keys in (("gone", GONE), ("old", OLD), ("new", NEW)):
        (cold_cache / name).touch()
        claim_rows(cold_cache / name, {shared.path: keys})
    (cold_cache / "gone").unlink()
    trim_cache(sparing=cold_cache / "new")
    found = [shared.read(keys)[1] for keys in (OLD, NEW, GONE)] + [unused.read(KEYS)[1]]
    assert [mask.mean() for mask in found] == kept
