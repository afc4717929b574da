"""Makes a model with random weights one whose outputs depend on its inputs, so that checking it proves something."""

import math
from contextlib import ExitStack
from functools import partial

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from accelc.sources.layouts import Layout
from accelc.sources.pytorch.model import TorchModel
from accelc.sources.samples import run_sample, varied_inputs


def enliven(model: TorchModel) -> None:
    """Initialisers made for training switch branches off, and untrained batch norm lets signals die away."""
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.module.named_parameters():
            if weight.is_floating_point() and weight.numel() and weight.abs().max() < 1e-3:
                is_gain = weight.squeeze().ndim == 1 and not name.endswith(("bias", "token"))
                weight.uniform_(*((0.2, 0.4) if is_gain else (-0.03, 0.03)), generator=random)
    layout = Layout(model.inputs)
    with ExitStack() as hooks:
        variances: dict[_BatchNorm, float] = {}
        for part in model.module.modules():
            if isinstance(part, _BatchNorm) and part.running_var is not None:
                hooks.enter_context(part.register_forward_pre_hook(partial(_measure, variances)))
        with model.running() as run:
            run_sample(run, layout, varied_inputs(layout, 0, {}))
    for part, variance in variances.items():  # again, since `running` has put the statistics back
        _set_variance(part, variance)


def _measure(variances: dict[_BatchNorm, float], part: _BatchNorm, given: tuple[torch.Tensor, ...]) -> None:
    # One power of two for the whole layer: it is the same on every CPU, and unlike true statistics it does not make
    # an untrained network amplify rounding errors.
    variances[part] = 2.0 ** round(math.log2(max(float(given[0].square().mean()), 1e-4)))
    _set_variance(part, variances[part])


def _set_variance(part: _BatchNorm, variance: float) -> None:
    if part.running_var is not None:
        part.running_var.fill_(variance)
