"""DETR, an object detector on ResNet-50, trained on COCO."""

import torch
from transformers import DetrConfig, DetrForObjectDetection

NAME = "facebook/detr-resnet-50"


def detr(pretrained: bool = True) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    if pretrained:
        model = DetrForObjectDetection.from_pretrained(NAME)
    else:
        model = DetrForObjectDetection(DetrConfig(num_labels=91))
    return model.eval(), {"pixel_values": torch.randn(1, 3, 480, 640)}
