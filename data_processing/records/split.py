"""Opens a folder of shards, with or without a manifest, as an indexed split."""

import contextlib
import dataclasses
import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from polytag.data_processing.records import examples, fingerprints, tfrecord
from polytag.data_processing.records import manifest as manifests
from polytag.data_processing.records.manifest import Manifest
from polytag.data_processing.records.scan import SKIP_HINT, Scan, describe_damage, scan
from polytag.support.buckets import Location, read_range, requests_at_a_time
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import atomic_open, cache_folder, entries, existing_location
from polytag.support.parallel import parallel_map

_SHARD_NAME = re.compile(r"^[^.].*(\.tfrecords?($|-)|\.tfrec$|-\d+-of-\d+$)", re.IGNORECASE)
STRAY_SHARE = 0.05
_BYTES_PER_READ = 4 << 20


def follows(index: np.ndarray) -> np.ndarray:
    """For each row of an index but the first, whether its record comes right after the last."""
    ends = index["offset"][:-1] + index["length"][:-1] + np.uint64(tfrecord.FRAME_BYTES)
    return (index["shard"][1:] == index["shard"][:-1]) & (index["offset"][1:] == ends)


@dataclass
class Split:
    """Records addressed by position, 0 to len - 1, in the order of the files."""

    folder: Location
    manifest: Manifest
    index: np.ndarray
    scanned: np.ndarray | None = None  # The fingerprints, if the shards were read for the index.

    def __len__(self) -> int:
        return len(self.index)

    @property
    def files(self) -> list[Location]:
        return [self.folder / shard["file"] for shard in self.manifest.shards]

    @property
    def class_num(self) -> int:
        return len(self.manifest.classes)

    def stretches(self) -> np.ndarray:
        """The first position of each stretch of records that one read can take."""
        return np.flatnonzero(np.append(True, ~follows(self.index)))

    def subset(self, positions: np.ndarray) -> "Split":
        """The manifest's counts remain those of the whole."""
        fingerprints = self.fingerprints()[positions]
        return dataclasses.replace(self, index=self.index[positions], scanned=fingerprints)

    def digest(self) -> str:
        """Of the records' sizes and the classes' counts."""
        digest = hashlib.sha256(np.ascontiguousarray(self.index).view(np.uint8).data)
        digest.update(repr(self.manifest.positives).encode())
        return digest.hexdigest()[:16]

    def _rescanned(self) -> "Split":
        """Version 1 has no digests or fingerprints. They are made once, and cached."""
        return index_files(self.files, self.manifest.layout, self.class_num)

    def content(self) -> str:
        """Changes when any image or label does, but not when the folder moves."""
        digests = self.manifest.shard_digests or self._rescanned().manifest.shard_digests
        return xxhash.xxh3_128_hexdigest(" ".join(digests).encode())

    def has_content(self, content: str) -> bool:
        return content == self.content()

    def fingerprints(self) -> np.ndarray:
        if self.scanned is not None:
            return self.scanned
        if self.manifest.fingerprints_digest and (self.folder / manifests.FINGERPRINTS).exists():
            return manifests.read_fingerprints(self.folder, self.manifest)
        return self._rescanned().fingerprints()

    def feature_keys(self) -> np.ndarray:
        """Returns the keys of the images' cached features, which follow their pixels."""
        return self.fingerprints()

    def sample(self) -> str:
        return fingerprints.sample(self.fingerprints())

    def overlaps(self, sample: str) -> bool:
        """Whether more than a stray few of these images were in the sampled set."""
        return fingerprints.share_in_sample(self.fingerprints(), sample) >= STRAY_SHARE

    def _runs(self, positions: Iterable[int]) -> Iterator[list[int]]:
        """Those that one read can take."""
        run: list[int] = []
        first, expected = 0, (-1, 0)
        for position in positions:
            shard, offset, length = self.index[position].item()
            if (shard, offset) != expected or offset - first > _BYTES_PER_READ:
                yield from filter(None, [run])
                run, first = [], offset
            run.append(position)
            expected = shard, offset + length + tfrecord.FRAME_BYTES
        yield from filter(None, [run])

    def read(self, positions: Iterable[int] | None = None) -> Iterator[examples.Record]:
        """Yields records (all by default). One without a name is named by its position."""
        files = self.files

        def fetch(run: list[int]) -> tuple[list[int], io.BytesIO]:
            (shard, start, _), (_, last, length) = self.index[[run[0], run[-1]]].tolist()
            size = last + length + tfrecord.FRAME_BYTES - start
            return run, io.BytesIO(read_range(files[shard], start, size))

        runs = self._runs(range(len(self)) if positions is None else positions)
        for run, stream in parallel_map(fetch, runs, requests_at_a_time(self.folder), ahead=1):
            for position in run:
                shard, offset, _ = self.index[position].item()
                frame = tfrecord.read_frame(stream)
                try:
                    if frame is None or frame.damage:
                        raise ValueError(frame.damage if frame else "the file ends early")
                    record = examples.decode(frame.payload, self.manifest.layout, self.class_num)
                except ValueError as error:
                    raise UserError(describe_damage(files[shard], offset, error)) from None
                record.name = record.name or f"#{position}"
                yield record

    def read_labels(self, positions: Iterable[int] | None = None) -> Iterator[examples.Record]:
        """Yields what `read` does, but the records need not have their images."""
        return self.read(positions)

    def with_classes(self, names: Sequence[str], named: bool, owner: str) -> "Split":
        """This split as labelled with `owner`'s classes, or an error if it is not."""
        own = self.manifest
        # Records that hold bare indices cannot show classes above their highest label.
        open_ended = not own.source and not own.named and own.layout != examples.MLIMAGES
        spare = len(names) - self.class_num
        if spare < 0 or (spare and not open_ended):
            raise UserError(
                f"the records in {self.folder} have {self.class_num} classes, but {owner} has "
                f"{len(names)}"
            )
        if own.named and named and own.classes != list(names):
            at = next(i for i, name in enumerate(names) if name != own.classes[i])
            raise UserError(
                f"class {at} is {own.classes[at]!r} in {self.folder} but {names[at]!r} in {owner}; "
                "convert with the same --classes"
            )
        widened = dataclasses.replace(
            own,
            classes=list(names) if named or spare else own.classes,
            named=named or own.named,
            positives=own.positives + [0] * spare,
            known=own.known + [len(self)] * spare,
        )
        return dataclasses.replace(self, manifest=widened)

    def explain_failure(self, message: str) -> str:
        """After TensorFlow failed on this split: the shard and offset at fault, or ""."""
        if match := re.search(r"record at (\d+)", message):
            try:
                list(self.read(np.flatnonzero(self.index["offset"] == int(match[1]))))
            except UserError as error:
                return f"{error}; {SKIP_HINT}"
        problems = scan(
            self.files, self.manifest.layout, self.class_num, decode_images=True
        ).problems
        return f"{problems[0]}; {SKIP_HINT}" if problems else ""


