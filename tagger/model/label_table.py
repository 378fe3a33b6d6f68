"""Writes a version's labels as a table that `convert` reads."""

from pathlib import Path

from polytag.data_processing.readers.label_table import HEADER, LABEL_TABLE
from polytag.support.console import progress, quietly
from polytag.support.errors import UserError
from polytag.support.files import atomic_table, existing_folder
from polytag.support.replacement import replacing
from polytag.tagger.model.decisions import take_decisions
from polytag.tagger.model.folder import TaggerFolder
from polytag.tagger.model.label_store import LabelStore
from polytag.tagger.model.memory import Memory
from polytag.tagger.model.stored_labels import StoredLabels


def _write(path: Path, labels: StoredLabels) -> None:
    classes, items = labels.editor.classes, labels.editor.edited(labels.items())
    groups = {at: f"group {n}" for n, group in enumerate(classes.one_of, 1) for at in group}
    with atomic_table(path, *HEADER) as write:
        for row, item in zip(progress(labels.rows, desc="writing"), items, strict=True):
            rest = row.split, item.group.replace("\0", "|")
            for index, value in [(None, item.unlisted), *sorted(item.labels.items())]:
                change, tag = (
                    labels.origin(row, index),
                    "" if index is None else classes.names[index],
                )
                number = int(value) if value == int(value) else value
                about = change.origin, change.time, "" if index is None else groups.get(index, "")
                write(item.name, tag, number, *about, *rest)


def export_labels(model_dir: str, output: str) -> int:
    """Returns the number of images. Those whose files are gone are among them."""
    folder = TaggerFolder(existing_folder(model_dir, "the model folder"))
    memory = version.memory if (version := folder.read_version()) else Memory()
    if not (memory.has_photos or folder.is_labelled()):
        raise UserError(f"{model_dir} has no label store; `polytag fit` makes one from photos")
    inputs = [source.path for source in memory.sources]
    with replacing({Path(output).expanduser(): LABEL_TABLE}, inputs) as (path,):
        with LabelStore.opened(folder.home) as store, quietly():
            store.verify(memory.store or store.token, memory.changes())
            if folder.home == folder.path:
                take_decisions(store, memory)
            labels = StoredLabels(store, memory, every=True)
        _write(path, labels)
    return len(labels.rows)
