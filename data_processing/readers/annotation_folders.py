"""How data sets lay out their folders: where the annotations lie, and where their pictures do."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from polytag.data_processing.images.formats import ENDINGS
from polytag.data_processing.readers.listing import subfolders, walk_files
from polytag.data_processing.readers.split_names import split_meant
from polytag.support.archives import archive_stem

TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx", ".parquet")
CAPTION_ENDINGS = (".txt", ".caption", ".tags")
ENDINGS_READ = (*TABLE_ENDINGS, *CAPTION_ENDINGS, ".cls", ".xml", ".lst", ".list")
# In order of preference.
CLASS_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml", "data.yml", "notes.json")
_NO_ANNOTATIONS = re.compile(
    r"(readme|licen[cs]e|sample_submission)(\..*)?\.\w+|(classes|label_?map|notes)\.\w+"
    r"|(\d+_stats|_info|sizes)\.json",
    re.IGNORECASE,
)
_PICTURE_FOLDERS = ("images", "JPEGImages", "img", "imgs", "image", "photos", "data")
_LABEL_FOLDERS = ("labels", "annotations", "ann", "anns", "annotation", "captions", "labeltxt")


def is_annotation(name: str) -> bool:
    return name.lower().endswith(".xml") or not _NO_ANNOTATIONS.fullmatch(name.rpartition("/")[2])


def annotation_files(folder: Path, endings: tuple[str, ...] = ENDINGS_READ) -> Iterator[str]:
    return filter(is_annotation, walk_files(folder, endings))


def holds_only_pictures(folder: Path) -> bool:
    """Whether it is named for that, and so is no class."""
    return archive_stem(folder.name).lower() in map(str.lower, _PICTURE_FOLDERS)


def labels_folder(folder: Path) -> Path | None:
    """As labels/ beside images/."""
    inside = subfolders(folder)
    labels = (each for each in inside if archive_stem(each.name).lower() in _LABEL_FOLDERS)
    found = next((each for each in labels if any(annotation_files(each))), None)
    has_pictures = any(holds_only_pictures(each) or split_meant(each.name) for each in inside)
    return found if has_pictures else None


def split_folders(folder: Path) -> list[Path]:
    """Beside car/ and bus/, train/ is a class. Beside test/, it is a split."""
    inside = subfolders(folder)
    named = [each for each in inside if split_meant(each.name)]
    if len(named) == len(inside):
        return named
    if len({split_meant(each.name) for each in named}) < 2:
        return []

    def has_labels(each: Path) -> bool:
        first = itertools.islice(walk_files(each), 200)
        return any("/" in name or not name.lower().endswith(ENDINGS) for name in first)

    return named if any(map(has_labels, named)) else []


def near_of(folder: Path, images: Path) -> str:
    """The folder below `images` whose pictures the annotations in `folder` most likely mean."""
    whole, root = Path(os.path.abspath(folder)), type(images)(os.path.abspath(images))
    is_inside = whole.is_relative_to(root)
    parts = whole.relative_to(root).parts if is_inside else whole.parts[1:]
    options = [
        [pictures if part.lower() in _LABEL_FOLDERS else part for part in parts]
        for pictures in _PICTURE_FOLDERS
    ]
    starts = [0] if is_inside else range(max(0, len(parts) - 3), len(parts))
    for start, option in itertools.product(starts, [*options, list(parts)]):
        if root.joinpath(*option[start:]).is_dir():
            return "/".join(option[start:])
    return ""
