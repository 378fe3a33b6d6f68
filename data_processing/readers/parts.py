"""Annotations in several parts: a folder for each split, or several files in one folder."""

import functools
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from polytag.data_processing.readers import open_reader
from polytag.data_processing.readers.annotation_folders import (
    TABLE_ENDINGS,
    annotation_files,
    is_annotation,
    near_of,
    split_folders,
)
from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.class_lists import ClassList
from polytag.data_processing.readers.columns.roles import NoLabels
from polytag.data_processing.readers.columns.splits import split_in_path
from polytag.data_processing.readers.listing import files_in, subfolders
from polytag.data_processing.readers.packed_pictures import packed_files
from polytag.data_processing.readers.split_names import SPLITS, split_meant
from polytag.data_processing.readers.table_reader import TableReader
from polytag.data_processing.records.labels import UNKNOWN
from polytag.support.console import log
from polytag.support.errors import UserError


class _Part(NamedTuple):
    reader: Reader
    split: str
    near: str


class _PartsReader(Reader):
    def _open_parts(self) -> Iterator[_Part]:
        raise NotImplementedError

    @functools.cached_property
    def parts(self) -> list[_Part]:
        if not (parts := list(self._open_parts())):
            raise UserError(f"{self.path} holds no annotations")
        for part in parts:
            part.reader.separators = self.separators
        return sorted(parts, key=lambda part: ("", *SPLITS).index(part.split))

    @property
    def has_columns(self) -> bool:  # type: ignore[override]
        return all(part.reader.has_columns for part in self.parts)

    @property
    def merges_copies(self) -> bool:  # type: ignore[override]
        return any(part.reader.merges_copies for part in self.parts)

    @property
    def holds_images(self) -> bool:  # type: ignore[override]
        return all(part.reader.holds_images for part in self.parts)

    def keeps_splits(self) -> bool:
        keep = (part.split or part.reader.keeps_splits() for part in self.parts)
        return all(keep) and self.options.split_column != "none"

    @functools.cached_property
    def _labelled(self) -> dict[int, list[str]]:
        """The parts that have labels, by place, each with the classes that it has columns for."""
        found = {}
        for place, part in enumerate(self.parts):
            try:
                found[place] = part.reader.column_classes()
            except NoLabels as error:
                if part.split != "test":
                    raise
                log.warning("the test split is left out: %s", error)
        return found

    def column_classes(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._labelled.values() for name in names))

    def entries(self) -> Iterator[Entry]:
        every, keeps = self.column_classes(), self.keeps_splits()
        parts = [self.parts[place] for place in self._labelled]
        for (reader, split, near), own in zip(parts, self._labelled.values(), strict=True):
            unseen = [(name, UNKNOWN) for name in every if name not in own] if own else []
            for entry in reader.entries():
                entry.split = (entry.split or split) if keeps else ""
                entry.near = entry.near or near
                entry.labels = entry.labels + unseen
                yield entry
        self.notes += dict.fromkeys(note for part in parts for note in part.reader.notes)
        for title in parts[0].reader.one_of if parts else ():
            if all(title in part.reader.one_of for part in parts):
                self.one_of[title] = {tag for part in parts for tag in part.reader.one_of[title]}
        lists = [part.reader.classes for part in parts if part.reader.classes]
        if lists and len(lists) == len(parts):
            names = list(dict.fromkeys(name for each in lists for name in each.names))
            self.classes = lists[0] if names == lists[0].names else ClassList(names)


def _loose_tables(folder: Path) -> list[Path]:
    return [path for path in files_in(folder, TABLE_ENDINGS) if is_annotation(path.name)]


def _has_metadata(folder: Path) -> bool:
    """Hugging Face's table of the whole folder."""
    return any(path.stem.lower() == "metadata" for path in _loose_tables(folder))


class FilesReader(_PartsReader):
    """Files named after splits are those splits. Any others must be pieces of one table."""

    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        return bool(probe.inside)

    def _paths(self) -> list[Path]:
        every = [self.path / name for name in annotation_files(self.path)]
        if self.path == self.options.images:
            every = [self.path / name for name in packed_files(self.path, (".parquet",))] or every
        chosen = [path for path in every if path.stem.lower() == "metadata"]
        chosen = chosen or [path for path in every if split_meant(path.stem)] or every
        if others := sorted(set(every) - set(chosen)):
            log.warning("not read: %s (%d in all)", others[0], len(others))
        return chosen

    def _near(self, path: Path) -> str:
        """The pictures of train.csv may lie in train/."""
        near, split = near_of(path.parent, self.options.images), split_meant(path.stem)
        inside = subfolders(self.options.images / near) if split else []
        own = (folder.name for folder in inside if split_meant(folder.name) == split)
        return posixpath.join(near, next(own, "")).rstrip("/")

    def _open_parts(self) -> Iterator[_Part]:
        paths, kinds = self._paths(), {}
        for path in paths:
            name, reader = open_reader(path, self.options)
            split = split_meant(path.stem) if len(paths) > 1 else ""
            if reader.holds_images and len(paths) > 1:
                split = split or split_in_path(path.relative_to(self.path).as_posix())
            if isinstance(reader, TableReader) and name == "table" and not split:
                name = repr(reader.table.header)
                if path.parent == self.path and len(split_folders(self.path)) > 1:
                    reader.split_by_folder()
            kinds[name] = path
            if len(kinds) > 1 and not split:
                raise UserError(
                    f"{self.path} holds different annotations, such as "
                    f"{' and '.join(each.name for each in kinds.values())}; give one as --labels"
                )
            yield _Part(reader, split, self._near(path))


class SplitsReader(FilesReader):
    """Each split's folder is read as if it were the whole."""

    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        is_folder = probe.container == "folder"
        return is_folder and (_has_metadata(probe.path) or bool(split_folders(probe.path)))

    def _open_parts(self) -> Iterator[_Part]:
        folders, loose = split_folders(self.path), _loose_tables(self.path)
        labelled = [f for f in folders if subfolders(f) or any(annotation_files(f))]
        if (loose and not labelled) or _has_metadata(self.path):
            yield from super()._open_parts()
            return
        if not labelled:
            raise UserError(
                f"{self.path} has the splits {', '.join(folder.name for folder in folders)}, and "
                "no labels in them; give --labels, or --format=folders if these are classes"
            )
        if others := [f.name for f in [*subfolders(self.path), *loose] if f not in labelled]:
            log.warning("%s: left out, as no labelled split: %s", self.path, ", ".join(others))
        for folder in labelled:
            near = near_of(folder, self.options.images)
            is_pictures = (self.options.images / near).resolve() == folder.resolve()
            name, reader = open_reader(folder, self.options, of_pictures=is_pictures)
            self.notes.append(f"{folder.name}: {name}")
            yield _Part(reader, split_meant(folder.name), near)
