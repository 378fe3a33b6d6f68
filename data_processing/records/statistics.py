"""What `polytag describe` finds out by reading every record of a split."""

import functools
import hashlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from polytag.data_processing.records.scan import sound_records
from polytag.data_processing.records.split import Split
from polytag.data_processing.records.tally import Tally
from polytag.support.console import progress
from polytag.support.parallel import parallel_map
from polytag.support.process import cores


@dataclass
class Survey:
    tally: Tally = field(default_factory=Tally)
    tags_per_image: Counter[int] = field(default_factory=Counter)
    digests: bytearray = field(default_factory=bytearray)  # Eight bytes per sound record.
    problems: list[str] = field(default_factory=list)

    @property
    def contents(self) -> np.ndarray:
        """A number per image that is the same for the same bytes."""
        return np.frombuffer(self.digests, np.uint64)

    def duplicates(self) -> np.ndarray:
        """Rows of (an image's position, the position of an earlier copy)."""
        _, first, inverse = np.unique(self.contents, return_index=True, return_inverse=True)
        later = np.flatnonzero(first[inverse] != np.arange(len(inverse)))
        return np.stack([later, first[inverse[later]]], 1)


def _survey_shard(shard: tuple[Path, int], layout: str, class_num: int, decode: bool) -> Survey:
    (path, expected), found = shard, Survey()
    for _, record in sound_records(path, layout, class_num, decode, found.problems):
        found.tally.add(record)
        found.tags_per_image[len(record.positives())] += 1
        found.digests += hashlib.sha256(record.image).digest()[:8]
    if not found.problems and (count := len(found.contents)) != expected:
        found.problems.append(f"{path} has {count} records instead of {expected}")
    return found


def survey(split: Split, decode: bool = False) -> Survey:
    """`decode` also decodes each image."""
    shards = [(split.folder / shard["file"], shard["images"]) for shard in split.manifest.shards]
    work = functools.partial(
        _survey_shard, layout=split.manifest.layout, class_num=split.class_num, decode=decode
    )
    total, results = Survey(), parallel_map(work, shards, cores(), processes=True)
    for found in progress(results, total=len(shards), desc=split.folder.name, unit="shard"):
        total.tally.merge(found.tally)
        total.tags_per_image.update(found.tags_per_image)
        total.digests += found.digests
        total.problems += found.problems
    return total
