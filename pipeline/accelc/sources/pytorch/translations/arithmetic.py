"""Signs, angles, remainders and the parts of a float, with PyTorch's results for zeros, infinities and NaN."""

import math
from functools import partial

import torch
from torch import Tensor, where

from .numerics import as_tensor, fit, is_infinite, on_floats, piecewise, polynomial
from .table import decomposes

aten = torch.ops.aten

_atan_over_slope = fit(lambda square: square.sqrt().atan() / square.sqrt(), 0, 1, 8)


@decomposes(aten.signbit.default)
def _signbit(x: Tensor) -> Tensor:
    """Opset 20 cannot read bits, so a NaN counts as positive."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else NotImplemented


@decomposes(aten.copysign.Tensor, aten.copysign.Scalar)
@on_floats
def _copysign(x: Tensor, sign: Tensor) -> Tensor:
    return x.abs() * where(_signbit(sign), -1, 1).to(x.dtype)


@decomposes(aten.heaviside.default)
def _heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return where(x == 0, at_zero, (x > 0).to(x.dtype))


@decomposes(aten.sign.default, aten.sgn.default)
def _sign(x: Tensor) -> Tensor:
    """That of a NaN is zero, where ONNX's is NaN."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


def _or_else(a: Tensor, b: Tensor) -> Tensor:
    return where(a.isnan(), b, a) if a.is_floating_point() else a


decomposes(aten.fmax.default)(lambda a, b: _or_else(a, b).maximum(_or_else(b, a)))
decomposes(aten.fmin.default)(lambda a, b: _or_else(a, b).minimum(_or_else(b, a)))


@decomposes(aten.hypot.default)
@on_floats
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    is_first = a.abs() >= b.abs()
    larger, smaller = where(is_first, a, b), where(is_first, b, a)
    ratio = smaller / where(larger == 0, 1, larger)
    return where(is_infinite(a) | is_infinite(b), math.inf, larger.abs() * (ratio * ratio + 1).sqrt())


@decomposes(aten.atan2.default)
@on_floats
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    across, up = _copysign(1.0, x), _copysign(1.0, y)
    are_infinite, is_steep = is_infinite(x) & is_infinite(y), y.abs() > x.abs()
    smaller = where(are_infinite, up, where(is_steep, x, y))
    larger = where(are_infinite, across, where(is_steep, y, x))
    slope = smaller / where(larger == 0, math.inf, larger)
    angle = slope * _atan_over_slope(slope * slope)
    return where(is_steep, up * (math.pi / 2) - angle, where(across < 0, angle + up * math.pi, angle))


@decomposes(aten.angle.default)
def _angle(x: Tensor) -> Tensor:
    if x.is_complex():
        parts = torch.view_as_real(x)
        return _atan2(parts[..., 1], parts[..., 0])
    return where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi) if x.is_floating_point() else (x < 0) * math.pi


def sine_over(x: Tensor) -> Tensor:
    """Near zero the quotient's gradient is the difference of two huge terms."""
    series = partial(polynomial, coefficients=(1, -1 / 6, 1 / 120))
    return piecewise(x.abs(), 0.05, lambda x: series(x * x), lambda x: x.sin() / x)


@decomposes(aten.sinc.default, aten.special_sinc.default)
@on_floats
def _sinc(x: Tensor) -> Tensor:
    return sine_over(x * math.pi)


def _is_exact_divisor(divisor: Tensor | float) -> bool:
    """The exporter's formulas round the quotient, which a power of two leaves exact."""
    return isinstance(divisor, int | float) and math.frexp(divisor)[0] == 0.5


def _truncated_rest(x: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """Also says where the quotient that it leaves has been rounded up."""
    rest = x.fmod(divisor)
    return rest, (rest != 0) & ((rest < 0) ^ (divisor < 0))


@decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(x: Tensor | float, divisor: Tensor | float) -> Tensor:
    dtype = torch.result_type(x, divisor)
    if not dtype.is_floating_point or _is_exact_divisor(divisor):
        return NotImplemented
    rest, is_opposed = _truncated_rest(as_tensor(x, dtype), divisor := as_tensor(divisor, dtype))
    return where(is_opposed, rest + divisor, rest)


@decomposes(aten.floor_divide.default)
def _floor_divide(x: Tensor | float, divisor: Tensor | float) -> Tensor:
    dtype = torch.result_type(x, divisor)
    if not dtype.is_floating_point or _is_exact_divisor(divisor):
        return NotImplemented
    rest, is_opposed = _truncated_rest(x := as_tensor(x, dtype), divisor := as_tensor(divisor, dtype))
    return where(divisor == 0, x / divisor, ((x - rest) / divisor).round() - is_opposed.to(dtype))


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(x: Tensor, divisor: Tensor | float, *, rounding_mode: str | None) -> Tensor:
    """The exporter divides integers in float32, which holds them only up to 2 ** 24."""
    if rounding_mode is None:
        return NotImplemented
    if torch.result_type(x, divisor).is_floating_point:
        return _floor_divide(x, divisor) if rounding_mode == "floor" else NotImplemented
    return torch.floor_divide(x if rounding_mode == "floor" else x - x.fmod(divisor), divisor)


# The exporter gives the operands of these other names no common type.
decomposes(aten.divide.Tensor, aten.divide.Scalar, aten.true_divide.Tensor, aten.true_divide.Scalar)(torch.div)
decomposes(aten.multiply.Tensor, aten.multiply.Scalar)(torch.mul)
decomposes(aten.subtract.Tensor)(torch.sub)


def _times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    """In two steps, since the power itself may be beyond the range."""
    half = (exponent * 0.5).floor()
    return x * half.exp2() * (exponent - half).exp2()


@decomposes(aten.frexp.Tensor)
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    is_ordinary = (x != 0) & (x.abs() < math.inf)
    ordinary = where(is_ordinary, x, 0.5)
    guess = ordinary.abs().log2().round()
    exponent = guess + (_times_power_of_two(ordinary, -guess).abs() >= 1).to(x.dtype)
    return where(is_ordinary, _times_power_of_two(ordinary, -exponent), x), exponent.to(torch.int32)


@decomposes(aten.nextafter.default)
def _nextafter(x: Tensor, towards: Tensor) -> Tensor:
    x, towards = (each.to(torch.result_type(x, towards)) for each in (x, towards))
    limits, direction = torch.finfo(x.dtype), (towards - x).sign()
    fraction, exponent = _frexp(x)
    spacing = _times_power_of_two(where(fraction * direction == -0.5, 0.25, 0.5) * limits.eps, exponent.to(x.dtype))
    spacing = where(x.abs() <= limits.tiny, limits.tiny * limits.eps, spacing)
    beside = where(is_infinite(x), direction * -limits.max, x + direction * spacing)
    return where((x == towards) | towards.isnan(), towards, beside)
