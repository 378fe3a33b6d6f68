"""A split's labels in memory, and which of its images must not be scored by one another."""

import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import xxhash

from polytag.data_processing.images.links import connected, copy_pairs, equal_keys
from polytag.data_processing.images.near_duplicates import PERCEPTUAL_HASH, perceptual_hash
from polytag.data_processing.records.examples import POSITIVE_FROM, Record
from polytag.data_processing.records.split import Split
from polytag.support.console import progress
from polytag.support.parallel import parallel_map
from polytag.support.process import cores
from polytag.support.vector_cache import VectorCache

_CELLS_AT_A_TIME, _HASHES_AT_A_TIME = 1 << 22, 1024


@dataclass(frozen=True)
class Labelled:
    """A label is the image's `unlisted` value plus its cell in `listed`."""

    listed: scipy.sparse.csr_matrix
    unlisted: np.ndarray
    # The same number for copies, near-copies and the images of one group. It follows from their
    # content, and is as good as random.
    units: np.ndarray

    def __len__(self) -> int:
        return len(self.unlisted)

    @property
    def class_num(self) -> int:
        return self.listed.shape[1]

    def dense(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.listed[rows].toarray() + self.unlisted[rows, None]

    def take(self, rows: np.ndarray) -> "Labelled":
        return Labelled(self.listed[rows], self.unlisted[rows], self.units[rows])

    def slices(self, most: int = _CELLS_AT_A_TIME) -> Iterator[slice]:
        """Of all rows, each with at most `most`, and small enough to be made dense."""
        step = max(1, min(most, _CELLS_AT_A_TIME // self.class_num))
        return (slice(start, start + step) for start in range(0, len(self), step))

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Each class's positive labels, and its known ones."""
        positives, known = np.zeros((2, self.class_num), np.int64)
        for labels in map(self.dense, self.slices()):
            positives += (labels >= POSITIVE_FROM).sum(0)
            known += (labels >= 0).sum(0)
        return positives, known

    def means(self) -> np.ndarray:
        """Of each class's known labels; 0 without any."""
        sums, known = np.zeros((2, self.class_num))
        for labels in map(self.dense, self.slices()):
            sums += np.maximum(labels, 0).sum(0)
            known += (labels >= 0).sum(0)
        return (sums / np.maximum(known, 1)).astype(np.float32)


def perceptual_hashes(split: Split) -> np.ndarray:
    """A `PERCEPTUAL_HASH` for each image. They are cached."""

    def look(record: Record) -> bytes:
        return perceptual_hash(record.image) or bytes(PERCEPTUAL_HASH.itemsize)

    cache, fingerprints = VectorCache("looks", PERCEPTUAL_HASH.itemsize, "u1"), split.fingerprints()
    hashes, found = cache.read(fingerprints)
    missing = np.flatnonzero(~found)
    with progress(total=len(missing), desc="finding near-copies") as bar:
        for start in range(0, len(missing), _HASHES_AT_A_TIME):
            part = missing[start : start + _HASHES_AT_A_TIME]
            made = b"".join(parallel_map(look, split.read(part), cores()))
            hashes[part] = np.frombuffer(made, np.uint8).reshape(len(part), -1)
            cache.add(fingerprints[part], hashes[part])
            bar.update(len(part))
    return hashes.view(PERCEPTUAL_HASH)[:, 0]


def read_labelled(split: Split) -> Labelled:
    columns, values, ends = array.array("i"), array.array("f"), array.array("q", [0])
    unlisted, groups, members = array.array("f"), array.array("Q"), array.array("q")
    for position, record in enumerate(progress(split.read(), total=len(split), desc="labels")):
        columns.extend(record.labels)
        values.extend(value - record.unlisted for value in record.labels.values())
        ends.append(len(columns))
        unlisted.append(record.unlisted)
        for group in filter(None, record.group.split("\0")):
            groups.append(xxhash.xxh3_64_intdigest(group.encode()))
            members.append(position)
    count, fingerprints = len(split), split.fingerprints()
    pairs = (
        equal_keys(fingerprints, np.arange(count)),
        equal_keys(np.asarray(groups), np.asarray(members)),
        copy_pairs(perceptual_hashes(split)),
    )
    first = connected(count, *(np.concatenate(side) for side in zip(*pairs, strict=True)))
    listed = scipy.sparse.csr_matrix((values, columns, ends), (count, split.class_num), np.float32)
    return Labelled(listed, np.asarray(unlisted), fingerprints[first])
