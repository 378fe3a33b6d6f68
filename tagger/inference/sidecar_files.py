"""The result of `predict --xmp`: the tags as keywords in the photos' XMP sidecars."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from polytag.data_processing.images.preprocessing import QUICKEST_SHRINK
from polytag.data_processing.keywords.keyword_classes import as_keywords
from polytag.data_processing.keywords.photo_keywords import GuessWriter
from polytag.settings.commands import JobOptions, TagOptions
from polytag.support.console import log
from polytag.support.errors import UsageError, UserError
from polytag.tagger.inference.batches import Predicted
from polytag.tagger.inference.opening import OpenedModel
from polytag.tagger.inference.tag_files import TagFile

_WITHOUT_THRESHOLDS = 0.5


class SidecarFiles(TagFile):
    """No sidecar changes until all photos are tagged, and each is read just before it is written.

    A chunk is a line of JSON with the photos' tags, and then their part of any `--result`.
    """

    def __init__(self, job: JobOptions, options: TagOptions) -> None:
        if job.boxes:
            raise UsageError("--xmp tags whole photos, and does not go with --boxes")
        super().__init__(job, options)
        self.outputs = self.outputs if job.result else {}

    def prepare(self, model: OpenedModel) -> object:
        about, options = model.description, self._options
        if not (about.classes.named or options.dictionary):
            raise UserError("the model's classes have no names; give them as --dictionary")
        if about.top_k and options.top_k_pred is None and options.threshold is None:
            # The top five are for reading beside their scores, and most of them are wrong.
            rule = {"top_k_pred": 1} if about.softmax else {"threshold": _WITHOUT_THRESHOLDS}
            self._options = dataclasses.replace(options, **rule)  # type: ignore[arg-type]
        if about.preprocessing.shrink == "blocks":  # A fit's small copies are decoded so too.
            quick = dataclasses.replace(about.preprocessing, shrink=QUICKEST_SHRINK)
            model.description = dataclasses.replace(about, preprocessing=quick)
        decisive = super().prepare(model)
        self._keywords = as_keywords(self._select.names, self._select.structure.parents)
        return "xmp", bool(self.outputs), decisive

    def encode(self, batch: Predicted) -> bytes:
        tags = self._select(batch.scores, batch.logits)
        paths = (os.path.abspath(str(picture.path)) for picture in batch.pictures)
        rows = [[path, list(own)] for path, own in zip(paths, tags, strict=True)]
        return json.dumps(rows).encode() + b"\n" + (super().encode(batch) if self.outputs else b"")

    def write(self, chunks: Iterable[bytes], paths: list[Path]) -> None:
        writer = GuessWriter()

        def results() -> Iterator[bytes]:
            for chunk in chunks:
                line, _, result = chunk.partition(b"\n")
                for path, tags in json.loads(line):
                    keywords = filter(None, (self._keywords[tag] for tag in tags))
                    writer.write_beside(Path(path), list(keywords))
                yield result

        if self.outputs:
            super().write(results(), paths)
        else:
            sum(1 for _ in results())
        counts = writer.counts
        if counts["left alone"] and not counts["written"]:
            raise UserError("no sidecar could be written")
        log.info(
            "%d photos have %d guesses, below the keyword `polytag`; %d sidecars changed, and %d "
            "were left alone",
            *(counts["photos"], counts["guesses"], counts["changed"], counts["left alone"]),
        )
