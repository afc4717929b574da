"""Bessel's functions of orders zero and one: a polynomial near zero, and one in 1/x for the rest."""

import math

import torch
from torch import Tensor, special, where

from .arithmetic import sine_over
from .numerics import Function, fit, is_infinite, magnitude, on_floats, piecewise
from .table import decomposes

aten = torch.ops.aten

_FAR = 4.0
_FAR_FOR_K = 1.0


def _near(exact: Function, order: int, bound: float = _FAR) -> Function:
    """For a function that is even, or odd if its order is one."""
    even = fit(lambda square: exact(square.sqrt()) / square.sqrt() ** order, 0, bound**2, 8)
    return lambda x: even(x * x) * x if order else even(x * x)


def _far(exact: Function, bound: float = _FAR) -> Function:
    """For a function that falls off as one over the root."""
    settled = fit(lambda u: exact(1 / u) * u.rsqrt(), 0, 1 / bound, 12)
    return lambda x: settled(x.reciprocal()) * x.rsqrt()


def _logarithmic(exact: Function, regular: Function, factor: float, order: int, bound: float) -> Function:
    """A function of the second kind is a multiple of the first kind's times log x, and a smooth rest over xⁿ."""
    first = _near(regular, order, bound)
    rest = _near(lambda x: (exact(x) - factor * regular(x) * x.log()) * x**order, 0, bound)

    def near(x: Tensor) -> Tensor:
        logarithm = where(x == 0, 1, x).log() if order else x.log()
        return first(x) * logarithm * factor + (rest(x) / x.abs() if order else rest(x))

    return near


def _with_parity(function: Function, order: int) -> Function:
    def anywhere(x: Tensor) -> Tensor:
        y = function(magnitude(x) if order else x.abs())
        return where(x < 0, -y, y) if order else y

    return anywhere


def _register(function: Function, *operators: object) -> None:
    decomposes(*operators)(on_floats(function))


def _modified_first_kind(order: int, exact: Function, scaled: Function, plain: list[object], damped: object) -> None:
    near, far = _near(exact, order), _far(scaled)
    _register(_with_parity(lambda x: piecewise(x, _FAR, near, lambda x: far(x) * x.exp()), order), *plain)
    _register(_with_parity(lambda x: piecewise(x, _FAR, lambda x: near(x) * (-x).exp(), far), order), damped)


def _modified_second_kind(order: int, regular: Function, scaled: Function, plain: object, raised: object) -> None:
    near = _logarithmic(lambda x: scaled(x) * (-x).exp(), regular, 1 if order else -1, order, _FAR_FOR_K)
    far = _far(scaled, _FAR_FOR_K)
    _register(lambda x: piecewise(x, _FAR_FOR_K, near, lambda x: far(x) * (-x).exp()), plain)
    _register(lambda x: piecewise(x, _FAR_FOR_K, lambda x: near(x) * x.exp(), far), raised)


def _oscillating(order: int, j: Function, y: Function, first: object, second: object) -> None:
    """Far out, both are sums of a sine and a cosine, whose factors vary slowly."""
    along = _far(lambda x: j(x) * x.cos() + y(x) * x.sin())
    across = _far(lambda x: j(x) * x.sin() - y(x) * x.cos())
    near_j, near_y = _near(j, order), _logarithmic(y, j, 2 / math.pi, order, _FAR)

    def far_j(x: Tensor) -> Tensor:
        return along(x) * x.cos() + across(x) * x.sin()

    def far_y(x: Tensor) -> Tensor:
        return along(x) * x.sin() - across(x) * x.cos()

    _register(_with_parity(lambda x: piecewise(x, _FAR, near_j, far_j), order), first)
    _register(lambda x: piecewise(x, _FAR, near_y, far_y), second)


_modified_first_kind(
    0, special.i0, special.i0e, [aten.i0.default, aten.special_modified_bessel_i0.default], aten.special_i0e.default
)
_modified_first_kind(
    1, special.i1, special.i1e, [aten.special_i1.default, aten.special_modified_bessel_i1.default],
    aten.special_i1e.default,
)  # fmt: skip
_modified_second_kind(
    0, special.i0, special.scaled_modified_bessel_k0, aten.special_modified_bessel_k0.default,
    aten.special_scaled_modified_bessel_k0.default,
)  # fmt: skip
_modified_second_kind(
    1, special.i1, special.scaled_modified_bessel_k1, aten.special_modified_bessel_k1.default,
    aten.special_scaled_modified_bessel_k1.default,
)  # fmt: skip
_oscillating(0, special.bessel_j0, special.bessel_y0, aten.special_bessel_j0.default, aten.special_bessel_y0.default)
_oscillating(1, special.bessel_j1, special.bessel_y1, aten.special_bessel_j1.default, aten.special_bessel_y1.default)


@decomposes(aten.special_spherical_bessel_j0.default)
@on_floats
def _spherical(x: Tensor) -> Tensor:
    return where(is_infinite(x), 0, sine_over(x))
