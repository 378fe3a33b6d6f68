"""Parquet files, such as a Hugging Face folder's metadata.parquet."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.tables.objects import objects_table
from polytag.data_processing.readers.tables.table import Table
from polytag.support.errors import UserError


def parquet_table(path: Path, options: ReadOptions) -> Table:
    import pyarrow.parquet  # Slow to import.

    def objects() -> Iterator[tuple[str, Any]]:
        try:
            with pyarrow.parquet.ParquetFile(path) as file:
                if "bytes: binary" in str(file.schema_arrow):
                    raise UserError(f"{path} holds the pictures themselves; save them as files")
                batches = file.iter_batches(1024, use_threads=False)
                rows = (row for batch in batches for row in batch.to_pylist())
                yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        except pyarrow.ArrowException as error:
            raise UserError(f"{path} is not a usable Parquet file: {error}") from None

    return objects_table(path, objects, options)
