"""Operators whose results the exporter gives the wrong shape, or none."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .table import decomposes

aten = torch.ops.aten

decomposes(torch.ops.prims.view_of.default)(torch.clone)


@decomposes(aten.squeeze.dim)
def _squeeze(x: Tensor, dim: int) -> Tensor:
    """PyTorch leaves a longer axis alone, and ONNX fails."""
    return x.clone() if x.ndim and isinstance(x.shape[dim], int) and x.shape[dim] != 1 else NotImplemented


@decomposes(aten.arange.start, aten.arange.start_step)
def _arange(start: Any, end: Any, step: Any = 1, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """PyTorch counts the steps in float64, and ONNX in the result's type."""
    numbers, dtype = (start, end, step), dtype or torch.get_default_dtype()
    is_fixed = all(isinstance(number, int | float) for number in numbers)
    if not (is_fixed and dtype.is_floating_point and any(number % 1 for number in numbers)):
        return NotImplemented
    return (torch.arange(math.ceil((end - start) / step)).double() * step + start).to(dtype)


@decomposes(aten.resize.default)
def _resize(x: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    if not x.is_contiguous() or memory_format not in (None, torch.contiguous_format) or math.prod(size) > x.numel():
        raise NotImplementedError("it can only reshape or shorten a contiguous tensor")
    return x.flatten()[: math.prod(size)].view(size)


@decomposes(aten.copy.default)
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The exporter does not broadcast."""
    is_alike = statically_known_true(sym_eq(x.shape, source.shape))
    return NotImplemented if is_alike else source.to(x.dtype).expand(x.shape).clone()


@decomposes(aten.multilabel_margin_loss.default)
def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Any:
    if x.ndim == 2:
        return NotImplemented
    return aten.multilabel_margin_loss(x.reshape(1, -1), target.reshape(1, -1), reduction).reshape(())


def _each(operator: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The exporter makes a sequence, which only ONNX Runtime has."""
    return [operator(x) for x in tensors]


for _packet in (aten.atleast_1d, aten.atleast_2d, aten.atleast_3d):
    decomposes(_packet.Sequence)(partial(_each, _packet.default))
