"""Losses, by their name in `--loss`. A new one is a file and a line here."""

from typing import TYPE_CHECKING

from polytag.support.registry import Registry

if TYPE_CHECKING:
    from polytag.losses.base import Loss

LOSSES: Registry["Loss"] = Registry(
    adaptive="polytag.losses.adaptive:Adaptive",
    bce="polytag.losses.bce:Bce",
    focal="polytag.losses.focal:Focal",
    asl="polytag.losses.asl:Asl",
    softmax="polytag.losses.softmax:Softmax",
    arcface="polytag.losses.arcface:ArcFace",
)
