"""Brings the label store up to date with a fit's annotations, added labels and corrections.

A source that is gone, or that Python gave, stays as the store has it.
"""

import collections
import dataclasses
import functools
import itertools
import re
import time
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.conversion import converter
from polytag.data_processing.conversion.catalog import Item
from polytag.data_processing.conversion.label_edits import LabelEdits, warn_of_unmatched
from polytag.data_processing.conversion.settings import Conversion
from polytag.data_processing.readers.added import open_added
from polytag.data_processing.readers.base import Reader
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.edit_files import Correction, read_corrections, read_renamings
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.sources.annotations import NOWHERE, local_path
from polytag.support.console import log, progress
from polytag.support.errors import UserError, quoted, working_on
from polytag.support.files import file_digest, unguarded
from polytag.support.spool import Spool
from polytag.tagger.fit.budget import Budget, in_words, sound_sample
from polytag.tagger.fit.library import FollowingLocator, Library
from polytag.tagger.fit.remembered import Request, is_gone
from polytag.tagger.model.label_store import (
    ADDED,
    ANNOTATIONS,
    COLLECTION,
    CORRECTIONS,
    RENAME,
    Decision,
    LabelStore,
    Listing,
)
from polytag.tagger.model.memory import STORED, Source, shown
from polytag.tagger.model.stored_labels import about_annotations, stored_renamings

Rejected = tuple[str, str, str]  # An image's name, the reason, and where it was listed.
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")  # As a report spells one that is no text.


