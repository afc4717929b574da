"""The dense network of a much-quoted GPU benchmark: 7,132,760 parameters."""

import torch
from torch import nn


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(100, 2500), nn.ReLU(),
            nn.Linear(2500, 2500), nn.ReLU(),
            nn.Linear(2500, 250), nn.ReLU(),
            nn.Linear(250, 10),
        )  # fmt: skip

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.layers(x)
        return logits


def mlp() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    return Mlp().eval(), (torch.randn(1, 100),)