def write_split(path: Path, records: Iterable[examples.Record], about: Manifest) -> Split:
    """Writes one shard that lasts no longer than a command's work. `about` has its classes."""
    rows, hashes, digest = [], [], xxhash.xxh3_64()
    with atomic_open(path, "wb") as stream:
        for record in records:
            digest.update(payload := examples.encode(record, examples.POLYTAG, 0))
            rows.append((0, stream.tell(), len(payload)))
            hashes.append(fingerprints.fingerprint(record.image))
            tfrecord.write_frame(stream, payload)
        shards = [{"file": path.name, "images": len(rows), "bytes": stream.tell()}]
    listed = dataclasses.replace(
        about, layout=examples.POLYTAG, shards=shards, shard_digests=[digest.hexdigest()]
    )
    index = np.array(rows, manifests.INDEX_TYPE)
    return Split(path.parent, listed, index, np.array(hashes, np.uint64))


def is_shard(path: Location) -> bool:
    return bool(_SHARD_NAME.match(path.name))


def shard_files(folder: Location) -> list[Location]:
    return [path for _, path in sorted(entries(folder).items()) if is_shard(path)]


def holds_records(folder: Location) -> bool:
    manifests.recover(folder)
    if not folder.is_dir():
        return False
    if any((folder / name).exists() for name in (manifests.MANIFEST, manifests.WORK_FOLDER)):
        return True
    names = os.scandir(folder) if isinstance(folder, Path) else folder.iterdir()
    return any(_SHARD_NAME.match(entry.name) for entry in names)