def _summary(counts: collections.Counter[str]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


class Sources:
    def __init__(
        self,
        request: Request,
        store: LabelStore,
        library: Library | None,
        photos: Container[str] | None = None,
    ) -> None:
        """There is no `library` if the images are gone. With `photos`, it looks only at those."""
        self._request, self._memory, self._store = request, request.memory, store
        self._library, self._photos = library, photos
        self.listed, self.rejected = 0, list[Rejected]()

    def _details(self, source: Source) -> dict[str, Any]:
        return self._store.change(source.changes[-1]).details if source.changes else {}

    def _stored_rows(self, source: Source) -> Iterator[Listing]:
        rows = (row for _, row in self._store.listings(source.changes))
        return (row for row in rows if self._photos is None or row.photo in self._photos)

    def _news_in(
        self, source: Source, rows: Iterable[Listing], is_whole: bool
    ) -> Iterator[tuple[Listing | None, Listing]]:
        """Yields each row that says something new, after the stored one that it replaces."""
        names = set()
        for row in rows:
            old = self._store.listing(source.changes, row.name) if source.changes else None
            if old:
                names.add(row.name)
            if old and old.picture and old.picture == row.picture:
                row = row._replace(photo=old.photo)
            if row != old:
                yield old, row
        for old in self._stored_rows(source) if is_whole else ():
            if old.name not in names:
                yield old, Listing(old.name, None)

    def _differing(
        self, source: Source, rows: Iterable[Listing], is_whole: bool
    ) -> tuple[Spool[Listing], collections.Counter[str]]:
        """Returns the rows that say something new. If they are whole, others are withdrawn."""
        new, gone, counts = Spool[Listing](), [], collections.Counter[str]()
        before, after = dict[str, int](), dict[str, int]()  # A hash of each photo's labels.
        for old, row in self._news_in(source, rows, is_whole):
            new.append(row)
            for state, each in ((before, old), (after, row)):
                if each and each.picture:
                    state[each.photo] = hash((each.labels, each.unlisted))
            if old and not row.picture:
                gone.append(row.name)
        for photo, labels in after.items():
            if photo not in before:
                counts["photos added"] += 1
            else:
                counts["moved or edited" if before[photo] == labels else "relabelled"] += 1
        counts["removed"] = sum(photo not in after for photo in before)
        if self._library:
            self._library.mark_gone(gone)
        return new, counts

    def _record(
        self, source: Source, rows: Iterable[Listing], details: dict[str, Any], is_whole: bool
    ) -> None:
        new, counts = self._differing(source, rows, is_whole)
        if new or details != self._details(source):
            shown_rows = progress(new, desc="storing labels")
            origin = source.path
            if source.kind == COLLECTION:  # Its changes belong together by their origin.
                origin = self._store.change(source.changes[0]).origin
            source.changes.append(self._store.add(source.kind, origin, details, shown_rows))
        if summary := _summary(counts):
            self._say(source, summary)

    def _say(self, source: Source, summary: str) -> None:
        name = "the given labels" if source.path == STORED else Path(source.path).name
        self._request.changed.append(f"{name}: {summary}")
        log.info("%s", self._request.changed[-1])

    def _listings(self, listed: converter.Source, splits: np.ndarray) -> Iterator[Listing]:
        library, names = self._library, listed.classes.names
        assert library
        for item, split in zip(listed.catalog.items(listed.indices), splits, strict=True):
            if not split:
                continue
            photo, picture = ("", "") if item.problem else library.look_up(item.name, item.data)
            self.listed += 1
            if problem := item.problem or library.problems.get(item.name):
                self.rejected.append((item.name, problem, item.where))
            labels = tuple(sorted((names[at], float(v)) for at, v in item.labels.items()))
            yield Listing(item.name, item.unlisted, item.group, split, photo, picture, labels)

    def _read_images(
        self, listed: converter.Source, splits: np.ndarray, budget: Budget | None
    ) -> None:
        """The items are shuffled, so those that the time suffices for are a fair sample."""
        assert self._library
        fewest = sound_sample(int((splits == "train").sum()), len(listed.classes.names))
        start, counts = time.monotonic(), collections.Counter[str]()
        deadline = start + budget.for_reading if budget else np.inf

        def wanted() -> Iterator[tuple[str, bytes | None]]:
            items: Iterable[Item] = listed.catalog.items(listed.indices)
            pairs = zip(items, splits, strict=True)
            for item, split in progress(pairs, total=len(splits), desc="reading photos"):
                if split and not item.problem:
                    yield item.name, item.data
                    counts[split] += 1

        def may_skip() -> bool:
            is_late = time.monotonic() > deadline and counts["train"] >= fewest
            counts["skipped" if is_late else "read"] += 1
            return is_late

        self._library.read(wanted(), may_skip)
        if counts["skipped"]:
            each = (time.monotonic() - start) / max(counts["read"], 1)
            log.warning(
                "there is time to read only a fair sample of %d of the %d images. Run the command "
                "again to add more; reading the rest takes about %s",
                *(len(splits) - counts["skipped"], len(splits), in_words(counts["skipped"] * each)),
            )

    def _open(self, settings: Conversion, reader: Reader) -> Any:
        assert self._library
        reader.options.locator = FollowingLocator(self._library, reader.options.image_ending)
        edits = LabelEdits(stored_renamings(self._store, self._memory))
        settings = dataclasses.replace(settings, edits=edits)
        return converter.read_source(settings, reader, as_listed=True)

    def read_annotations(
        self, settings: Conversion, reader: Reader, budget: Budget, chooses_range: bool
    ) -> None:
        library = self._library
        assert library
        if not self._memory.of_kind(ANNOTATIONS):
            self._memory.sources.insert(0, Source(ANNOTATIONS, ""))
        (source,), flags = self._memory.of_kind(ANNOTATIONS), self._memory.flags
        source.path = flags.get("labels") or flags.get("tfds_name") or flags["images"]
        with self._open(settings, reader) as listed:
            if chooses_range:
                listed.choose_range()
                library.settings = library.settings._replace(
                    pixel_range=listed.settings.pixel_range
                )
            splits = np.full(len(listed.catalog), "", object)
            for name, mask in listed.splits().items():
                splits[mask] = name
            self._read_images(listed, splits, budget)
            names = listed.classes.names
            details = {
                "classes": dataclasses.asdict(listed.classes),
                "has_list": bool(reader.options.classes or reader.classes or settings.class_num),
                "columns": {t: [names[at] for at in own] for t, own in listed.columns().items()},
                "single_label": reader.single_label,
                "merges_copies": reader.merges_copies,
                "chosen": reader.chosen,
                "are_files": not reader.holds_images,
            }
            rows = progress(self._listings(listed, splits), desc="comparing labels")
            self._record(source, rows, details, is_whole=True)
        library.save_spellings()

    def refresh(self, source: Source) -> None:
        """Keeps a source's stored rows with their photos, wherever those are by now."""
        if not ((library := self._library) and self._details(source).get("are_files")):
            return
        rows = Spool(self._stored_rows(source))
        library.read((row.name, None) for row in progress(rows, desc="reading photos"))
        places = [library.place_of(row.photo, row.name) if row.photo else row.name for row in rows]
        library.read((name, None) for name in places if name)
        # The row that each name has now. A photo that has moved there takes a lost one's place.
        owners = {rows[at].name: at for at, name in enumerate(places) if not name}
        owners |= {name: at for at, name in enumerate(places) if name}
        for at, name in enumerate(places):
            if not (name and library.look_up(name)[1]):
                cause = library.problems.get(name, "missing file")
                self.rejected.append((rows[at].name, cause, shown(source.path)))

        def current(name: str, at: int) -> Listing:
            photo, picture = library.look_up(name) if places[at] else (rows[at].photo, "")
            return rows[at]._replace(name=name, photo=photo, picture=picture)

        self.listed += len(rows)
        found = itertools.starmap(current, owners.items())
        self._record(source, found, self._details(source), is_whole=True)

    def _news(self, source: Source) -> tuple[Path, str] | None:
        """Returns a file with its digest, unless it is gone, or has only what was reverted."""
        is_given = any(source is each for each in self._request.given_files)
        if is_gone(source.path) and not is_given:
            log.info("%s is gone; the label store has what it said", shown(source.path))
            return None
        path = local_path(shown(source.path), f"--{source.kind}")
        digest = file_digest(path) if path.is_file() else ""
        reverted = (self._store.change(n).details.get("digest") for n in self._memory.left_out)
        return None if digest and not is_given and digest in reverted else (path, digest)

    def read_renamings(self) -> None:
        for source in self._memory.of_kind(RENAME):
            if news := self._news(source):
                rows = read_renamings(news[0], self._request.annotations.encoding)
                known = [row[:2] for row in self._details(source).get("rows", ())]
                if [list(row[:2]) for row in rows] != known or not source.changes:
                    details = {"digest": news[1], "rows": rows}
                    source.changes.append(self._store.add(RENAME, source.path, details))
                    self._say(source, f"{len(rows):,} tags renamed or dropped")

    def read_added(self, source: Source) -> None:
        """Rows that have left the file stay, since the next round's may have taken its name."""
        self.refresh(source)
        news, library = self._news(source), self._library
        if not (news and library) or news[1] == self._details(source).get("digest") != "":
            return
        main = about_annotations(self._store, self._memory)
        classes, ending = ClassList(**main["classes"]), self._request.annotations.image_ending
        with working_on(news[0]):
            listing = classes if main["has_list"] else None
            name, reader = open_added(news[0], ReadOptions(library.root, ending), listing)
        log.info("adding %s in the format `%s`", news[0], name)
        with self._open(
            Conversion(NOWHERE / "train", library.root, stands_alone=True), reader
        ) as listed:
            if listed.classes.named != classes.named and listed.catalog.census.first_uses:
                raise UserError(f"{news[0]}: class indices beside class names need --classes")
            splits = np.full(len(listed.catalog), "train", object)
            self._read_images(listed, splits, None)
            details = {"digest": news[1], "are_files": not reader.holds_images}
            self._record(source, self._listings(listed, splits), details, is_whole=False)
        library.save_spellings()

    def _photo_finder(self) -> Callable[[str], str]:
        """A name is that of a listed image, leads to one, or was one's before it was renamed."""
        listed, library = self._memory.changes(ANNOTATIONS, ADDED, COLLECTION), self._library
        ending = self._request.annotations.image_ending
        locator = FollowingLocator(library, ending) if library else None

        def photo(typed: str) -> str:
            plain = _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), unguarded(typed))
            for name in (typed, plain):
                if found := self._store.photo_named(name, listed):
                    return found
            return self._store.photo_named(locator.find(plain).name, listed) if locator else ""

        return functools.cache(photo)

    def read_corrections(self, source: Source) -> None:
        """Adds the rows that differ from what this file has said before."""
        if not (news := self._news(source)):
            return
        earlier = (each for change in source.changes for each in self._store.decisions(change))
        known, photo_of = {(d.name, d.tag): d.value for d in earlier}, self._photo_finder()
        latest: dict[tuple[str, str], Correction] = {}
        for row in read_corrections(news[0], self._request.annotations.encoding):
            latest.pop((row.name, row.tag), None)
            latest[row.name, row.tag] = row
        rows = [row for key, row in latest.items() if known.get(key) != row.value]
        if any(source is each for each in self._request.given_files):
            strange = (row for row in rows if not photo_of(row.name))
            causes = [f"{r.where}: no listed image is named {quoted(r.name, 200)}" for r in strange]
            warn_of_unmatched("--corrections", causes)
        if new := [Decision(r.name, p, r.tag, r.value) for r in rows if (p := photo_of(r.name))]:
            renamed = {row.old: row.new for row in stored_renamings(self._store, self._memory)}
            details = {"digest": news[1], "renamed": renamed}
            source.changes.append(self._store.add(CORRECTIONS, source.path, details, new))
            self._say(source, f"{len(new):,} corrections")
