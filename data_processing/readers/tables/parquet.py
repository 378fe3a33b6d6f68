"""Parquet files, with the class names and the pictures that Hugging Face stores in them."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polytag.data_processing.readers.class_lists import plain_classes
from polytag.data_processing.readers.headers import NAME_HEADERS
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.frames import class_names, features_of, with_class_names
from polytag.data_processing.readers.tables.objects import objects_table
from polytag.data_processing.readers.tables.table import Table
from polytag.data_processing.readers.text import header_key
from polytag.support.errors import UserError
from polytag.support.limits import MAX_EXPANSION, MAX_IMAGE_BYTES, expands_too_far

_ROWS_AT_A_TIME, _PICTURES_AT_A_TIME, _BUFFER_BYTES = 1024, 16, 1 << 20
_LONGEST_HASH = 64
_UNLABELLED = -1  # As the index of a class.


@dataclass
class ParquetTable:
    """Its pictures' names start with its own path below `root`."""

    path: Path
    root: Path
    image_column: str = ""

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow.parquet  # Slow to import.

        try:
            with self.path.open("rb") as stream:
                yield pyarrow.parquet.ParquetFile(
                    stream, buffer_size=_BUFFER_BYTES, pre_buffer=False
                )
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{self.path} is not a usable Parquet file: {error}") from None

    def _rows(self, columns: list[str], at_a_time: int = _ROWS_AT_A_TIME) -> Iterator[Any]:
        with self._opened() as file:
            for batch in file.iter_batches(at_a_time, columns=columns, use_threads=False):
                yield from batch.to_pylist()

    def _cells(self, column: str, at_a_time: int = _ROWS_AT_A_TIME) -> Iterator[Any]:
        for cell in self._rows([column], at_a_time):
            while isinstance(cell, dict):
                (cell,) = cell.values()
            yield cell

    @functools.cached_property
    def _metadata(self) -> Any:
        with self._opened() as file:
            return file.metadata

    @property
    def length(self) -> int:
        return self._metadata.num_rows

    @functools.cached_property
    def _types(self) -> dict[str, str]:
        """Has the type of each column, and of each field of a column of objects."""
        fields = (
            each for field in self._metadata.schema.to_arrow_schema() for each in field.flatten()
        )
        return {field.name: str(field.type) for field in fields}

    def _refuse_large(self, column: str) -> None:
        for group in map(self._metadata.row_group, range(self._metadata.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                size = chunk.total_uncompressed_size if chunk.path_in_schema == column else 0
                is_large = size > MAX_IMAGE_BYTES * max(group.num_rows, 1)
                if is_large or expands_too_far(size, chunk.total_compressed_size):
                    raise UserError(
                        f"{self.path}: its pictures are above the limit of {MAX_IMAGE_BYTES:,} "
                        f"bytes each, or unpack to over {MAX_EXPANSION} times their size"
                    )

    @functools.cached_property
    def picture_column(self) -> str:
        """Is the one that holds pictures' files, or "". Others of bytes may be hashes."""
        binary = [name for name, kind in self._types.items() if kind.endswith("binary")]
        stated = [name for name in binary if self.image_column in (name, name.partition(".")[0])]
        for column in stated or binary:
            self._refuse_large(column)
            first = itertools.islice(self._cells(column, 1), _PICTURES_AT_A_TIME)
            if any(cell and len(cell) > _LONGEST_HASH for cell in first):
                return column
        return ""

    def _names(self, column: str) -> Iterator[str]:
        """Rows of one name would be merged, so names that repeat give way to the rows' numbers."""
        texts = [name for name, kind in self._types.items() if kind.endswith("string")]
        titled = [name for key in NAME_HEADERS for name in texts if header_key(name) == key]
        own = [name for name in texts if name == column.removesuffix("bytes") + "path"]
        sound = (c for c in own + titled if len(set(filter(None, self._cells(c)))) == self.length)
        is_below = self.path.is_relative_to(self.root)
        place = self.path.relative_to(self.root).as_posix() if is_below else self.path.name
        found = next(sound, None)
        names = self._cells(found) if found else (f"row {n}" for n in range(1, self.length + 1))
        return (name if place == "." else f"{place}/{name}" for name in names)

    def pictures(self) -> Iterator[tuple[str, bytes]]:
        column = self.picture_column
        files = (data or b"" for data in self._cells(column, _PICTURES_AT_A_TIME))
        return zip(self._names(column), files, strict=True)

    def table(self, options: ReadOptions) -> Table:
        """If it holds pictures, the first column has their names. Unlabelled rows are left out."""
        picture, schema = self.picture_column, self._metadata.schema.to_arrow_schema()
        title, features = picture.partition(".")[0], features_of(schema)
        kept = (name for name, kind in self._types.items() if "binary" not in kind)
        columns = [name for name in kept if name.partition(".")[0] != title or not picture]
        labels = [name for name in schema.names if class_names(features.get(name))]
        is_alone = len(labels) == 1 and options.label_columns in ("", labels[0])
        named = with_class_names({k: v for k, v in features.items() if k not in labels * is_alone})

        def objects() -> Iterator[tuple[str, Any]]:
            names = self._names(picture) if picture else itertools.repeat("")
            for number, (row, name) in enumerate(zip(self._rows(columns), names, strict=False), 1):
                if not labels or any(row[label] != _UNLABELLED for label in labels):
                    yield (
                        f"{self.path}, row {number}",
                        ({title: name} if picture else {}) | named(row),
                    )

        table = objects_table(self.path, objects, options)
        table.image_column = 0 if picture else None
        if is_alone and labels[0] in table.header:
            table.classes = plain_classes(class_names(features[labels[0]]))
            table.label_columns = [table.header.index(labels[0])]
        return table
