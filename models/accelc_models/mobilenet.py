"""MobileNetV2, with seeded weights."""

import torch
import torchvision
from torch import nn


def mobilenet() -> tuple[nn.Module, tuple[torch.Tensor]]:
    model = torchvision.models.mobilenet_v2()
    torch.manual_seed(0)
    # With its usual initial weights the signal dies away, and every input gives the same output.
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    for block in model.features[1:-1]:
        nn.init.constant_(block.conv[-1].weight, 0.7)  # no ReLU follows, so no gain is needed
    return model.eval(), (torch.randn(1, 3, 224, 224),)
