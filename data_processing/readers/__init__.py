"""Annotation readers, by their name in `--format`. A new one is a file and a line here."""

from pathlib import Path

from polytag.data_processing.readers.base import Glimpse, Reader
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.support.errors import UserError
from polytag.support.registry import Registry

# From the general to the particular: the last one that claims a path reads it.
READERS: Registry[Reader] = Registry(
    folders="polytag.data_processing.readers.folders:FolderReader",
    tags="polytag.data_processing.readers.tag_column:TagColumnReader",
    columns="polytag.data_processing.readers.class_columns:ClassColumnsReader",
    list="polytag.data_processing.readers.mlimages_list:ListReader",
    openimages="polytag.data_processing.readers.open_images:OpenImagesReader",
    coco="polytag.data_processing.readers.coco:CocoReader",
    jsonl="polytag.data_processing.readers.json_lines:JsonLinesReader",
    voc="polytag.data_processing.readers.voc:VocReader",
    npz="polytag.data_processing.readers.arrays:ArrayReader",
    tfds="polytag.data_processing.readers.tfds:TfdsReader",
)


def detect_format(path: Path, options: ReadOptions) -> str:
    glimpse = Glimpse(path, options)
    for name in reversed(READERS):
        if READERS.load(name).claims(glimpse):
            return name
    raise UserError(
        f"{path}: cannot tell which of the columns {', '.join(glimpse.table.header[:10])} hold "
        "labels; name the column of tags `tags`, or give --format"
    )
