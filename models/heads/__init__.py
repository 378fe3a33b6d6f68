"""Heads, by their name in `--head`. A new one is a file and a line here."""

from typing import TYPE_CHECKING

from polytag.support.registry import Registry

if TYPE_CHECKING:
    from polytag.models.heads.base import Head

HEADS: Registry["Head"] = Registry(
    linear="polytag.models.heads.linear:Linear",
    csra="polytag.models.heads.csra:Csra",
    cosine="polytag.models.heads.cosine:Cosine",
    mlp="polytag.models.heads.mlp:Mlp",
    kernel="polytag.models.heads.kernel:Kernel",
    mixed="polytag.models.heads.mixed:Mixed",
)
DEFAULT_FITTED_HEAD, NAMES_HEAD = "mixed", "kernel"
