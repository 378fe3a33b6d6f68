"""The weights that a new run starts from. What is left out starts from its initializer."""

import numpy as np

from polytag.models.heads.base import HEAD
from polytag.support.arrays import Arrays, initial_value
from polytag.support.console import log
from polytag.tagger.model.trained_model import TrainedModel


def prior_log_odds(positives: list[int], known: list[int]) -> np.ndarray:
    """Returns the smoothed log-odds of each class: the starting bias of a sigmoid head."""
    present = np.asarray(positives, np.float64) + 1
    absent = np.maximum(np.asarray(known) - np.asarray(positives), 0) + 1
    return np.log(present / absent).astype(np.float32)


def _known_classes(model: TrainedModel, pretrained: TrainedModel) -> list[tuple[int, int]]:
    """Returns the new and the old index of each class that the pretrained head knows."""
    new, old = model.classes, pretrained.classes
    if len({each.head.same_weights_as or each.config.head for each in (model, pretrained)}) > 1:
        return []
    if new.named and old.named:
        places = {name: place for place, name in enumerate(old.names)}
        return [(place, places[name]) for place, name in enumerate(new.names) if name in places]
    # Bare indices match only an equally long list of a polytag model; ML-Images too leaves a
    # checkpoint's classifier behind.
    same_list = len(old.names) == len(new.names) and not new.named and not pretrained.imported
    return [(place, place) for place in range(len(new.names))] if same_list else []


def _take_over(model: TrainedModel, pretrained: TrainedModel, head: Arrays) -> Arrays:
    """Joins the pretrained backbone and the new `head`, with the classes that the old one knows."""
    old, pairs = pretrained.weights, _known_classes(model, pretrained)
    kept = {name: value for name, value in old.items() if pairs or not name.startswith(HEAD)}
    new_places, old_places = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    for name, axis in model.head.class_axes.items() if pairs else ():
        kept[name] = head[name].copy()
        kept[name].swapaxes(0, axis)[new_places] = old[name].swapaxes(0, axis)[old_places]
    log.info(
        "%s: loaded %d tensors, skipped %d; the head keeps %d of %d classes",
        *(model.config.pretrain_ckpt, len(kept), len(old) - len(kept) + pretrained.skipped),
        *(len(pairs), len(model.classes.names)),
    )
    pretrained.weights = {}
    return head | kept


def starting_weights(model: TrainedModel, pretrained: TrainedModel | None) -> Arrays:
    head, seed = model.head, model.config.random_seed
    log_odds = prior_log_odds(model.classes.positives, model.classes.known)
    if model.loss.single_label:
        log_odds = np.zeros_like(log_odds)
    if pretrained is None:
        return head.starting_weights(log_odds, None, seed)
    variables, width = model.trace()
    weights = head.starting_weights(log_odds, width, seed)
    for name, (shape, initializer) in variables.items():
        if name not in weights and name.startswith(HEAD):
            weights[name] = initial_value(seed, name, shape, initializer)
    return _take_over(model, pretrained, weights)
