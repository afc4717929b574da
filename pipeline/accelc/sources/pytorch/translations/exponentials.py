"""Exponentials and logarithms that neither overflow nor lose their digits near zero."""

import math

import torch
from torch import Tensor, where

from .numerics import is_infinite, on_floats, polynomial
from .table import decomposes

aten = torch.ops.aten


def _is_near_zero(x: Tensor) -> Tensor:
    """Where a series up to the sixth power is exact. Beyond, adding one costs only a few bits."""
    return x.abs() < 2 * math.pow(torch.finfo(x.dtype).eps, 1 / 6)


@decomposes(aten.log1p.default)
@on_floats
def log1p(x: Tensor) -> Tensor:
    """The usual correction by (1 + x) - 1 does not survive optimisers that join the two sums."""
    is_small = _is_near_zero(x)
    small = where(is_small, x, 0)
    ratio = small / (small + 2)
    return where(is_small, ratio * polynomial(ratio * ratio, (2, 2 / 3, 2 / 5)), (x + 1).log())


@decomposes(aten.expm1.default, aten.special_expm1.default)
@on_floats
def expm1(x: Tensor) -> Tensor:
    is_small = _is_near_zero(x)
    small = where(is_small, x, 0)
    return where(is_small, small * polynomial(small, [1 / math.factorial(k) for k in range(1, 7)]), x.exp() - 1)


@decomposes(aten.log_sigmoid.default)
@on_floats
def log_sigmoid(x: Tensor) -> Tensor:
    is_negative = x < 0
    return where(is_negative, x, 0) - log1p(where(is_negative, x, -x).exp())


def _larger_and_gap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    is_first = a >= b
    larger, smaller = where(is_first, a, b), where(is_first, b, a)
    return larger, where((a == b) & is_infinite(a), 0, smaller - larger)


@decomposes(aten.logaddexp.default)
@on_floats
def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    larger, gap = _larger_and_gap(a, b)
    return larger + log1p(gap.exp())


@decomposes(aten.logaddexp2.default)
@on_floats
def _logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    larger, gap = _larger_and_gap(a, b)
    return larger + log1p((gap * math.log(2)).exp()) / math.log(2)


@decomposes(aten.logit.default)
def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    if eps is None or eps < 0:
        return NotImplemented if eps is None else x.logit()
    return where(x < eps, eps, where(x > 1 - eps, 1 - eps, x)).logit()


@decomposes(aten.xlogy.Tensor, aten.special_xlogy.default)
@on_floats
def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * where((x == 0) & ((y <= 0) | (y == math.inf)), 1, y).log()


@decomposes(aten.special_xlog1py.default)
@on_floats
def _xlog1py(x: Tensor, y: Tensor) -> Tensor:
    return x * log1p(where((x == 0) & ((y <= -1) | (y == math.inf)), 0, y))
