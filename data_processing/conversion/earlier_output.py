"""What an output folder already holds: which of its files a conversion wrote."""

import contextlib
import csv
import functools
import io
import re
from typing import cast

from polytag.data_processing.records import examples, tfrecord
from polytag.data_processing.records import manifest as manifests
from polytag.data_processing.records.split import is_shard, open_split
from polytag.support.buckets import Location, Place
from polytag.support.errors import UserError
from polytag.support.files import entries
from polytag.support.ownership import Kind, claim, table_kind

REJECTED_HEADER = ("name", "reason", "listed_at")
REJECTED_LIST = table_kind("a list of rejected images", REJECTED_HEADER, tabs=True)
PLAN = f"{manifests.WORK_FOLDER}/plan.json"
SHARD_NAME = r"part-\d{5,}-of-\d{5,}\.tfrecords"


def _holds_array(kind: object, path: Location) -> bool:
    with path.open("rb") as stream:
        return manifests.array_header(stream)[1] == kind


def _has_own_layout(path: Location) -> bool:
    with path.open("rb") as stream:
        frame = tfrecord.read_frame(stream)
    return frame is not None and examples.detect_layout(frame.payload)[0] == examples.POLYTAG


def converted_files(folder: Place) -> list[Place]:
    """The files of an earlier conversion, finished or not.

    Raises UserError if anything else has one of a split's names, or would be read as a shard.
    """
    if folder.is_file():
        raise UserError(f"{folder} is a file, not a folder")
    # In the order in which another task, at work meanwhile, would change them.
    present, planned = entries(folder), (folder / PLAN).exists()
    listed: set[str] = set()  # What a sound manifest vouches for is ours, even if it is damaged.
    with contextlib.suppress(UserError, FileNotFoundError, NotADirectoryError):
        manifest = manifests.read_manifest(folder)
        listed = {manifests.INDEX, *(shard["file"] for shard in manifest.shards)}
        listed |= {manifests.FINGERPRINTS} if manifest.fingerprints_digest else set()

    def is_own_shard(path: Location) -> bool:
        return bool(re.fullmatch(SHARD_NAME, path.name)) and (planned or _has_own_layout(path))

    kinds = {
        manifests.MANIFEST: manifests.FORMAT.kind,
        manifests.INDEX: Kind("an index", functools.partial(_holds_array, manifests.INDEX_TYPE)),
        manifests.FINGERPRINTS: Kind(
            "a list of fingerprints", functools.partial(_holds_array, manifests.FINGERPRINT_TYPE)
        ),
        manifests.REJECTED: REJECTED_LIST,
    }
    kinds |= {
        path.name: Kind("a shard", is_own_shard) for path in filter(is_shard, present.values())
    }
    claim({present[name]: kinds[name] for name in kinds if name in present and name not in listed})
    found = [present[name] for name in kinds if name in present]
    found += sorted(entries(cast(Place, folder / manifests.WORK_FOLDER)).values(), key=str)
    return [path for path in found if path.exists()]


def listed_names(folder: Location) -> set[str]:
    """The images that a finished conversion gave to this split, kept or rejected."""
    names = {record.name for record in open_split(folder).read()}
    if not (folder / manifests.REJECTED).exists():
        return names
    with io.TextIOWrapper(
        (folder / manifests.REJECTED).open("rb"), "utf-8", "replace", ""
    ) as stream:
        rejected = [row[0] for row in csv.reader(stream, delimiter="\t") if row][1:]
    return names | set(rejected) | {name.removeprefix("'") for name in rejected}
