"""The models that come with accelc."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Builtin:
    name: str
    framework: str
    description: str
    weights: Literal["pretrained", "seeded"]
    builder: str
    """The function in `accelc_models`. Where the weights are pretrained, it takes `pretrained=False` too."""
    aliases: tuple[str, ...] = ()
    extra: str | None = None
    """The pip extra that it needs."""
    modules: tuple[str, ...] = ()
    """What else it needs, that an installation may lack."""


BUILTINS = (
    Builtin(
        "resnet", "PyTorch", "ResNet-50 for ImageNet, 224×224", "pretrained", "resnet:resnet50", ("resnet50",),
        modules=("timm",),
    ),
    Builtin(
        "resnet18", "PyTorch", "ResNet-18 for ImageNet, 224×224", "pretrained", "resnet18:resnet18", modules=("timm",)
    ),
    Builtin("mobilenet", "PyTorch", "MobileNetV2, 224×224", "seeded", "mobilenet:mobilenet", modules=("torchvision",)),
    Builtin("mlp", "PyTorch", "Dense network, 100 → 2500 → 2500 → 250 → 10", "seeded", "mlp:mlp"),
    Builtin("wgan", "PyTorch", "A WGAN critic's loss, 32×32", "seeded", "wgan:critic_step", ("wgan-critic",)),
    Builtin("wgan-generator", "PyTorch", "The same WGAN's generator and its loss", "seeded", "wgan:generator_step"),
    Builtin(
        "distilbert", "PyTorch", "DistilBERT for SST-2 sentiment, 128 tokens", "pretrained", "distilbert:distilbert",
        extra="transformers",
    ),
    Builtin("vit", "PyTorch", "ViT-B/16 for ImageNet, 224×224", "pretrained", "vit:vit", extra="transformers"),
    Builtin("detr", "PyTorch", "DETR ResNet-50 for COCO, 480×640", "pretrained", "detr:detr", extra="transformers"),
    Builtin("keras-mlp", "Keras", "The dense network in Keras", "seeded", "keras_mlp:keras_mlp", extra="tensorflow"),
    Builtin(
        "keras-resnet", "Keras", "ResNet-50 in Keras, 224×224, channels last", "seeded", "keras_resnet:keras_resnet",
        extra="tensorflow",
    ),
)  # fmt: skip


def find_builtin(name: str) -> Builtin | None:
    wanted = name.lower().replace("_", "-")
    return next((builtin for builtin in BUILTINS if wanted in (builtin.name, *builtin.aliases)), None)
