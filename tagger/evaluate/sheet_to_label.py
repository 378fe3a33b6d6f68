"""The result of `predict --uncertain`: a sheet of the photos to label next."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from polytag.data_processing.images.files import clean_image
from polytag.data_processing.images.formats import BadImage
from polytag.data_processing.images.links import connected, copy_pairs
from polytag.data_processing.images.near_duplicates import PERCEPTUAL_HASH, perceptual_hash
from polytag.data_processing.readers.sheet import HEADER, NO_TAGS
from polytag.data_processing.records.fingerprints import fingerprint
from polytag.data_processing.sources.pictures import Picture
from polytag.evaluation.coverage import AT_A_TIME, most_instructive, uncertainty
from polytag.evaluation.ranking import top_k
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.support.files import atomic_table
from polytag.support.parallel import parallel_map
from polytag.support.process import cores
from polytag.tagger.fit.labels import perceptual_hashes

_GUESSES, _CANDIDATES_PER_PHOTO, _MOST_COMPARED = 5, 10, 200_000


def _row_type(width: int) -> np.dtype:
    fields = [("key", "<u8"), ("weight", "<f4"), ("look", PERCEPTUAL_HASH)]
    return np.dtype([*fields, ("feature", "<f4", (width,))])


class SheetToLabel:
    """A `ResultFormat`. A chunk is a line of JSON with the names and notes, and their rows."""

    def __init__(self, count: int, model_dir: str) -> None:
        self._count, self._model_dir = count, model_dir

    def prepare(self, model: Any) -> object:
        from polytag.tagger.model.own_records import seen_images

        self._model, self._seen = model, seen_images(model, self._model_dir)
        if self._seen is None:
            log.info("the model does not say what it trained on, so give only unlabelled photos")
        return "uncertain"

    def _identity(self, picture: Picture) -> tuple[int, bytes]:
        """Its fingerprint as a record, and its look."""
        data = b""
        with contextlib.suppress(BadImage):
            data = picture.content()
            data = clean_image(data, 0, self._model.pixel_range).data if picture.path else data
        return fingerprint(data), perceptual_hash(data) or bytes(PERCEPTUAL_HASH.itemsize)

    def encode(self, pictures: list[Picture], rows: Any) -> bytes:
        scores, names = rows["scores"], self._model.classes.names
        found = np.zeros(len(pictures), _row_type(width := rows["features"].shape[1]))
        keys, hashes = zip(*parallel_map(self._identity, pictures, cores()), strict=True)
        found["key"], found["look"] = (
            np.array(keys, "<u8"),
            np.frombuffer(b"".join(hashes), PERCEPTUAL_HASH),
        )
        found["weight"], found["feature"] = uncertainty(scores), rows["features"]
        notes = (
            "; ".join(f"{names[at]} {own[at]:.2f}" for at in best)
            for own, best in zip(scores, top_k(scores, _GUESSES), strict=True)
        )
        texts = [[picture.name, note] for picture, note in zip(pictures, notes, strict=True)]
        return json.dumps([width, texts]).encode() + b"\n" + found.tobytes()

    def _candidates(self, chunks: Iterable[bytes]) -> tuple[np.ndarray, list[list[str]], int]:
        """Of too many, a draw that favours the uncertain. Also the number of training photos."""
        most, known = max(AT_A_TIME, _CANDIDATES_PER_PHOTO * self._count), 0
        parts, texts = list[np.ndarray](), list[list[str]]()

        def drawn() -> tuple[np.ndarray, list[list[str]]]:
            rows = np.concatenate(parts)
            firsts = np.unique(rows["key"], return_index=True)[1]
            chances = (rows["key"][firsts] + 0.5) / 2.0**64
            lots = -np.log(chances) / (rows["weight"][firsts] + 1e-9)
            kept = firsts[np.argsort(lots, kind="stable")[:most]]
            return rows[kept], [texts[at] for at in kept]

        for chunk in chunks:
            line, _, data = chunk.partition(b"\n")
            width, own = json.loads(line)
            rows = np.frombuffer(data, _row_type(width))
            is_new = [int(key) not in (self._seen or ()) for key in rows["key"]]
            parts.append(rows[is_new])
            texts += [text for text, new in zip(own, is_new, strict=True) if new]
            known += is_new.count(False)
            if len(texts) > 2 * most:
                rows, texts = drawn()
                parts = [rows]
        return (*drawn(), known) if parts else (np.zeros(0), [], 0)

    def _distinct(self, hashes: np.ndarray) -> np.ndarray:
        """One of each family of near-copies, unless the model's own records have one."""
        from polytag.tagger.model.fit_folder import FitFolder
        from polytag.tagger.model.own_records import own_splits

        training, held_out = own_splits(self._model, FitFolder(self._model_dir))
        splits = (split for split in (training, *held_out.values()) if split)
        labelled = [perceptual_hashes(split) for split in splits if len(split) <= _MOST_COMPARED]
        every = np.concatenate([*labelled, hashes])
        family = connected(len(every), *copy_pairs(every))
        return np.flatnonzero((family == np.arange(len(every)))[-len(hashes) :])

    def write(self, chunks: Iterable[bytes], paths: list[Path]) -> None:
        rows, texts, known = self._candidates(chunks)
        if not (len(rows) or known):
            return  # Nothing was readable, which the command reports.
        if not len(kept := self._distinct(rows["look"]) if len(rows) else rows):
            raise UserError("the model's data has all of these photos; give unlabelled ones")
        chosen = kept[most_instructive(rows["feature"][kept], rows["weight"][kept], self._count)]
        with atomic_table(paths[0], *HEADER) as write:
            for at in chosen:
                write(texts[at][0], "", texts[at][1])
        log.info("left out: %d training photos, and %d near-copies", known, len(rows) - len(kept))
        if len(chosen) < self._count:
            log.warning("there are only %d new photos to choose from", len(chosen))
        log.info(
            "fill in `tags`, with ; between them and %s for none, and give the sheet to `fit` or "
            "`convert` as --add_labels",
            NO_TAGS,
        )
