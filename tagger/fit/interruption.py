"""After Ctrl-C, saves the best model so far, unless the folder's own is at least as good."""

from polytag.evaluation.matching import by_name
from polytag.support.console import log
from polytag.support.errors import UserError
from polytag.tagger.evaluate.measurement import Labelled, measure
from polytag.tagger.evaluate.out_of_fold import OutOfFoldScores
from polytag.tagger.fit.remembered import Request
from polytag.tagger.fit.saving import Version, save_version
from polytag.tagger.inference.opening import open_trained
from polytag.tagger.model.folder import TaggerFolder

_ROUNDING = 1e-3  # The stored logits are float16.


def _current_is_as_good(version: Version, folder: TaggerFolder) -> bool:
    """Compares out-of-fold scores, on today's labels of the photos that both models have scored.

    Without such photos, or with a tag that it lacks, the folder's model is for another task.
    """
    try:
        stored = OutOfFoldScores(model := open_trained(str(folder.path)))
    except UserError:
        return False
    images, classes = version.features.data.images, model.description.classes
    rows = version.head.rows[stored.rows_of(images)[version.head.rows] >= 0]
    if not len(rows) or not set(images.manifest.classes) <= set(classes.names):
        return False
    data = Labelled("train", images.subset(rows), by_name(classes, images).places)
    current = measure(stored.score(data)).metrics()["mAP"]
    new = version.head.mean_average_precision(rows)
    log.info("on %d photos: mAP %.4f for the current version, %.4f so far", len(rows), current, new)
    return current >= new - _ROUNDING


def save_if_better(
    version: Version | None, folder: TaggerFolder, request: Request, unfinished: str
) -> None:
    if version is None:
        return
    log.warning("interrupted; saving the best model so far, unless Ctrl-C comes again")
    if folder.holds_a_fit() and _current_is_as_good(version, folder):
        log.warning("the current version stays, since it is as good. The same command goes on")
        return
    save_version(version, folder, request, unfinished)
    log.warning("the model in %s can be used. The same command goes on with it", folder.path)
