import shutil
import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from polytag.data_processing.records import fingerprints
from polytag.data_processing.records.split import open_split

SETS = st.lists(st.sampled_from([0, 1, 5, 2**63, 2**64 - 1]))


@given(SETS, SETS)
def test_overlap_and_duplicates_against_plain_python(own, other):
    values = np.array(own, np.uint64)
    assert list(fingerprints.shared(values, np.array(other, np.uint64))) == [
        x in other for x in own
    ]
    pairs = [(at, own.index(x)) for at, x in enumerate(own) if own.index(x) < at]
    assert fingerprints.duplicates(values, 2) == (len(pairs), pairs[:2])


def test_a_sample_tells_how_much_of_a_set_was_there_before():
    images = np.random.RandomState(0).randint(0, 2**63, 9000).astype(np.uint64)
    sample = fingerprints.sample(images[:3000])
    found = [
        fingerprints.share_in_sample(images[a:b], sample)
        for a, b in [(0, 3000), (0, 6000), (3000, 9000)]
    ]
    np.testing.assert_allclose(found, [1, 0.5, 0])


def test_the_overlap_check_needs_under_twelve_bytes_per_image():
    images = np.random.RandomState(0).randint(0, 2**63, 8_000_000).astype(np.uint64)
    tracemalloc.start()
    fingerprints.shared(images[:10_000], images), fingerprints.duplicates(images, 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * len(images)


def test_bare_shards_have_the_content_and_fingerprints_of_their_conversion(data, tmp_path):
    for path in (data / "train").glob("part-*"):
        shutil.copy(path, tmp_path)
    converted, bare = open_split(data / "train"), open_split(tmp_path)
    assert bare.content() == converted.content() != open_split(data / "val").content()
    assert np.array_equal(bare.fingerprints(), converted.fingerprints())
