"""A Wasserstein GAN with weight clipping (Arjovsky, Chintala and Bottou, 2017), for images of 32×32.

The critic and the generator train in turn, so each has a step of its own. Both steps hold both networks under the
same names, and give their own loss: compile them with `--loss model`.
"""

import torch
from torch import nn

NOISE = 100


def _generator(channels: int, width: int) -> nn.Sequential:
    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        upward = nn.ConvTranspose2d(inputs, outputs, 4, stride, padding=stride - 1, bias=False)
        return [upward, nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        nn.Unflatten(1, (NOISE, 1, 1)),
        *block(NOISE, 4 * width, 1),
        *block(4 * width, 2 * width, 2),
        *block(2 * width, width, 2),
        nn.ConvTranspose2d(width, channels, 4, 2, 1, bias=False),
        nn.Tanh(),
    )


def _critic(channels: int, width: int) -> nn.Sequential:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]

    return nn.Sequential(
        nn.Conv2d(channels, width, 4, 2, 1, bias=False),
        nn.LeakyReLU(0.2),
        *block(width, 2 * width),
        *block(2 * width, 4 * width),
        nn.Conv2d(4 * width, 1, 4, bias=False),
    )


class Wgan(nn.Module):
    def __init__(self, channels: int = 3, width: int = 32) -> None:
        super().__init__()
        self.generator = _generator(channels, width)
        self.critic = _critic(channels, width)


class CriticStep(Wgan):
    def __init__(self, channels: int = 3, width: int = 32) -> None:
        super().__init__(channels, width)
        self.generator.requires_grad_(False)

    def forward(self, real: torch.Tensor, noise: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.critic(self.generator(noise)).mean() - self.critic(real).mean()}


class GeneratorStep(Wgan):
    def __init__(self, channels: int = 3, width: int = 32) -> None:
        super().__init__(channels, width)
        self.critic.requires_grad_(False)

    def forward(self, noise: torch.Tensor) -> dict[str, torch.Tensor]:
        images = self.generator(noise)
        return {"loss": -self.critic(images).mean(), "images": images}


def critic_step() -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    torch.manual_seed(0)
    return CriticStep().eval(), (torch.rand(1, 3, 32, 32) * 2 - 1, torch.randn(1, NOISE))


def generator_step() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    return GeneratorStep().eval(), (torch.randn(1, NOISE),)
