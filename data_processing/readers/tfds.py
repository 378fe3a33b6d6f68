"""One split of a prepared TFDS data set."""

from collections.abc import Iterator

from polytag.data_processing.readers.base import Entry, FormatProbe, Reader
from polytag.data_processing.readers.class_lists import ClassList, distinct
from polytag.data_processing.records.tfds import PreparedDataset


class TfdsReader(Reader):
    """`path` is the data set's name or folder."""

    holds_images = True

    @classmethod
    def claims(cls, probe: FormatProbe) -> bool:
        return (probe.path / "dataset_info.json").exists()

    def entries(self) -> Iterator[Entry]:
        split = PreparedDataset(str(self.path), self.options.tfds_data_dir).open(self.options.split)
        names = split.manifest.classes
        self.classes = ClassList(distinct(names, [str(index) for index in range(len(names))]))
        self.single_label = split.manifest.single_label
        for position, record in enumerate(split.read()):
            labels = [(self.classes.names[index], value) for index, value in record.labels.items()]
            # File names repeat in some data sets, and entries of one name would be merged.
            name = record.name if record.name == f"#{position}" else f"{record.name}#{position}"
            yield Entry(name, [*labels], f"{self.path}, {name}", record.unlisted, data=record.image)
