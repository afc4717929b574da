"""Networks that the speed figures use beside the built-in ones, with seeded weights: `benchmarks/networks.py:unet`."""

from itertools import pairwise

import torch
import torchvision
from torch import nn


def vgg11():
    return _seeded(torchvision.models.vgg11()), (torch.randn(1, 3, 224, 224),)


def unet():
    return _seeded(UNet()), (torch.randn(1, 3, 256, 256),)


class UNet(nn.Module):
    """Four levels down and four up, with padded convolutions and batch norm, as is usual today."""

    def __init__(self, widths=(32, 64, 128, 256, 512), classes=1):
        super().__init__()
        pairs = list(pairwise(widths))
        self.first = _two_convolutions(3, widths[0])
        self.down = nn.ModuleList(_two_convolutions(narrow, wide) for narrow, wide in pairs)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, stride=2) for narrow, wide in pairs[::-1])
        self.up = nn.ModuleList(_two_convolutions(wide, narrow) for narrow, wide in pairs[::-1])
        self.last = nn.Conv2d(widths[0], classes, 1)

    def forward(self, image):
        x, skipped = self.first(image), []
        for level in self.down:
            skipped.append(x)
            x = level(nn.functional.max_pool2d(x, 2))
        for grow, level in zip(self.grow, self.up, strict=True):
            x = level(torch.cat([grow(x), skipped.pop()], dim=1))
        return self.last(x)


def _two_convolutions(channels, filters):
    return nn.Sequential(
        nn.Conv2d(channels, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters), nn.ReLU(),
        nn.Conv2d(filters, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters), nn.ReLU(),
    )  # fmt: skip


def _seeded(model):
    """With weights that keep the signal's size from layer to layer, so that the outputs depend on the inputs."""
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return model.eval()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cells, self.head = kind(128, 256, num_layers=2, batch_first=True), nn.Linear(256, 10)

    def forward(self, x):
        return self.head(self.cells(x)[0][:, -1])


def lstm():
    return Recurrent(nn.LSTM), torch.randn(1, 50, 128)


def gru():
    return Recurrent(nn.GRU), torch.randn(1, 50, 128)


def rnn():
    return Recurrent(nn.RNN), torch.randn(1, 50, 128)


def densenet121():
    return _classifier(torchvision.models.densenet121)


def resnext50():
    return _classifier(torchvision.models.resnext50_32x4d)


def mobilenet_v2():
    return _classifier(torchvision.models.mobilenet_v2)


def efficientnet_b0():
    return _classifier(torchvision.models.efficientnet_b0)


def _classifier(make):
    """Its batch norms have seen a few images, as a trained model's have."""
    torch.manual_seed(0)
    model = make()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model.eval(), (torch.randn(1, 3, 224, 224),)


def bert512():
    from transformers import AutoModel

    model = AutoModel.from_pretrained("google-bert/bert-base-uncased", add_pooling_layer=False)
    return _Encoder(model).eval(), (torch.randint(1000, 30000, (1, 512)),)


class _Encoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return self.model(input_ids).last_hidden_state
