"""Layers that differ between training and inference, where the exporter knows only one of the two."""

from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from .table import decomposes

aten = torch.ops.aten


@decomposes(aten._native_batch_norm_legit_functional.default)
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, training: bool, *rest: float) -> Any:
    """The exporter uses the running statistics even when it is asked for the batch's."""
    if not training:
        return NotImplemented
    return decomposition_table[aten._native_batch_norm_legit_functional.default](
        x, weight, bias, mean, variance, training, *rest
    )


@decomposes(aten.rrelu.default)
def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None) -> Any:
    return NotImplemented if training else torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
