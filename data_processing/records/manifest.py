"""`manifest.json` and the arrays beside it: what a folder of shards holds, and where."""

import dataclasses
import io
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from polytag.data_processing.images.pixel_range import PixelRange, checked_range
from polytag.data_processing.records import examples
from polytag.data_processing.records.labels import check_groups, is_hierarchy
from polytag.data_processing.records.tfrecord import FRAME_BYTES
from polytag.support.buckets import Location
from polytag.support.errors import DamagedError, working_on
from polytag.support.files import atomic_open
from polytag.support.json_formats import Added, JsonFormat, misfit
from polytag.support.replacement import Staging

Buffer = bytes | np.ndarray
MANIFEST, INDEX, REJECTED = "manifest.json", "index.npy", "rejected.tsv"
FINGERPRINTS = "fingerprints.npy"
# Present while a conversion is unfinished.
WORK_FOLDER = ".converting"
INDEX_TYPE = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("length", "<u4")])
FINGERPRINT_TYPE = np.dtype([("image_xxh3", "<u8")])
FORMAT = JsonFormat(
    "a manifest",
    version=2,
    schema={
        "layout": str,
        "classes": [str],
        "shards": [{"file": str, "images": int, "bytes": int}],
        "positives": [int],
        "known": [int],
        "most_tags": int,
    },
    added={"shard_digests": Added(2, [str], []), "fingerprints_digest": Added(2, str, "")},
)
_OPTIONAL = {
    "channels": int,
    "single_label": bool,
    "named": bool,
    "renumbered": bool,
    "class_ids": [str],
    "parents": [float],
    "counts": dict,
    "source": str,
}
_REBUILD = "delete it to rebuild it"
_LAYOUTS = (examples.POLYTAG, examples.MLIMAGES, examples.SINGLE, examples.RAW)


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
    # Of each shard's records, and of fingerprints.npy. Version 1 has neither.
    shard_digests: list[str] = field(default_factory=list)
    fingerprints_digest: str = ""
    renumbered: bool = False  # The conversion merged or dropped classes.
    pixel_range: PixelRange | None = None  # What the conversion made black and white, if stated.
    one_of: list[list[int]] = field(default_factory=list)  # Groups that exclude each other.

    @property
    def images(self) -> int:
        return sum(shard["images"] for shard in self.shards)


def unlabelled_manifest(shards: Iterable[dict[str, Any]] = ()) -> Manifest:
    return Manifest(examples.POLYTAG, [], list(shards), positives=[], known=[], most_tags=0)


def staging(folder: Path) -> Staging:
    """Where records are built that are to replace those in `folder`."""
    return Staging(folder, "records")


def recover(folder: Location) -> None:
    """Waits for a replacement of the records that is under way, or undoes one that was killed."""
    if isinstance(folder, Path):
        staging(folder).recover()


def write_array(
    path: Location, kind: np.dtype, length: int, parts: Iterable[Buffer], digest: Any
) -> str:
    """Returns the rows' `digest`, which is one of xxhash's. `np.save` would hide why it failed."""
    header = {"descr": kind.descr, "fortran_order": False}
    with atomic_open(path, "wb") as stream:
        np.lib.format.write_array_header_1_0(stream, header | {"shape": (length,)})
        for part in parts:
            data = part if isinstance(part, bytes) else part.view(np.uint8).data
            stream.write(data)
            digest.update(data)
    return digest.hexdigest()


def _read_array(path: Location, kind: np.dtype, length: int) -> np.ndarray:
    """Compares the header first, since a damaged one could ask for any amount of memory."""
    with working_on(path), path.open("rb") as stream:
        if array_header(stream) != ((length,), kind):
            raise DamagedError(path, "its header does not match the manifest", _REBUILD)
        array = np.empty(length, kind)
        if stream.readinto(array.view(np.uint8).data) < array.nbytes:
            raise DamagedError(path, "it ends early", _REBUILD)
    return array


def array_header(stream: io.BufferedReader) -> tuple[Any, Any]:
    """The shape and type of a .npy file; None for both if it is none."""
    try:
        np.lib.format.read_magic(stream)
        shape, _, kind = np.lib.format.read_array_header_1_0(stream)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        return None, None
    return shape, kind


def write_manifest(
    folder: Location, manifest: Manifest, index: Iterable[Buffer], fingerprints: Iterable[Buffer]
) -> None:
    """Both arrays come in parts, so that they need not fit in memory."""
    write_array(folder / INDEX, INDEX_TYPE, manifest.images, index, xxhash.xxh3_64())
    manifest.fingerprints_digest = write_array(
        folder / FINGERPRINTS, FINGERPRINT_TYPE, manifest.images, fingerprints, xxhash.xxh3_64()
    )
    stated = {name: value for name, value in vars(manifest).items() if value is not None}
    if not manifest.one_of:
        del stated["one_of"]
    FORMAT.write(folder / MANIFEST, {"images": manifest.images} | stated)


def _contradiction(manifest: Manifest) -> str:
    classes, names = len(manifest.classes), [shard["file"] for shard in manifest.shards]
    if manifest.layout not in _LAYOUTS and not manifest.layout.startswith(examples.TFDS):
        return f"it has the unknown layout {manifest.layout!r}"
    per_class = {len(manifest.positives), len(manifest.known), len(manifest.parents) or classes}
    if per_class != {classes} or not (
        is_hierarchy(manifest.parents, classes) or not manifest.parents
    ):
        return f"its counts or parents are not those of {classes} classes"
    if len(manifest.shard_digests) not in (0, len(names)) or any(
        "/" in n or "\0" in n for n in names
    ):
        return "its list of shards is not sound"
    return "" if manifest.channels in (1, 3) else f"images cannot have {manifest.channels} channels"


def read_manifest(folder: Location) -> Manifest:
    remedy = "convert again with --overwrite"
    content = FORMAT.read(folder / MANIFEST, remedy)
    names = {item.name for item in dataclasses.fields(Manifest)}
    manifest = Manifest(**{key: value for key, value in content.items() if key in names})
    if cause := misfit(vars(manifest), _OPTIONAL) or _contradiction(manifest):
        raise DamagedError(folder / MANIFEST, cause, remedy)
    try:
        check_groups(manifest.one_of, len(manifest.classes))
        manifest.pixel_range = checked_range(manifest.pixel_range)
    except ValueError as error:
        raise DamagedError(folder / MANIFEST, error, remedy) from None
    return manifest


def read_index(folder: Location, manifest: Manifest) -> np.ndarray:
    """It needs no checksum: the records of each shard must follow each other, and fill it."""
    index, start = _read_array(folder / INDEX, INDEX_TYPE, manifest.images), 0
    for number, shard in enumerate(manifest.shards):
        rows = index[start : (start := start + shard["images"])]
        ends = np.append(np.uint64(0), (rows["length"].astype(np.uint64) + FRAME_BYTES).cumsum())
        in_place = np.array_equal(rows["offset"], ends[:-1]) and ends[-1] == shard["bytes"]
        if not in_place or (rows["shard"] != number).any():
            raise DamagedError(folder / INDEX, f"it does not match {shard['file']}", _REBUILD)
    return index


def read_fingerprints(folder: Location, manifest: Manifest) -> np.ndarray:
    found = _read_array(folder / FINGERPRINTS, FINGERPRINT_TYPE, manifest.images).view("<u8")
    if xxhash.xxh3_64_hexdigest(found.data) != manifest.fingerprints_digest:
        raise DamagedError(folder / FINGERPRINTS, "its checksum does not match", _REBUILD)
    return found
