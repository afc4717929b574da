"""DETR, an object detector on ResNet-50, trained on COCO."""

import torch
from huggingface_hub import hf_hub_download
from transformers import DetrConfig, DetrForObjectDetection

NAME = "facebook/detr-resnet-50"


def detr(pretrained: bool = True) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    if pretrained:
        model = DetrForObjectDetection.from_pretrained(NAME)
        hf_hub_download(NAME, "preprocessor_config.json")  # says how to prepare an image
    else:
        model = DetrForObjectDetection(DetrConfig(num_labels=91))
    return model.eval(), {"pixel_values": torch.randn(1, 3, 480, 640)}
