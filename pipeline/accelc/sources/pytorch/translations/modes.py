"""Layers that differ between training and inference, where the exporter knows only one of the two."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import core
from torch import Tensor
from torch._decomp import decomposition_table

from .table import decomposes, translates

aten = torch.ops.aten


@decomposes(aten._native_batch_norm_legit_functional.default)
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, training: bool, *rest: float) -> Any:
    """The exporter uses the running statistics even when it is asked for the batch's."""
    if not training:
        results = aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, *rest)
        return *results, mean.clone(), variance.clone()
    return decomposition_table[aten._native_batch_norm_legit_functional.default](
        x, weight, bias, mean, variance, training, *rest
    )


@translates(aten._native_batch_norm_legit_no_training.default)
def _frozen_batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float) -> Any:
    """It saves no statistics for a backward pass."""
    y, *_ = core.aten__native_batch_norm_no_training(x, weight, bias, mean, variance, momentum, eps)
    nothing: Any = ir.tensor([], x.dtype)
    return y, *(op.Constant(value=nothing) for _ in range(2))


@decomposes(aten.rrelu.default)
def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None) -> Any:
    return NotImplemented if training else torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
