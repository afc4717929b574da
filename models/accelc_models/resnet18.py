"""ResNet-18, trained on ImageNet."""

import timm
import torch


def resnet18(pretrained: bool = True) -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    model = timm.create_model("resnet18.a1_in1k", pretrained=pretrained)
    return model.eval(), (torch.randn(1, 3, 224, 224),)
