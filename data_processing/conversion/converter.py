"""From annotations and images to one or two splits of records."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polytag.data_processing.conversion.catalog import Catalog, Item
from polytag.data_processing.conversion.shard_writer import (
    ShardJob,
    SplitWriter,
    default_shard_size,
    write_shard,
)
from polytag.data_processing.conversion.validation_split import choose_validation
from polytag.data_processing.readers.base import Reader
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.records import examples
from polytag.data_processing.records.manifest import MANIFEST, REJECTED, Manifest, read_manifest
from polytag.support.console import log, progress
from polytag.support.errors import UserError
from polytag.support.parallel import parallel_map
from polytag.support.process import cores


@dataclass(frozen=True)
class Conversion:
    """The settings of `polytag convert`, which documents them."""

    output: Path
    images: Path = Path()
    class_num: int = 0
    expand_hierarchy: bool = False
    val_fraction: float = 0.0
    seed: int = 1234
    layout: str = examples.POLYTAG
    max_side: int = 0
    max_rejected: float = 0.05
    shard_size: int = 0
    workers: int = 0
    task_index: int = 0
    task_count: int = 1
    overwrite: bool = False

    @property
    def folders(self) -> list[Path]:
        validation = self.output.absolute().parent / "val"
        return [self.output, validation] if self.val_fraction else [self.output]


def _sibling_classes(settings: Conversion) -> tuple[ClassList, str] | None:
    """The classes of a split beside the output: of `train`, if there are several."""
    own = [folder.resolve() for folder in settings.folders]
    found = [
        p.parent
        for p in sorted(own[0].parent.glob(f"*/{MANIFEST}"))
        if p.parent.resolve() not in own
    ]
    for folder in sorted(found, key=lambda folder: folder.name != "train"):
        with contextlib.suppress(UserError):  # Other programs write files of that name too.
            manifest = read_manifest(folder)
            return ClassList(
                manifest.classes, manifest.class_ids, manifest.parents, manifest.named
            ), str(folder)
    return None


def _choose_classes(
    settings: Conversion, reader: Reader, catalog: Catalog, origin: str
) -> tuple[ClassList, str]:
    classes = reader.options.classes
    by_name = any(isinstance(tag, str) and not tag.isdecimal() for tag in catalog.tags)
    if classes is None and settings.class_num and not (reader.classes or by_name):
        return ClassList.of_size(settings.class_num), "--class_num"
    if classes is None:
        classes, origin = reader.classes or catalog.own_classes(), str(reader.path)
    if not classes.names:
        raise UserError(f"{reader.path} has no labels; if that is meant, give --classes")
    if settings.class_num and settings.class_num != len(classes.names):
        raise UserError(
            f"--class_num={settings.class_num}, but {origin} has {len(classes.names)} classes"
        )
    return classes, origin


def _jobs(
    settings: Conversion, output: SplitWriter, items: Iterator[Item], class_num: int
) -> Iterator[ShardJob]:
    for number in range(output.shards):
        chunk = list(itertools.islice(items, output.shard_size))
        if number % settings.task_count == settings.task_index and not output.is_done(number):
            yield ShardJob(
                output.shard(number),
                output.receipt(number),
                number * output.shard_size,
                chunk,
                str(settings.images),
                settings.layout,
                class_num,
                settings.max_side,
            )


def _write(
    settings: Conversion, output: SplitWriter, items: Iterator[Item], class_num: int
) -> None:
    own = range(settings.task_index, output.shards, settings.task_count)
    sizes = {n: min(output.shard_size, output.images - n * output.shard_size) for n in own}
    done = sum(size for number, size in sizes.items() if output.is_done(number))
    if done:
        log.info("%s: continuing, %d images are done", output.folder, done)
    jobs = _jobs(settings, output, items, class_num)
    with progress(total=sum(sizes.values()), initial=done, desc=output.folder.name) as bar:
        for count in parallel_map(write_shard, jobs, settings.workers or cores(), processes=True):
            bar.update(count)


def _check_rejections(settings: Conversion, outputs: list[SplitWriter]) -> None:
    found = [output.write_rejected() for output in outputs]
    rejected, images = sum(count for count, _ in found), sum(output.images for output in outputs)
    emptied = any(count == output.images for (count, _), output in zip(found, outputs, strict=True))
    if rejected > settings.max_rejected * images or emptied:
        place = next(i for i, (count, _) in enumerate(found) if count)
        for output in outputs:
            output.forget_rejections()
        raise UserError(
            f"{rejected} of {images} images were rejected (--max_rejected allows "
            f"{settings.max_rejected:.1%}), such as {found[place][1]}. See "
            f"{outputs[place].folder / REJECTED}; check --images, or raise the limit, and run again"
        )


def _finish(
    settings: Conversion, outputs: list[SplitWriter], classes: ClassList, reader: Reader
) -> bool:
    """Several tasks may do this at once: they write the same files, and one may tidy first."""
    pending = [output for output in outputs if not output.is_complete()]
    try:
        if not all(output.is_done(n) for output in pending for n in range(output.shards)):
            return all(output.is_complete() for output in outputs)
        if len(pending) == len(outputs):
            _check_rejections(settings, outputs)
        for output in pending:
            output.write_rejected()
            single = reader.single_label and not settings.expand_hierarchy
            output.finish(classes, settings.layout, single)
    except FileNotFoundError:
        if not all(output.is_complete() for output in outputs):
            raise
    for output in outputs:
        output.tidy()
    return True


def _outputs(settings: Conversion, masks: list[np.ndarray], identity: object) -> list[SplitWriter]:
    decisive = ("expand_hierarchy", "val_fraction", "seed", "layout", "max_side", "shard_size")
    outputs = []
    for folder, mask in zip(settings.folders, masks, strict=True):
        if not (count := int(mask.sum())):
            raise UserError(
                "--val_fraction leaves a split empty: all images are copies or one group"
            )
        digest = hashlib.sha256(
            ascii((identity, [getattr(settings, n) for n in decisive])).encode()
        )
        digest.update(mask.tobytes())
        size = settings.shard_size or default_shard_size(count)
        outputs.append(SplitWriter(folder, count, size, digest.hexdigest()[:32]))
    return outputs


def _convert(settings: Conversion, reader: Reader, catalog: Catalog, origin: str) -> list[Manifest]:
    catalog.add(reader.entries())
    if not catalog.listed:
        raise UserError(f"{reader.path} lists no images")
    classes, origin = _choose_classes(settings, reader, catalog, origin)
    indices = catalog.indices(classes, origin)
    if settings.expand_hierarchy and not classes.parents:
        raise UserError("--expand_hierarchy needs --classes with a column of parents")
    if reader.merges_copies or settings.val_fraction:
        catalog.hash_contents(settings.workers or cores(), reader.merges_copies)

    def items(with_data: bool = True) -> Iterator[Item]:
        found = catalog.items(indices, with_data)
        if not settings.expand_hierarchy:
            return found
        return (item._replace(labels=classes.with_ancestors(item.labels)) for item in found)

    masks = [np.ones(len(catalog), bool)]
    if settings.val_fraction:
        held_out = choose_validation(items(False), len(classes.names), settings.val_fraction)
        masks = [~held_out, held_out]
    outputs = _outputs(settings, masks, (catalog.source_digest(), classes.names, classes.parents))
    replaces = settings.overwrite and (settings.output / MANIFEST).exists()
    if replaces and catalog.missing > settings.max_rejected * catalog.listed:
        raise UserError(
            f"{catalog.missing} of {catalog.listed} listed images are not in {settings.images}; "
            f"{settings.output} was left as it is"
        )
    for output in outputs:
        output.check(settings.overwrite)
    if not settings.overwrite and all(output.is_complete() for output in outputs):
        log.info("this conversion is already complete; --overwrite would do it again")
    for output in outputs:
        output.begin(settings.overwrite)
    for output, mask in zip(outputs, masks, strict=True):
        if not output.is_complete():
            _write(settings, output, itertools.compress(items(), mask), len(classes.names))
    if not _finish(settings, outputs, classes, reader):
        log.info(
            "task %d is done; the last task to finish writes the manifest", settings.task_index
        )
        return []
    return [read_manifest(output.folder) for output in outputs]


def convert(settings: Conversion, reader: Reader) -> list[Manifest]:
    """Returns the manifests of the splits; none while other tasks are still at work."""
    if not 0 <= settings.task_index < settings.task_count:
        raise UserError(f"--task_index must be from 0 to {settings.task_count - 1}")
    if settings.overwrite and settings.task_count > 1:
        raise UserError("tasks would --overwrite each other's work; remove the old output first")
    if not 0 <= settings.val_fraction < 1:
        raise UserError("--val_fraction must be at least 0 and below 1")
    if settings.val_fraction and settings.output.name == "val":
        raise UserError("--val_fraction writes `val` beside --output, so name the output `train`")
    if reader.options.group_column and not reader.has_groups:
        raise UserError(f"--group_column needs a table or JSON Lines, which {reader.path} is not")
    origin = "--classes"
    if reader.options.classes is None and (sibling := _sibling_classes(settings)):
        reader.options.classes, folder = sibling
        origin = f"{folder} (a split beside the output; give both the same --classes)"
        log.info("using the classes of %s", folder)
    with contextlib.closing(Catalog(settings.images, settings.seed)) as catalog:
        return _convert(settings, reader, catalog, origin)
