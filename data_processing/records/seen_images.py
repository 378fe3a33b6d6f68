"""trained_on.json: the images that a model has learned from, and those that tuned it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from polytag.data_processing.records import fingerprints
from polytag.support.errors import DamagedError
from polytag.support.json_formats import JsonFormat, misfit

SEEN_FILE = "trained_on.json"
SEEN = JsonFormat("a list of training images", 1, {"sample": str, "chosen_on": dict})
_MOST = 100_000


@dataclass(frozen=True)
class SeenImages:
    """Of a larger set only the lowest fingerprints are kept, which are a fair sample of it."""

    count: int
    kept: np.ndarray
    chosen_on: Mapping[str, str] = field(default_factory=dict)  # As a model's `choices`.

    @classmethod
    def of(cls, images: np.ndarray) -> "SeenImages":
        return cls(len(images), np.sort(images))

    @classmethod
    def of_sample(cls, sample: str) -> "SeenImages":
        count, _, digits = sample.partition(":")
        return cls(int(count), np.frombuffer(bytes.fromhex(digits), "<u8"))

    @property
    def is_whole(self) -> bool:
        return len(self.kept) == self.count

    def among(self, images: np.ndarray) -> np.ndarray:
        """A mask of those that are known to be seen."""
        return fingerprints.shared(images, self.kept)

    def __contains__(self, image: int) -> bool:
        at = int(np.searchsorted(self.kept, np.uint64(image)))
        return at < len(self.kept) and int(self.kept[at]) == image

    def _as_text(self, most: int | None) -> str:
        return f"{self.count}:{self.kept[:most].astype('<u8').tobytes().hex()}"

    @functools.cached_property
    def sample(self) -> str:
        """As `fingerprints.sample` writes it, but longer."""
        return self._as_text(_MOST)

    def write(self, folder: Path, whole: bool = False) -> None:
        sample = self._as_text(None) if whole else self.sample
        SEEN.write(folder / SEEN_FILE, {"chosen_on": dict(self.chosen_on), "sample": sample})

    @classmethod
    def read(cls, folder: Path) -> "SeenImages | None":
        if not (path := folder / SEEN_FILE).exists():
            return None
        content = SEEN.read(path, "delete it")
        try:
            if cause := misfit([*content["chosen_on"].values()], [str], "chosen_on"):
                raise ValueError(cause)
            return replace(cls.of_sample(content["sample"]), chosen_on=content["chosen_on"])
        except ValueError as error:
            raise DamagedError(path, error, "delete it") from None
