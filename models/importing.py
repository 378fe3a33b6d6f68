"""Foreign weights under polytag's names, and the fitting of weights to another network."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from polytag.models.backbones.resnet import BLOCKS, FAMILIES
from polytag.models.network import BIAS, KERNEL, Network
from polytag.support.arrays import Arrays
from polytag.support.errors import UserError

Value = TypeVar("Value")
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TORCH_NORM = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_TRAINING_STATE = re.compile(r"global_step|Variable(_\d+)?|.*/Momentum|.*num_batches_tracked")


def without_training_state(tensors: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in tensors.items() if not _TRAINING_STATE.fullmatch(name)}


def from_torch(tensors: Mapping[str, np.ndarray]) -> Arrays:
    """Renames and transposes a timm or torchvision ResNet."""
    converted = {}
    for name, value in without_training_state(tensors).items():
        module, _, part = name.rpartition(".")
        value = value.astype(np.float32)
        if module == "fc":
            converted[KERNEL if part == "weight" else BIAS] = value.T
        elif value.ndim == 4:
            converted[f"{module}/kernel"] = value.transpose(2, 3, 1, 0)
        else:
            converted[f"{module}/{_TORCH_NORM.get(part, part)}"] = value
    return {name: np.ascontiguousarray(value) for name, value in converted.items()}


def recognise(weights: Arrays, source: str) -> Network:
    """The network that these weights fill exactly, with or without a head."""
    stem = weights.get("init/init_conv/conv2d/kernel", weights.get("conv1/kernel"))
    if stem is None or stem.ndim != 4:
        raise UserError(f"{source} is not a ResNet with ML-Images', timm's or torchvision's names")
    class_num = len(weights[BIAS]) if BIAS in weights else 0
    found = {name: value.shape for name, value in weights.items()}

    def differences(network: Network) -> list[str]:
        needed = network.shapes()
        if not class_num:
            del needed[KERNEL], needed[BIAS]
        return sorted(n for n in needed.keys() | found.keys() if needed.get(n) != found.get(n))

    candidates = [Network(f, depth, class_num, stem.shape[2]) for f in FAMILIES for depth in BLOCKS]
    network = min(candidates, key=lambda candidate: len(differences(candidate)))
    if odd := differences(network):
        state = "missing" if odd[0] not in found else "unexpected or of another shape"
        raise UserError(
            f"{source} does not fit the {network.architecture} ResNet-{network.depth}: {odd[0]} is "
            f"{state} ({len(odd)} differences in all)"
        )
    if network.architecture == "standard":
        return dataclasses.replace(network, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    return network


class Transfer(NamedTuple):
    weights: Arrays
    loaded: int
    skipped: int
    kept_classes: int


def transfer(
    weights: Arrays, classes: Sequence[str], fresh_head: Arrays, new_classes: Sequence[str]
) -> Transfer:
    """Keeps the backbone, and of the head the classes whose names are among `new_classes`."""
    backbone = {name: value for name, value in weights.items() if name not in (KERNEL, BIAS)}
    head = {name: value.copy() for name, value in fresh_head.items()}
    old_place = {name: place for place, name in enumerate(classes)}
    pairs = [(new, old_place[name]) for new, name in enumerate(new_classes) if name in old_place]
    if pairs:
        new, old = map(list, zip(*pairs, strict=True))
        for name in head:
            head[name][..., new] = weights[name][..., old]
    loaded = len(weights) if pairs else len(backbone)
    return Transfer(backbone | head, loaded, len(weights) - loaded, len(pairs))
