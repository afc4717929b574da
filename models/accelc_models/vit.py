"""The base Vision Transformer with 16×16 patches, trained on ImageNet."""

import torch
from huggingface_hub import hf_hub_download
from transformers import ViTConfig, ViTForImageClassification

NAME = "google/vit-base-patch16-224"


def vit(pretrained: bool = True) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    if pretrained:
        model = ViTForImageClassification.from_pretrained(NAME)
        hf_hub_download(NAME, "preprocessor_config.json")  # says how to prepare an image
    else:
        model = ViTForImageClassification(ViTConfig(num_labels=1000))
    return model.eval(), {"pixel_values": torch.randn(1, 3, 224, 224)}
