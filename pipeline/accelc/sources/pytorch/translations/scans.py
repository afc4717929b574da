"""Running products, extremes and sums of exponentials, in as many steps as the length has bits."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, where

from .exponentials import logaddexp
from .numerics import fixed, positions
from .table import decomposes

aten = torch.ops.aten
Tensors = tuple[Tensor, ...]


def _scan(combine: Callable[..., Tensors], dim: int, *tensors: Tensor) -> Tensors:
    """`combine` takes the tensors at an earlier place, and then those at a later one."""
    length = fixed(tensors[0].shape[dim]) if tensors[0].ndim else 1
    for reach in (1 << bit for bit in range(max(length - 1, 0).bit_length())):
        joined = combine(*(x.narrow(dim, start, length - reach) for start in (0, reach) for x in tensors))
        tensors = tuple(torch.cat([x.narrow(dim, 0, reach), y], dim) for x, y in zip(tensors, joined, strict=True))
    return tuple(x.clone() for x in tensors)


@decomposes(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return _scan(lambda a, b: (a * b,), dim, x.to(dtype))[0]


@decomposes(aten.logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """One shift for the whole axis would lose every term that comes before a much larger one."""
    if x.ndim and isinstance(length := x.shape[dim], torch.SymInt):
        places = torch.arange(length)
        terms = where(places <= places[:, None], x.movedim(dim, -1)[..., None, :], -math.inf)
        return terms.logsumexp(-1).movedim(-1, dim)
    return _scan(lambda a, b: (logaddexp(a, b),), dim, x)[0]


def _running_extreme(beats: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensors:
    def combine(earlier: Tensor, earlier_place: Tensor, later: Tensor, later_place: Tensor) -> Tensors:
        is_later = beats(later, earlier) | later.isnan() if x.is_floating_point() else beats(later, earlier)
        return where(is_later, later, earlier), where(is_later, later_place, earlier_place)

    return _scan(combine, dim, x, positions(x, dim).expand_as(x))


decomposes(aten.cummax.default)(partial(_running_extreme, torch.ge))
decomposes(aten.cummin.default)(partial(_running_extreme, torch.le))
