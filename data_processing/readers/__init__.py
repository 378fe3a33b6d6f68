"""Annotation readers, by their name in `--format`. A new one is a file and a line here."""

from pathlib import Path

from polytag.data_processing.readers.annotation_folders import labels_folder, split_folders
from polytag.data_processing.readers.base import Reader
from polytag.data_processing.readers.class_files import read_class_list
from polytag.data_processing.readers.folders import holds_class_folders
from polytag.data_processing.readers.format_probe import FormatProbe
from polytag.data_processing.readers.read_options import ReadOptions
from polytag.data_processing.readers.text import TextFile
from polytag.support.errors import UserError
from polytag.support.registry import Registry

# From the general to the particular: the last one that claims a path reads it.
READERS: Registry[Reader] = Registry(
    folders="polytag.data_processing.readers.folders:FolderReader",
    table="polytag.data_processing.readers.table_reader:TableReader",
    parquet="polytag.data_processing.readers.parquet_pictures:ParquetReader",
    sheet="polytag.data_processing.readers.sheet:SheetReader",
    store="polytag.data_processing.readers.label_table:LabelTableReader",
    tags="polytag.data_processing.readers.table_reader:TagsReader",
    columns="polytag.data_processing.readers.table_reader:ClassColumnsReader",
    openimages="polytag.data_processing.readers.table_reader:OpenImagesReader",
    jsonl="polytag.data_processing.readers.table_reader:JsonLinesReader",
    files="polytag.data_processing.readers.parts:FilesReader",
    list="polytag.data_processing.readers.mlimages_list:ListReader",
    coco="polytag.data_processing.readers.coco:CocoReader",
    labelstudio="polytag.data_processing.readers.label_studio:LabelStudioReader",
    sidecars="polytag.data_processing.readers.sidecars:SidecarReader",
    imagesets="polytag.data_processing.readers.voc_image_sets:ImageSetsReader",
    yolo="polytag.data_processing.readers.yolo:YoloReader",
    labelme="polytag.data_processing.readers.labelme:LabelMeReader",
    voc="polytag.data_processing.readers.voc:VocReader",
    cvat="polytag.data_processing.readers.cvat:CvatReader",
    xmp="polytag.data_processing.readers.keywords:KeywordReader",
    splits="polytag.data_processing.readers.parts:SplitsReader",
    npz="polytag.data_processing.readers.arrays:ArrayReader",
    tfds="polytag.data_processing.readers.tfds:TfdsReader",
)


def _detect(probe: FormatProbe) -> str:
    for name in reversed(READERS):
        if READERS.load(name).claims(probe):
            return name
    raise UserError(f"{probe.path} holds no annotations in a known format")


def _described_by(path: Path, options: ReadOptions) -> Path:
    """YOLO's data.yaml has the classes of the labels beside it."""
    folder = path.parent / "labels" if (path.parent / "labels").is_dir() else path.parent
    if folder == path.parent and not split_folders(folder):
        raise UserError(f"{path}: YAML is read only as --classes, or beside YOLO's folders")
    if not options.classes_are_stated:
        options.classes = read_class_list(TextFile(path, options.encoding))
        options.classes_are_stated = True
    return folder


def open_reader(
    path: Path, options: ReadOptions, name: str | None = None, *, of_pictures: bool = False
) -> tuple[str, Reader]:
    """The format's name, detected unless it is given, and its reader.

    `of_pictures` says that `path` is a folder of pictures, whose sub-folders may be the classes.
    """
    if path.suffix.lower() in (".yaml", ".yml"):
        path = _described_by(path, options)
    if not name and path.is_dir():
        if inner := labels_folder(path):
            path = inner
        elif of_pictures and holds_class_folders(path):
            name = "folders"
    probe = FormatProbe(path, options)
    name = name or _detect(probe)
    reader = READERS.load(name)(path, options)
    reader.probe = probe
    return name, reader
