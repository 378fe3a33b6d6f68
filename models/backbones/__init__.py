"""Backbones, by their name in `--architecture`. A new one is a file and a line here."""

from typing import TYPE_CHECKING

from polytag.support.registry import Registry

if TYPE_CHECKING:
    from polytag.models.backbones.base import Backbone

BACKBONES: Registry["Backbone"] = Registry(
    mlimages="polytag.models.backbones.mlimages_resnet:MlImagesResNet",
    standard="polytag.models.backbones.standard_resnet:StandardResNet",
    mobilenetv3="polytag.models.backbones.mobilenet:MobileNetV3",
    mobilenetv4="polytag.models.backbones.mobilenet:MobileNetV4",
    vit="polytag.models.backbones.vit:ViT",
    dinov2="polytag.models.backbones.dinov2:DINOv2",
    siglip="polytag.models.backbones.siglip:SigLIP",
    siglip_dinov2="polytag.models.backbones.siglip_dinov2:SigLIPWithDINOv2",
)
