"""Labelled photos as a split that is read from the photos themselves, with no records written."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from polytag.data_processing.conversion.catalog import Item
from polytag.data_processing.conversion.converter import outcome, read_source
from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.conversion.shard_writer import as_record, default_shard_size
from polytag.data_processing.images.files import clean_image
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.pixel_range import PixelRange
from polytag.data_processing.records import examples
from polytag.data_processing.records.fingerprints import fingerprint
from polytag.data_processing.records.manifest import Manifest, unlabelled_manifest
from polytag.data_processing.records.split import Split
from polytag.data_processing.records.tally import Tally
from polytag.data_processing.sources.annotations import NOWHERE, Annotations
from polytag.data_processing.sources.picture import Picture
from polytag.data_processing.sources.pictures import in_records
from polytag.support.console import log, progress
from polytag.support.errors import UserError
from polytag.support.machine_limits import cores
from polytag.support.parallel import parallel_map
from polytag.support.spool import Spool

_REJECTED_SHOWN = 20
_INDEX = np.dtype([("place", "<i8"), ("key", "<u8")])


@dataclass
class LabelledPhotos(Split):
    """Its index has each photo's place in `pictures`, and the key of its cached features.

    Its fingerprints and digests are those that its records would have.
    """

    pictures: Spool[Picture] = field(default_factory=Spool)

    def read(self, positions: Iterable[int] | None = None) -> Iterator[examples.Record]:
        def read_one(picture: Picture) -> examples.Record:
            data = picture.image or picture.content()
            image = clean_image(data, 0, self.manifest.pixel_range).data
            return dataclasses.replace(picture.record, image=image)

        return parallel_map(read_one, pictures_in(self, positions), cores())

    def read_labels(self, positions: Iterable[int] | None = None) -> Iterator[examples.Record]:
        return (picture.record for picture in pictures_in(self, positions))

    def feature_keys(self) -> np.ndarray:
        """A photo that conversion would encode again has other pixels than its record would."""
        return self.index["key"]


def unlabelled(pictures: Iterable[Picture], keys: Sequence[int]) -> LabelledPhotos:
    """Returns a split that serves only for features, which are cached under these keys."""
    index = np.array(list(enumerate(keys)), _INDEX)
    return LabelledPhotos(NOWHERE, unlabelled_manifest(), index, None, Spool(pictures))


def pictures_in(split: Split, positions: Iterable[int] | None = None) -> Iterable[Picture]:
    """Returns the images at these positions, or else all, each with its record."""
    chosen: Any = range(len(split)) if positions is None else positions
    if isinstance(split, LabelledPhotos):
        return (split.pictures[split.index["place"][at]] for at in chosen)
    return in_records(split).look_up(chosen)


def _checked(settings: Conversion, index: int, item: Item) -> tuple[Picture, int] | str:
    """Returns the photo and the key of its features, or else why it is rejected."""
    root = str(settings.images)
    try:
        record, _ = as_record(item, index, root, settings.max_side, settings.pixel_range)
        picture = Picture(item.name, settings.images / item.name, image=item.data, record=record)
        picture.pixel_range = settings.pixel_range
        original = item.data or picture.content()
    except BadImage as error:
        return f"{item.name}: {error} ({item.where})"
    if original == record.image:
        return picture, fingerprint(original)
    if settings.max_side:
        return Picture(item.name, data=record.image, record=record), fingerprint(record.image)
    return picture, fingerprint(original + ascii(settings.pixel_range).encode())


def read_photos(annotations: Annotations, pixel_range: PixelRange | None) -> dict[str, Split]:
    """Returns the most held out split of the annotations, under their name.

    `pixel_range` is the model's, which applies unless the annotations state one.
    """
    fixed = {"stands_alone": True, "only_split": "last"}
    settings, reader = annotations.conversion(NOWHERE / "test", **fixed)
    settings = dataclasses.replace(settings, pixel_range=settings.pixel_range or pixel_range)
    with read_source(settings, reader) as source:
        items, classes = Spool(source.edited(source.splits()["train"])), source.final_classes
    pictures, rows, hashes, rejected, tally = Spool[Picture](), [], [], [], Tally()
    size = default_shard_size(len(items))
    digests = [xxhash.xxh3_64() for _ in range(0, len(items), size)]
    workers = settings.workers or cores()
    found = parallel_map(lambda pair: _checked(settings, *pair), enumerate(items), workers)
    for number, each in enumerate(progress(found, total=len(items), desc="checking")):
        if isinstance(each, str):
            rejected.append(each)
            continue
        (picture, key), record = each, each[0].record
        digests[number // size].update(examples.encode(record, settings.layout, 0))
        rows.append((len(pictures), key))
        hashes.append(fingerprint(record.image))
        tally.add(record)
        record.image = b""
        pictures.append(picture)
    if len(rejected) > settings.max_rejected * len(items) or not pictures:
        raise UserError(
            f"{len(rejected)} of {len(items)} images were rejected (--max_rejected allows "
            f"{settings.max_rejected:.1%}), such as {rejected[0]}; check --images, or raise that"
        )
    counts = {"listed": sum(item.listings for item in items), "kept": len(pictures)}
    counts |= {"merged": counts["listed"] - len(items), "rejected": len(rejected)}
    manifest = Manifest(
        settings.layout,
        classes.names,
        shards=[],
        named=classes.named,
        renumbered=classes.renumbered,
        pixel_range=settings.pixel_range,
        counts=counts,
        shard_digests=[digest.hexdigest() for digest in digests],
        **tally.manifest_fields(len(classes.names)),
    )
    log.info("%s", outcome(manifest))
    for cause in rejected[:_REJECTED_SHOWN]:
        log.warning("%s", cause)
    index = np.array(rows, _INDEX)
    photos = LabelledPhotos(settings.images, manifest, index, np.array(hashes, "<u8"), pictures)
    return {reader.path.name: photos}
