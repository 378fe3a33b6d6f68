"""Turns the arguments of a call into those of the command that it stands for."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any

from polytag.data_processing.readers.class_lists import plain_classes
from polytag.data_processing.readers.in_memory import InMemory
from polytag.data_processing.sources.annotations import Annotations
from polytag.settings.command_flags import CommandFlags, Given
from polytag.support.errors import UsageError


def _is_path(value: Any) -> bool:
    return value is None or isinstance(value, str | os.PathLike)


def as_given(command: CommandFlags, labels: Any = None, images: Any = None, **flags: Any) -> Given:
    """Labels, images and classes may be Python objects, where the command takes only paths."""
    if flags.get("dry_run"):
        raise UsageError("dry_run is for the command. The logger `polytag` says the same at INFO")
    objects: dict[str, Any] = {}
    if not _is_path(classes := flags.get("classes")) and isinstance(classes, Iterable):
        names = [str(name) for name in flags.pop("classes")]
        objects["listed_classes"] = plain_classes(names) if names else None
    if not _is_path(images):
        if _is_path(labels) or not isinstance(images, Iterable):
            raise UsageError("images must be a folder, or a column beside labels that are no path")
        column = list(images) if isinstance(images, Iterator) else images
        objects["in_memory"] = InMemory(labels, column)
    elif not _is_path(labels):
        objects["in_memory"] = InMemory(labels)
    paths = {name: v for name, v in (("labels", labels), ("images", images)) if _is_path(v)}
    given = command.check(flags | paths)
    given[Annotations] = dataclasses.replace(given[Annotations], **objects)
    return given
