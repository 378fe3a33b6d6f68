"""`manifest.json` and `index.npy`: what a folder of shards holds, and where."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from polytag.support.errors import UserError
from polytag.support.files import atomic_open, read_versioned, write_json

FORMAT_VERSION = 1
MANIFEST, INDEX, REJECTED = "manifest.json", "index.npy", "rejected.tsv"
# Present while a conversion is unfinished.
WORK_FOLDER = ".converting"
INDEX_TYPE = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("length", "<u4")])


@dataclass
class Manifest:
    layout: str
    classes: list[str]
    shards: list[dict[str, Any]]  # Each has "file", "images" and "bytes".
    positives: list[int]  # Per class.
    known: list[int]  # Per class: images whose label for it is not unknown.
    most_tags: int  # The largest number of positives on one image.
    channels: int = 3
    single_label: bool = False
    named: bool = True  # False if the classes are only indices.
    class_ids: list[str] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # listed = kept + merged + rejected
    source: str = ""  # A digest of the conversion's input and options.

    @property
    def images(self) -> int:
        return sum(shard["images"] for shard in self.shards)


def write_manifest(folder: Path, manifest: Manifest, index: np.ndarray) -> None:
    with atomic_open(folder / INDEX, "wb") as stream:
        np.save(stream, index)
    head = {"format_version": FORMAT_VERSION, "images": manifest.images}
    write_json(folder / MANIFEST, head | dataclasses.asdict(manifest))


def read_manifest(folder: Path) -> Manifest:
    required = ("layout", "classes", "shards", "positives", "known", "most_tags")
    content = read_versioned(folder / MANIFEST, FORMAT_VERSION, required)
    names = {item.name for item in dataclasses.fields(Manifest)}
    return Manifest(**{key: value for key, value in content.items() if key in names})


def read_index(folder: Path, manifest: Manifest) -> np.ndarray:
    try:
        index = np.load(folder / INDEX)
    except (ValueError, EOFError) as error:
        raise UserError(f"{folder / INDEX} is damaged ({error}); delete it to rebuild it") from None
    if index.dtype != INDEX_TYPE or len(index) != manifest.images:
        raise UserError(f"{folder / INDEX} does not match the manifest; delete it to rebuild it")
    return index
