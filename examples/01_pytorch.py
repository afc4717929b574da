"""Compiles a PyTorch model, loads the artifact, and compares its output with PyTorch's."""

import numpy as np
import torch
from torch import nn

import accelc


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(16, 10)

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"scores": self.head(self.features(image))}


torch.manual_seed(0)
model = Classifier().eval()

# The example input fixes the shapes. The default budget of 60 s leaves time to search accelc's own kernels too.
artifact = accelc.compile(model, torch.randn(1, 3, 32, 32), target="cpu", out="artifacts/classifier", budget="1s")

# Inputs are named after the arguments of `forward`, and outputs after the keys that it returns.
image = torch.randn(1, 3, 32, 32)
with accelc.load(artifact) as session:
    scores = session.run({"image": image.numpy()})["scores"]
    print(f"{session.engine} on {session.device} gives class {scores.argmax()}.")

difference = np.abs(scores - model(image)["scores"].detach().numpy()).max()
print(f"The largest difference from PyTorch is {difference:.1e}.")
