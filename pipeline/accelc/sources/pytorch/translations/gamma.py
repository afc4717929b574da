"""The logarithm of the gamma function and its derivatives."""

import math
from functools import partial

import torch
from torch import Tensor, where

from .numerics import fit, is_infinite, on_floats, piecewise, polynomial
from .table import decomposes

aten = torch.ops.aten

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)
"""B₂, B₄ and so on, of which all the asymptotic series are made."""
_SHIFT = 8
"""From where those series are exact in float32."""
_MOST_DERIVATIVES = 30
"""The factorial of a higher order is beyond float32."""

_lgamma_between_roots = fit(lambda x: x.lgamma() / ((x - 1) * (x - 2)), 1, 4, 13)


def _stirling(x: Tensor) -> Tensor:
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    inverse = x.reciprocal()
    rest = inverse * polynomial(inverse * inverse, terms) + (math.log(2 * math.pi) - 1) / 2
    return (x - 0.5) * (x.log() - 1) + rest


def _lgamma_below_four(x: Tensor) -> Tensor:
    is_raised = x < 1
    first, second = where(is_raised, x, x - 1), where(is_raised, x - 1, x - 2)
    return first * second * _lgamma_between_roots(first + 1) - where(is_raised, x, 1).log()


def _angle_past_pole(x: Tensor) -> Tensor:
    """πx less whole half turns, taken off before rounding can blur them. For x ≥ 0 it is harmless."""
    return where(x < 0, x - x.round(), 0.25) * math.pi


@decomposes(aten.lgamma.default)
@on_floats
def _lgamma(x: Tensor) -> Tensor:
    direct = piecewise(where(x < 0, 1 - x, x), 4, _lgamma_below_four, _stirling)
    reflected = math.log(math.pi) - _angle_past_pole(x).sin().abs().log() - direct
    return where(is_infinite(x) | ((x <= 0) & (x == x.floor())), math.inf, where(x < 0, reflected, direct))


def _steps_from(x: Tensor) -> Tensor:
    return x.unsqueeze(-1) + torch.arange(_SHIFT, dtype=x.dtype)


@decomposes(aten.digamma.default)
@on_floats
def _digamma(x: Tensor) -> Tensor:
    positive = where(x < 0, 1 - x, x)
    inverse = (positive + _SHIFT).reciprocal()
    series = polynomial(inverse * inverse, [0, *(number / (2 * k) for k, number in enumerate(_BERNOULLI, 1))])
    direct = (positive + _SHIFT).log() - inverse * 0.5 - series - _steps_from(positive).reciprocal().sum(-1)
    angle = _angle_past_pole(x)
    reflected = where(x == x.floor(), math.nan, direct - angle.cos() / angle.sin() * math.pi)
    return where(x < 0, reflected, where(x == 0, -x.reciprocal(), direct))


def _zeta(s: int, q: Tensor) -> Tensor:
    """Hurwitz's, above zero: the first terms, and the rest by the formula of Euler and Maclaurin."""
    terms = [b * math.perm(s + 2 * k - 2, 2 * k - 1) / math.factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    inverse = (q + _SHIFT).reciprocal()
    rest = inverse.pow(s - 1) * (polynomial(inverse * inverse, [1 / (s - 1), *terms]) + inverse * 0.5)
    return _steps_from(q).reciprocal().pow(s).sum(-1) + rest


def _trigamma(x: Tensor) -> Tensor:
    direct, sine = _zeta(2, where(x < 0, 1 - x, x)), (where(x < 0, x, 0.5) * math.pi).sin()
    return where(x < 0, (math.pi / sine).square() - direct, direct)


def _higher_derivative(order: int, x: Tensor) -> Tensor:
    """Below zero, zeta's terms are those of a sum over all integers, less those that lie before x."""
    s, below = order + 1, where(x < 0, x, -0.5)
    starts = torch.stack([where(x < 0, 1 - x, x), below - below.floor(), below.ceil() - below])
    direct, after, before = _zeta(s, starts).unbind()
    zeta = where((x <= 0) & (x == x.floor()), math.inf, where(x < 0, after + (before - direct) * (-1) ** s, direct))
    return where(x == math.inf, math.nan, zeta * float((-1) ** s * math.factorial(order)))


@decomposes(aten.polygamma.default)
def _polygamma(order: int, x: Tensor) -> Tensor:
    if order > _MOST_DERIVATIVES:
        raise NotImplementedError(f"it takes orders up to {_MOST_DERIVATIVES}")
    return on_floats({0: _digamma, 1: _trigamma}.get(order) or partial(_higher_derivative, order))(x)
