"""Updates a folder's label store for a fit, and takes the fit's splits from it."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from polytag.data_processing.conversion.earlier_output import REJECTED_HEADER
from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.images.pixel_range import checked_range, from_flag
from polytag.data_processing.images.preprocessing import CROP_FRACTION
from polytag.data_processing.images.small_copy import CopySettings
from polytag.data_processing.readers.base import Reader
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.records.manifest import read_manifest
from polytag.data_processing.records.split import Split
from polytag.data_processing.sources.annotations import NOWHERE, Annotations
from polytag.support.console import log
from polytag.support.errors import UsageError, UserError
from polytag.support.files import atomic_table
from polytag.support.machine_limits import cores
from polytag.support.process import load_tensorflow
from polytag.tagger.fit.budget import Budget
from polytag.tagger.fit.library import Library
from polytag.tagger.fit.released_records import ReleasedRecords
from polytag.tagger.fit.remembered import Request, is_gone
from polytag.tagger.fit.sources import Rejected, Sources
from polytag.tagger.model.decisions import (
    in_force,
    take_decisions,
    waiting_decisions,
    with_unlabelled,
)
from polytag.tagger.model.folder import REJECTED_PHOTOS, TaggerFolder
from polytag.tagger.model.label_store import (
    ADDED,
    ANNOTATIONS,
    COLLECTION,
    CORRECTIONS,
    DECIDED,
    LabelStore,
)
from polytag.tagger.model.memory import STORED, Memory, Source, as_place, is_local, shown
from polytag.tagger.model.small_copies import Packs
from polytag.tagger.model.stored_labels import StoredLabels, about_annotations

Opened = tuple[Conversion, Reader]


def write_rejected(path: Path, rejected: Sequence[Rejected]) -> None:
    with atomic_table(path, *REJECTED_HEADER, tabs=True) as write:
        for row in rejected:
            write(*row)


def _gone(request: Request) -> list[str]:
    """Names the remembered flags whose files are gone, where the store can stand in for them."""
    flags, kept = request.memory.flags, request.before.flags
    names = (name for name in ("images", "labels", "classes") if is_gone(flags.get(name, "")))
    has_store = bool(request.memory.changes(ANNOTATIONS))
    return [n for n in names if has_store and flags[n] == kept.get(n) and n not in request.stated]


def _annotations(request: Request, folder: TaggerFolder) -> Annotations | None:
    annotations, gone, flags = request.annotations, _gone(request), request.memory.flags
    if request.is_labelled and not (annotations.has_images or request.has_stored_labels):
        if "classes" in request.stated and flags.get("classes"):
            raise UsageError("these tags are the labelling page's; give --classes to `label`")
        return None
    for name in (name for name in gone if flags[name] != STORED):
        kept = "small copies of the photos" if name == "images" else "labels in its store"
        log.warning(
            "%s, which was --%s, is gone, so the model learns from the %s. If it has moved, give "
            "--%s again",
            *(shown(flags[name]), name, kept, name),
        )
    if "labels" in gone or ("images" in gone and not annotations.in_memory):
        return None
    if "classes" in gone:
        with LabelStore.opened(folder.path) as store:
            last = store.change(request.memory.changes(ANNOTATIONS)[-1])
        listed = ClassList(**last.details["classes"])
        annotations = dataclasses.replace(annotations, classes="", listed_classes=listed)
    if not annotations.has_images:
        records, flags["labels"] = ReleasedRecords(folder.records), STORED
        if pixel_range := read_manifest(folder.records / "train").pixel_range:
            flags["pixel_range"] = ",".join(map(str, pixel_range))
        return dataclasses.replace(
            annotations, in_memory=records, pixel_range=flags.get("pixel_range", "")
        )
    places = {n: "" if n in gone else shown(getattr(annotations, n)) for n in ("images", "labels")}
    return dataclasses.replace(annotations, images=places["images"], labels=places["labels"])


def _opened(annotations: Annotations, folder: TaggerFolder) -> Opened:
    if (listed := annotations.class_list()) and listed.parents:
        annotations = dataclasses.replace(annotations, expand_hierarchy=True)
    settings, reader = annotations.conversion(NOWHERE / "train", stands_alone=True)
    if reader.path.is_dir() and folder.path.resolve().is_relative_to(reader.path.resolve()):
        raise UserError(f"{reader.path} would have the model among its labels; move --model_dir")
    if settings.only_split == "test":
        raise UsageError("fit never trains on the test split; `evaluate` measures it")
    return settings, reader


def opened_annotations(request: Request, folder: TaggerFolder) -> Opened | None:
    """Returns None if the store has all that can be known of them."""
    annotations = _annotations(request, folder)
    return _opened(annotations, folder) if annotations else None


def collected_settings(store: LabelStore, memory: Memory) -> CopySettings:
    """Returns those of the small copies that the labelling page has last made."""
    side, max_side, pixel_range = store.change(memory.changes(COLLECTION)[-1]).details["copies"]
    return CopySettings(side, max_side, checked_range(pixel_range))


def _has_same_images(request: Request) -> bool:
    memory, before = request.memory, request.before
    return bool(before.library) and memory.flags.get("images") == before.flags.get("images")


def copy_settings(request: Request, folder: TaggerFolder) -> tuple[CopySettings, bool]:
    """Also says whether the pictures are to choose their pixel range."""
    memory, before = request.memory, request.before
    earlier = folder.earlier_choice(request.config.minutes)
    size = request.config.explicit().get("image_size", earlier.image_size if earlier else 0)
    resize = request.config.explicit().get("resize", earlier.resize if earlier else "squash")
    side = max(before.copies.side, math.ceil(size / (1 if resize == "squash" else CROP_FRACTION)))
    stated = from_flag(memory.flags.get("pixel_range", ""))
    is_known = _has_same_images(request) and bool(memory.changes(ANNOTATIONS))
    keeps = is_known and "pixel_range" not in before.flags
    pixel_range = stated or (before.copies.pixel_range if keeps else None)
    return CopySettings(side, request.annotations.max_side, pixel_range), not (stated or keeps)


def _library(
    request: Request, store: LabelStore, main: Opened | None, settings: CopySettings
) -> Library:
    memory, annotations = request.memory, request.annotations
    is_same = _has_same_images(request)
    memory.library = request.before.library if is_same else memory.flags.get("images", STORED)
    if main:
        root = main[0].images
    else:
        root = dataclasses.replace(annotations, images=shown(annotations.images)).images_root()
    return Library(store, root, memory.library, settings, annotations.workers or cores())


def _check_losses(sources: Sources, most: float) -> None:
    if len(rejected := sources.rejected) > most * sources.listed:
        write_rejected(
            listing := Path(tempfile.mkdtemp(prefix="polytag-"), REJECTED_PHOTOS), rejected
        )
        raise UserError(
            f"{len(rejected)} of {sources.listed} images were rejected (--max_rejected allows "
            f"{most:.1%}), such as {rejected[0][0]}: {rejected[0][1]}. See {listing}; check "
            "--images, or raise the limit, and run again. The label store keeps all its labels"
        )
    if rejected:
        log.warning(
            "%d images are left out, such as %s: %s. %s in the model folder gives each reason",
            *(len(rejected), *rejected[0][:2], REJECTED_PHOTOS),
        )


def _takes_one_label(memory: Memory) -> bool:
    if not (loss := memory.flags.get("loss")):
        return False
    load_tensorflow()
    from polytag.losses import LOSSES

    return LOSSES.load(loss).single_label


def _take_decisions(request: Request, store: LabelStore) -> None:
    memory = request.memory
    if request.is_fresh:
        memory.left_out += waiting_decisions(store, memory)
    elif request.is_labelled and (waiting := take_decisions(store, memory)):
        count = sum(
            len(store.decisions(change.id)) for change in in_force(map(store.change, waiting))
        )
        request.changed.append(
            f"{count:,} decisions on the labelling page" if count else "edits on the labelling page"
        )


def _collection_library(
    store: LabelStore, source: Source, settings: CopySettings
) -> Library | None:
    if not is_local(source.path) or is_gone(source.path):
        return None
    key = store.change(source.changes[-1]).details["library"]
    return Library(store, Annotations(source.path).images_root(), key, settings, cores())


def _refresh_collections(request: Request, store: LabelStore) -> None:
    """Follows the photos that the fit will use. Any number of them may be deleted."""
    memory = request.memory
    made = memory.changes(CORRECTIONS, DECIDED) if memory.of_kind(COLLECTION) else []
    photos = with_unlabelled(
        store, memory, {d.photo for change in made for d in store.decisions(change)}
    )
    for source in memory.of_kind(COLLECTION):
        library = _collection_library(store, source, memory.copies)
        (sources := Sources(request, store, library, photos)).refresh(source)
        request.rejected += sources.rejected


def _update(
    request: Request, folder: TaggerFolder, store: LabelStore, main: Opened | None, budget: Budget
) -> None:
    memory = request.memory
    Packs(store).keep()
    _take_decisions(request, store)
    settings, chooses_range = copy_settings(request, folder)
    if main or memory.changes(ANNOTATIONS):
        library: Library | None = _library(request, store, main, settings)
        library = None if "images" in _gone(request) and not main else library
    else:  # The labelling page has begun this folder.
        settings = collected_settings(store, memory)._replace(side=settings.side)
        library = _collection_library(store, memory.of_kind(COLLECTION)[-1], settings)
    sources = Sources(request, store, library)
    sources.read_renamings()
    if main and library:
        memory.lacks_tags = main[1].lacks_tags
        sources.read_annotations(*main, budget, chooses_range)
        if not main[1].holds_images:  # Python's paths may be relative to the working folder.
            memory.flags.setdefault("images", as_place(str(library.root)))
    for source in [] if main else memory.of_kind(ANNOTATIONS):
        sources.refresh(source)
    for source in memory.of_kind(ADDED):
        sources.read_added(source)
    _check_losses(sources, request.annotations.max_rejected)
    for source in memory.of_kind(CORRECTIONS):
        sources.read_corrections(source)
    has_parents = about_annotations(store, memory)["classes"]["parents"]
    memory.takes_one_label = _takes_one_label(memory)
    is_wanted = request.annotations.expand_hierarchy or not memory.takes_one_label
    memory.expands = bool(has_parents and is_wanted)
    memory.copies, request.rejected = library.settings if library else settings, sources.rejected
    _refresh_collections(request, store)


@contextlib.contextmanager
def stored_splits(
    request: Request, folder: TaggerFolder, budget: Budget
) -> Iterator[dict[str, Split]]:
    """The folder is held meanwhile, from the time that the input is known to exist."""
    memory, main = request.memory, opened_annotations(request, folder)
    with folder.held():
        request.check_version(folder)
        with LabelStore.opened(folder.path, create=not memory.changes()) as store:
            store.verify(memory.store or store.token, memory.changes())
            memory.store = store.token
            _update(request, folder, store, main, budget)
            if request.before.store == store.token:
                memory.leave_out(request.before)
            splits = dict[str, Split]((labels := StoredLabels(store, memory)).splits())
        if labels.editor.notes:
            log.info("%s", "\n".join(labels.editor.notes))
        del labels
        yield splits


def remove_unused_copies(folder: TaggerFolder) -> None:
    """Removes the packs that neither a version nor the labelling page has a picture of.

    A damaged version keeps them all, and so does a page that may be adding some.
    """
    with (
        contextlib.suppress(UserError, filelock.Timeout),
        LabelStore.opened(folder.path) as store,
        folder.page_lock() if store.changes_of(COLLECTION) else contextlib.nullcontext(),
    ):
        versions = filter(None, (each.read_version() for each in folder.versions().values()))
        own = [version.memory for version in versions if version.memory.store == store.token]
        take_decisions(store, of_the_page := Memory())
        chains = {tuple(s.changes) for memory in (*own, of_the_page) for s in memory.sources}
        Packs(store).keep({pack for changes in chains for pack in store.packs_of(changes)})