def _cache_folder(files: Sequence[Location], options: object) -> Path:
    """Indexes of foreign shards live outside their folder, which may be read-only or shared."""
    state = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return cache_folder() / hashlib.sha256(repr((state, options)).encode()).hexdigest()[:24]


def index_files(
    files: Sequence[Location], layout: str = "", class_num: int = 0, max_bad_records: int = 0
) -> Split:
    """Indexes shards of one folder by reading them once; later calls find the result cached."""
    cache = _cache_folder(files, (layout, class_num, max_bad_records > 0, manifests.FORMAT.version))
    try:
        cached = manifests.read_manifest(cache)
        arrays = manifests.read_index(cache, cached), manifests.read_fingerprints(cache, cached)
        found = Scan(cached, *arrays, [])
    except (OSError, UserError):
        found = scan(files, layout, class_num, max_bad_records > 0)
        if not found.problems:
            with contextlib.suppress(OSError):  # Without a cache the next run only starts slower.
                manifests.write_manifest(cache, found.manifest, [found.index], [found.fingerprints])
    problems = found.problems
    if len(problems) > max_bad_records:
        over = f"{len(problems)} bad records are more than --max_bad_records={max_bad_records}"
        raise UserError(f"{problems[0]}; {over if max_bad_records else SKIP_HINT}")
    if problems:
        log.warning("skipping %d bad records:\n  %s", len(problems), "\n  ".join(problems[:20]))
    return Split(files[0].parent, found.manifest, found.index, found.fingerprints)


def _open_converted(folder: Location, max_bad_records: int) -> Split:
    manifest = manifests.read_manifest(folder)
    present = entries(folder)  # In a bucket, this one request brings all sizes.
    files = [present.get(shard["file"], folder / shard["file"]) for shard in manifest.shards]
    if missing := [path for path in files if not path.exists()]:
        raise UserError(f"{missing[0]} is missing, though {folder / manifests.MANIFEST} lists it")
    if extra := sorted(set(filter(is_shard, present.values())) - set(files), key=str):
        raise UserError(
            f"{extra[0]} is not in {folder / manifests.MANIFEST}; move it to a folder of its own"
        )
    for path, shard in zip(files, manifest.shards, strict=True):
        if (size := path.stat().st_size) != shard["bytes"] and not max_bad_records:
            cause = f"the shard has {size} bytes instead of {shard['bytes']}; {SKIP_HINT}"
            raise UserError(describe_damage(path, min(size, shard["bytes"]), cause))
    if not files or (not max_bad_records and (folder / manifests.INDEX).exists()):
        return Split(folder, manifest, manifests.read_index(folder, manifest))
    found = index_files(files, manifest.layout, len(manifest.classes), max_bad_records)
    if (lost := manifest.images - len(found)) > max_bad_records:
        raise UserError(f"{folder} has lost {lost} records, more than --max_bad_records allows")
    manifest.shard_digests = found.manifest.shard_digests
    return dataclasses.replace(found, manifest=manifest)


def open_split(path: str | Location, max_bad_records: int = 0) -> Split:
    folder = existing_location(path, "the records folder")
    manifests.recover(folder)
    if (folder / manifests.MANIFEST).exists():
        split = _open_converted(folder, max_bad_records)
    elif (folder / manifests.WORK_FOLDER).exists():
        raise UserError(f"the conversion into {folder} is unfinished; run it again to continue")
    elif files := shard_files(folder):
        split = index_files(files, max_bad_records=max_bad_records)
    else:
        raise UserError(f"{folder} holds no *.tfrecords files; `polytag convert` writes them")
    if not len(split):
        raise UserError(f"{folder} is empty: its shards hold no records")
    return split
