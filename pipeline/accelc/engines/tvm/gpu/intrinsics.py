"""TIR's mathematical functions, from the few that every GPU gets right.

Radeon code has no library, and WGSL promises little: `sin` only from -π to π, and `pow` only for positive bases.
"""

import math
from collections.abc import Callable
from functools import reduce

from tvm import tirx

from ..functions import VECTOR_FUNCTIONS, polynomial, twice_artanh
from ..tir import Expr, bits_of, splat
from .code import INFINITY, MAGNITUDE, Code, choose

_FRACTION_BITS = 23
_TURNS_IN_A_RADIAN = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
"""1/2π in words, of which the first is before the point."""
_BITS_OF_EXACT_POWERS = 6
_SPARE_BITS = 7
"""Above a mantissa, in a positive word."""


def _is_finite(x: Expr) -> Expr:
    """By its bits, since a shader's compiler may take every number to be."""
    return bits_of(x) & MAGNITUDE < INFINITY


def _select(code: Code, condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    return code.let(tirx.Select(condition, splat(chosen), splat(otherwise)))


def _signed(code: Code, magnitude: Expr, like: Expr) -> Expr:
    return _select(code, bits_of(like) < 0, magnitude * -1.0, magnitude)


def _parts(code: Code, x: Expr) -> tuple[Expr, Expr]:
    """Its magnitude is the first times two to the power of the second less 150."""
    bits = code.let(bits_of(x) & MAGNITUDE)
    exponent = code.let(tirx.max(bits >> _FRACTION_BITS, 1))
    return code.let(bits - (exponent - 1 << _FRACTION_BITS)), exponent


def _sine_and_cosine(code: Code, x: Expr) -> tuple[Expr, Expr]:
    """Whole turns are dropped in integers, which is exact for any angle and which no compiler may reorder."""
    mantissa, exponent = _parts(code, x)
    skipped = code.let(tirx.max(exponent - 150 + 32, 0))

    def word(number: int) -> Expr:
        first, *rest = (tirx.IntImm("uint32", bits) for bits in _TURNS_IN_A_RADIAN[number : number + 5])
        return code.let(
            reduce(lambda low, each: tirx.Select(skipped >= 32 * each[0], each[1], low), enumerate(rest, 1), first)
        )

    one, half, shift = tirx.IntImm("uint32", 1), tirx.IntImm("uint32", 16), code.let((skipped & 31).astype("uint32"))
    words, factor = list(map(word, range(3))), code.let(mantissa.astype("uint32"))
    high, low = (code.let(words[n] << shift | words[n + 1] >> one >> 31 - shift) for n in range(2))
    upper, lower = factor >> half, factor & 0xFFFF
    carried = upper * (low >> half) + (upper * (low & 0xFFFF) >> half) + (lower * (low >> half) >> half)
    turn = code.let(factor * high + carried + (1 << 29))  # in units of 2⁻³², and an eighth ahead
    is_small = tirx.abs(x) < math.pi / 4
    quarter = code.let(choose(is_small, 0, (turn >> 30).astype("int32")))
    angle = ((turn & (1 << 30) - 1).astype("int32") - (1 << 29)).astype("float32") * (math.tau / 2**32)
    angle = _select(code, is_small, tirx.abs(x), _select(code, _is_finite(x), angle, math.nan))
    square = code.let(angle * angle)
    even, odd = (polynomial(square, [(-1) ** n / math.factorial(2 * n + k) for n in range(6)]) for k in range(2))
    sine, cosine = code.let(odd * angle), code.let(even)

    def turned(quarters: Expr) -> Expr:
        value = _select(code, quarters & 1 > 0, cosine, sine)
        return _select(code, quarters & 2 > 0, value * -1.0, value)

    return _signed(code, turned(quarter), x), turned(quarter + 1)


def _tan(code: Code, x: Expr) -> Expr:
    sine, cosine = _sine_and_cosine(code, x)
    return sine / cosine


def _angle(code: Code, up: Expr, across: Expr) -> Expr:
    """Of a point that has no negative coordinate."""
    up, across = code.let(up), code.let(across)
    is_steep = up > across
    slope = _select(code, is_steep, across / up, up / across)  # Direct3D's FXC fails to swap magnitudes
    is_far = slope > math.tan(math.pi / 8)
    near = _select(code, is_far, (slope - 1.0) / (slope + 1.0), slope)
    series = code.let(near * polynomial(code.let(near * near), [(-1) ** n / (2 * n + 1) for n in range(9)]))
    angle = _select(code, is_far, series + math.pi / 4, series)
    return _select(code, is_steep, math.pi / 2 - angle, angle)


def _other_side(code: Code, x: Expr) -> Expr:
    return _select(code, tirx.abs(x) > 1.0, math.nan, tirx.sqrt((1.0 - x) * (1.0 + x)))


def _acos(code: Code, x: Expr) -> Expr:
    angle = _angle(code, _other_side(code, x), tirx.abs(x))
    return _select(code, x < 0.0, math.pi - angle, angle)


def _log1p(code: Code, x: Expr) -> Expr:
    x = code.let(x)
    return _select(code, tirx.abs(x) < 0.5, twice_artanh(code, x / (x + 2.0)), code.log(x + 1.0))


def _cosh(code: Code, x: Expr, sign: float = 1.0) -> Expr:
    """Halves in the exponent, so as not to overflow before the result does."""
    return code.exp(tirx.abs(x) - math.log(2)) + code.exp(tirx.abs(x) * -1.0) * (0.5 * sign)


def _sinh(code: Code, x: Expr) -> Expr:
    series = x * polynomial(code.let(x * x), [1 / math.factorial(odd) for odd in range(1, 13, 2)])
    return _select(code, tirx.abs(x) < 1.0, series, _signed(code, code.let(_cosh(code, x, -1.0)), x))


def _area(code: Code, x: Expr, beyond_one: Expr) -> Expr:
    """The logarithm of x + √(x² ± 1), whose square is not formed where it could overflow."""
    return _select(code, x > 1e4, code.log(x) + math.log(2), _log1p(code, beyond_one))


def _asinh(code: Code, x: Expr) -> Expr:
    return _signed(code, _area(code, tirx.abs(x), tirx.abs(x) + x * x / (tirx.sqrt(x * x + 1.0) + 1.0)), x)


def _acosh(code: Code, x: Expr) -> Expr:
    return _select(code, x < 1.0, math.nan, _area(code, x, x - 1.0 + tirx.sqrt((x - 1.0) * (x + 1.0))))


def _atanh(code: Code, x: Expr) -> Expr:
    return (_log1p(code, x) - _log1p(code, x * -1.0)) * 0.5


def _pow(code: Code, x: Expr, y: Expr) -> Expr:
    """Small whole exponents are multiplied out, so that powers of integers are exact."""
    is_whole, count = tirx.EQ(tirx.floor(y), y), code.let(tirx.min(tirx.abs(y), 2.0**24).astype("int32"))
    product, square = splat(1.0), code.let(tirx.abs(x))
    for bit in range(_BITS_OF_EXACT_POWERS):
        product, square = _select(code, count & 1 << bit > 0, product * square, product), code.let(square * square)
    general = _select(code, tirx.EQ(tirx.abs(x), splat(1.0)), 1.0, code.exp(y * _log(code, tirx.abs(x))))
    is_exact = tirx.And(is_whole, count < 1 << _BITS_OF_EXACT_POWERS)
    magnitude = _select(code, is_exact, _select(code, y < 0.0, 1.0 / product, product), general)
    power = _select(code, tirx.And(is_whole, count & 1 > 0), _signed(code, magnitude, x), magnitude)
    return _select(code, tirx.all(x < 0.0, _is_finite(x), tirx.Not(is_whole)), math.nan, power)


def _log(code: Code, x: Expr) -> Expr:
    """A GPU's logarithm has a large relative error near 1, as in the powers of Adam's decay rates."""
    return _select(code, tirx.abs(x - 1.0) < 0.5, twice_artanh(code, (x - 1.0) / (x + 1.0)), code.log(x))


def fmod(code: Code, x: Expr, y: Expr) -> Expr:
    """Exact, by long division of the mantissas."""
    (dividend, high), (divisor, low) = _parts(code, x), _parts(code, y)
    divisor = code.let(tirx.max(divisor, 1))
    rest = code.variable(tirx.truncmod(dividend, divisor))
    for step in code.loop(code.let(tirx.truncdiv(high - low + _SPARE_BITS - 1, _SPARE_BITS))):
        shift = tirx.min(high - low - step * _SPARE_BITS, _SPARE_BITS)
        code.assign(rest, tirx.truncmod(rest.load() << shift, divisor))
    scale = tirx.reinterpret("float32", low << _FRACTION_BITS)
    magnitude = code.let(rest.load().astype("float32") * 2.0**-_FRACTION_BITS * scale)
    is_undefined = tirx.any(tirx.Not(_is_finite(x)), code.is_nan(y), tirx.EQ(y, splat(0.0)))
    return _select(
        code, is_undefined, math.nan, _select(code, tirx.abs(x) < tirx.abs(y), x, _signed(code, magnitude, x))
    )


INTRINSICS: dict[str, Callable[..., Expr]] = {
    "acos": _acos,
    "acosh": _acosh,
    "asin": lambda code, x: _signed(code, _angle(code, tirx.abs(x), _other_side(code, x)), x),
    "asinh": _asinh,
    "atan": lambda code, x: _signed(code, _angle(code, tirx.abs(x), splat(1.0)), x),
    "atanh": _atanh,
    "ceil": lambda code, x: tirx.ceil(x),
    "cos": lambda code, x: _sine_and_cosine(code, x)[1],
    "cosh": _cosh,
    "floor": lambda code, x: tirx.floor(x),
    "fmod": fmod,
    "isnan": Code.is_nan,
    "log": _log,
    "nearbyint": lambda code, x: tirx.nearbyint(x),
    "pow": _pow,
    "round": lambda code, x: tirx.nearbyint(x),
    "rsqrt": lambda code, x: 1.0 / tirx.sqrt(x),
    "sin": lambda code, x: _sine_and_cosine(code, x)[0],
    "sinh": _sinh,
    "tan": _tan,
    "trunc": lambda code, x: tirx.trunc(x),
    "fabs": VECTOR_FUNCTIONS["Abs"],
    **{name: VECTOR_FUNCTIONS[name.title()] for name in ("erf", "exp", "sigmoid", "sqrt", "tanh")},
}
"""By their names in TIR. Each takes the code being written, and floats that are cheap to read again."""
