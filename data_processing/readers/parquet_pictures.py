"""A Parquet file that holds the pictures beside their labels."""

from collections.abc import Iterator

from polytag.data_processing.readers.base import FormatProbe
from polytag.data_processing.readers.columns.roles import NoLabels
from polytag.data_processing.readers.table_reader import TableReader
from polytag.data_processing.readers.tables.table import Table
from polytag.data_processing.readers.votes import Signed
from polytag.support.errors import UserError


class ParquetReader(TableReader):
    holds_images = True

    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        return probe.container == "parquet" and bool(probe.parquet.picture_column)

    def open(self) -> Table:
        if not self.claims(self.probe):
            raise UserError(f"{self.path} is no Parquet file with pictures in it")
        if not self.probe.table.sample:
            raise NoLabels(f"{self.path} has no labelled row")
        return self.probe.table

    def signed_entries(self) -> Iterator[Signed]:
        pictures = self.probe.parquet.pictures()  # The table may leave rows out.
        for annotator, entry in super().signed_entries():
            if (
                data := next((d for name, d in pictures if name.strip() == entry.name), None)
            ) is None:
                raise UserError(f"{entry.where}: the pictures are in {self.table.title(0)}")
            entry.data = data
            yield annotator, entry
