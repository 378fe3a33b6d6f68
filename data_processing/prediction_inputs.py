"""The pictures that `--images` names: files, folders, lists or records."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from polytag.data_processing.image_files import (
    ENDINGS,
    BadImage,
    CleanImage,
    clean_image,
    read_file,
)
from polytag.data_processing.readers.base import walk_files
from polytag.data_processing.readers.headers import (
    NAME_HEADERS,
    cell_at,
    looks_like_image,
    open_table,
)
from polytag.data_processing.readers.locator import Locator
from polytag.data_processing.readers.mlimages_list import split_entry
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.text import TextFile, header_key, number
from polytag.data_processing.records.split import holds_records, index_files, is_shard, open_split
from polytag.support.errors import UserError, quoted, working_on

Box = tuple[float, float, float, float]
_CORNERS = (
    ("x0", "xmin", "left"),
    ("y0", "ymin", "top"),
    ("x1", "xmax", "right"),
    ("y1", "ymax", "bottom"),
)
_LISTS = (".txt", ".csv", ".tsv", ".lst", ".list")


@dataclass
class Picture:
    name: str
    path: Path | None = None
    data: bytes | None = None  # From a record: used as it is, just as evaluation does.
    label: str = ""  # What follows the name in a list.
    boxes: list[Box] = field(default_factory=list)

    def load(self) -> CleanImage:
        """Raises BadImage."""
        if self.path is not None:
            with working_on(self.path):
                return clean_image(read_file(self.path))
        if self.data is None:
            raise BadImage("not among --images")
        return clean_image(self.data)._replace(data=self.data)


def _is_list(path: Path) -> bool:
    if path.suffix.lower() in (*_LISTS, *ENDINGS):
        return path.suffix.lower() in _LISTS
    with open(path, "rb") as stream:
        start = stream.read(512)
    return bool(start) and all(byte >= 32 or byte in b"\t\r\n" for byte in start)


def _listed(path: Path, root: Path | None) -> Iterator[Picture]:
    """Names are relative to `root`, or else to the working folder or the list's own."""
    file, roots = TextFile(path), [root] if root else [Path(), path.parent]
    locators = [Locator(folder) for folder in roots]
    if path.suffix.lower() == ".csv":
        table = open_table(file, ReadOptions())
        rows = ((table.identify(*row)[0], list[str]()) for row in table.rows())
    else:
        rows = (split_entry(text) for _, text in file.lines())
    for place, (name, labels) in enumerate(rows):
        if place == 0 and not looks_like_image(name) and header_key(name) in NAME_HEADERS:
            continue
        found = (
            (folder, *locator.find(name)) for folder, locator in zip(roots, locators, strict=True)
        )
        where = next((folder / real for folder, real, size in found if size >= 0), roots[0] / name)
        yield Picture(name, where, label=" ".join(labels))


def find_pictures(source: str, root: str = "") -> tuple[Iterator[Picture], int | None]:
    """Returns the pictures, and their number where that is cheap to know."""
    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(f"--images {source} does not exist")
    if holds_records(path) or (path.is_file() and is_shard(path)):
        split = open_split(path) if path.is_dir() else index_files([path])
        return (Picture(record.name, data=record.image) for record in split.read()), len(split)
    if path.is_dir():
        names = list(walk_files(path))
        # Annotations often lie among pictures; any other file is judged by its content.
        names = [
            n for n in names if not n.lower().endswith((*_LISTS, ".xml", ".json", ".jsonl", ".md"))
        ]
        return (Picture(name, path / name) for name in names), len(names)
    if _is_list(path):
        total = sum(1 for _ in TextFile(path).lines())
        return _listed(path, Path(root) if root else None), total
    return iter([Picture(source, path)]), 1


def _read_boxes(path: Path) -> dict[str, list[Box]]:
    table = open_table(TextFile(path), ReadOptions())
    columns = [table.column(names) for names in _CORNERS] if table.header else [1, 2, 3, 4]
    if None in columns:
        raise UserError(f"{path} needs the columns name, x0, y0, x1, y1")
    boxes: dict[str, list[Box]] = {}
    for line, cells in table.rows():
        values = [
            value for column in columns if (value := number(cell_at(cells, column))) is not None
        ]
        if (
            len(values) < 4
            or values[0] >= values[2]
            or values[1] >= values[3]
            or max(map(abs, values)) > 1e9
        ):
            raise table.file.error(
                line, f"expected x0 < x1 and y0 < y1 in pixels, not {quoted(cells)}"
            )
        name = table.identify(line, cells)[0].replace("\\", "/")
        boxes.setdefault(name, []).append((values[0], values[1], values[2], values[3]))
    return boxes


def with_boxes(pictures: Iterator[Picture], path: Path) -> Iterator[Picture]:
    """The pictures that have boxes. A name in the table that is not among them comes unreadable."""
    boxes = _read_boxes(path)
    first = list(itertools.islice(pictures, 2))
    if len(first) == 1 and first[0].name not in boxes:  # A single file goes by any end of its path.
        fitting = [name for name in boxes if f"/{first[0].name}".endswith(f"/{name}")]
        boxes = {first[0].name: boxes[fitting[0]]} if fitting else boxes

    def matched() -> Iterator[Picture]:
        for picture in itertools.chain(first, pictures):
            if found := boxes.pop(picture.name.replace("\\", "/"), None):
                picture.boxes = found
                yield picture
        yield from (Picture(name) for name in boxes)

    return matched()
