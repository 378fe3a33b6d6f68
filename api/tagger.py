"""`polytag.load` and its tagger. Tagging with an ONNX export imports only what that needs."""

import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from polytag.api.global_state import library_call
from polytag.data_processing.images.decoding import BYTES
from polytag.data_processing.sources.picture import Picture
from polytag.support.errors import UserError
from polytag.tagger.inference.batches import Batches, Predicted
from polytag.tagger.inference.heatmaps import heatmaps_of
from polytag.tagger.inference.opening import OpenedModel, open_model

Tags = dict[str, float]
Place = str | os.PathLike[str]


class ArrowTable(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Labels = Place | ArrowTable | Mapping[Any, Any] | Iterable[Any]
Images = Place | Iterable[Any]


def _is_one_image(images: Any) -> bool:
    if isinstance(images, (str, os.PathLike, *BYTES, Image.Image)) or hasattr(images, "read"):
        return True
    if hasattr(images, "shape"):  # One dimension holds paths, and four a batch.
        return len(images.shape) not in (1, 4)
    return not isinstance(images, Iterable)


class Tagger:
    """Tags images. Any number of threads may share it for `tag`, `scores` and `features`.

    An image is a path, a file's bytes, an open binary file, a PIL image or an RGB array. Those
    three take one, or any iterable of them, and raise UserError for one that they cannot use.
    """

    def __init__(self, model: OpenedModel, estimate: dict[str, Any] | None = None) -> None:
        self._model, self._runtime, self._estimate = model, model.runtime, estimate

    def __repr__(self) -> str:
        return f"<polytag tagger of {len(self.classes)} classes>"

    @property
    def classes(self) -> list[str]:
        """The names, in the order of `scores`."""
        return list(self._model.description.classes.names)

    @property
    def thresholds(self) -> dict[str, float] | None:
        """Each tag's tuned threshold, in the order of `classes`; None if the model has none."""
        tuned = self._model.description.thresholds
        return None if tuned is None else dict(zip(self.classes, tuned.tolist(), strict=True))

    @property
    def estimate(self) -> dict[str, Any] | None:
        """What `fit` or `distill` expects on new photos; None if there is no such estimate."""
        return self._estimate and dict(self._estimate)

    def _pictures(self, images: Any) -> Iterator[Picture]:
        alone = _is_one_image(images)

        def picture(place: int, image: Any) -> Picture:
            name = "the image" if alone else f"image {place}"
            name = os.fsdecode(image) if isinstance(image, str | os.PathLike) else name
            return Picture(name, image=image, problem="it is None")

        return (picture(*each) for each in enumerate([images] if alone else images))

    def _batches(self, images: Any) -> Iterator[Predicted]:
        return Batches(self._model.description).predict(self._runtime, self._pictures(images))

    def _rows(self, images: Any, output: str) -> np.ndarray:
        if not (parts := [getattr(batch, output) for batch in self._batches(images)]):
            return self._rows([Image.new("RGB", (1, 1))], output)[:0]
        return parts[0][0] if _is_one_image(images) else np.concatenate(parts)

    def scores(self, images: Any) -> np.ndarray:
        """Returns float32 scores in 0..1: [images, classes], or [classes] for one image."""
        return self._rows(images, "scores")

    def features(self, images: Any) -> np.ndarray:
        """Returns the backbone's pooled feature: [images, width], or [width] for one image."""
        return self._rows(images, "features")

    def unfamiliar(self, images: Any) -> np.ndarray:
        """Returns how unlike the training photos each image is: [images], or a number for one.

        It is the share of the training photos that lie closer to the rest than the image does.
        """
        with library_call():
            familiarity = self._model.needed_familiarity()
        shares = familiarity.unfamiliar(np.atleast_2d(self.features(images)))
        return shares[0] if _is_one_image(images) else shares

    def heatmaps(self, image: Any) -> np.ndarray:
        """Returns float32 [classes, rows, columns] over the whole upright image.

        A cell is high where the picture speaks for the class. The maps say where, and `scores`
        whether.
        """
        if not _is_one_image(image):
            raise UserError("heatmaps takes one image at a time")
        with library_call():
            return heatmaps_of(self._model, next(self._pictures(image)))

    def tag(
        self, images: Any, *, top_k: int | None = None, threshold: float | None = None
    ) -> Tags | list[Tags]:
        """Returns {class: score}, best first, or a list of them for several images.

        These are the tags that `predict` lists: those that reach their tuned thresholds, or else
        the top five. With `top_k` or `threshold` they are the best so many, or those that score so
        much.
        """
        if top_k is not None and not (isinstance(top_k, numbers.Integral) and top_k > 0):
            raise UserError(f"top_k must be a whole number from 1, not {top_k!r}")
        if threshold is not None and not (
            isinstance(threshold, numbers.Real) and 0 <= threshold <= 1
        ):
            raise UserError(f"threshold must be from 0 to 1, not {threshold!r}")
        select = self._model.description.selection(top_k, threshold)
        found = [tags for b in self._batches(images) for tags in select(b.scores, b.logits)]
        return found[0] if _is_one_image(images) else found

    def evaluate(
        self,
        labels: Labels | None = None,
        images: Images | None = None,
        *,
        against: "Tagger | Place | None" = None,
        **flags: Any,
    ) -> dict[str, Any]:
        """Measures the tagger on labelled images, which are given as to `polytag.fit`.

        It returns the keys of `polytag evaluate --result`, and `by_tag`: one dict for each tag.
        `against` is another model to compare with. `flags` are those of the command.
        """
        with library_call():
            from polytag.api import operations

            other = operations.place_of(against._model) if isinstance(against, Tagger) else against
            return operations.evaluate(self._model, labels, images, against=other, **flags)

    def calibrate(self, **flags: Any) -> dict[str, Any]:
        """Tunes the thresholds, here and in the model folder, as `polytag calibrate` does.

        `precision_target` or `recall_target` sets a target in place of F1: for all tags together,
        or with `per_tag` for each. A fitted model needs no data, and any other takes `labels` and
        `images`, or `data_dir`. It returns the metrics at the new thresholds, and the tags for
        which a target is `out_of_reach` or that have `too_few_photos`.
        """
        with library_call():
            from polytag.api import operations

            result, self._model = operations.calibrate(self._model, **flags)
            return result

    def export(self, output: Place, **flags: Any) -> Path:
        """Writes an export as `polytag export` does, and returns its folder.

        `format` is "savedmodel", "onnx" or "litert". `quantize` and `overwrite` are switches.
        """
        with library_call():
            from polytag.api import operations

            return operations.export(self._model, output, **flags)


def load(path: Place) -> Tagger:
    """Opens a model folder or an export of any format. Raises UserError if it is neither."""
    place = Path(path).expanduser().absolute()
    if not (place.exists() or Path(f"{place}.index").exists()):  # As ML-Images names checkpoints.
        raise UserError(f"{path} does not exist")
    with library_call():
        if not (model := open_model(str(place))).trained:
            return Tagger(model)
        from polytag.tagger.model.folder import TaggerFolder

        return Tagger(model, TaggerFolder(place).read_outcome(model.digest).get("estimate"))
