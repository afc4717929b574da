"""The error function's relatives, which keep their digits far out in the tails."""

import math

import torch
from torch import Tensor, special, where

from .exponentials import log1p
from .numerics import fit, magnitude, on_floats, piecewise
from .table import decomposes

aten = torch.ops.aten

_CENTRE = 5.0
"""Of -log(1 - erf²), which is near the square of the argument."""


def _inverse_over_erf(depth: Tensor) -> Tensor:
    erf = (-(-depth).expm1()).sqrt()
    return special.ndtri((-depth).exp() / (2 + 2 * erf)) / (erf * -math.sqrt(2))


_scaled_tail = fit(lambda u: special.erfcx(2 / u - 2) / u, 0, 1, 12)
_inverse_in_centre = fit(_inverse_over_erf, 0, _CENTRE, 10)
_inverse_in_tail = fit(lambda u: _inverse_over_erf(u**-2) * u, 700**-0.5, _CENTRE**-0.5, 12)


def _erfcx_above_zero(x: Tensor) -> Tensor:
    u = (x * 0.5 + 1).reciprocal()
    return u * _scaled_tail(u)


@decomposes(aten.special_erfcx.default)
@on_floats
def _erfcx(x: Tensor) -> Tensor:
    tail, below = _erfcx_above_zero(magnitude(x)), where(x < 0, x, 0)
    return where(x < 0, (below * below).exp() * 2 - tail, tail)


@decomposes(aten.erfc.default, aten.special_erfc.default)
@on_floats
def _erfc(x: Tensor) -> Tensor:
    tail = _erfcx_above_zero(magnitude(x)) * (-(x * x)).exp()
    return where(x < 0, 2 - tail, tail)


@decomposes(aten.special_log_ndtr.default)
@on_floats
def _log_ndtr(x: Tensor) -> Tensor:
    scaled, exponent = _erfcx_above_zero(magnitude(x) * math.sqrt(0.5)) * 0.5, x * -0.5 * x
    return where(x < 0, scaled.log() + exponent, log1p(-scaled * exponent.exp()))


def _inverse(erf: Tensor, one_less_its_square: Tensor) -> Tensor:
    depth = -one_less_its_square.log()
    ratio = piecewise(depth, _CENTRE, _inverse_in_centre, lambda far: _inverse_in_tail(far.rsqrt()) * far.sqrt())
    return erf * ratio


@decomposes(aten.erfinv.default)
@on_floats
def _erfinv(x: Tensor) -> Tensor:
    return _inverse(x, (1 - x) * (1 + x))


@decomposes(aten.special_ndtri.default)
@on_floats
def _ndtri(p: Tensor) -> Tensor:
    return _inverse(p * 2 - 1, p * (1 - p) * 4) * math.sqrt(2)
