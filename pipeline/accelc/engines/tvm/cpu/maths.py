"""Functions of vectors. None of them calls the C library."""

import math

from tvm import tirx

from ..functions import Maths, polynomial, twice_artanh
from ..tir import Expr, bits_of, lanes_of, like, typed
from .bf16 import rounded as rounded_to_bf16

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
ROUNDER = 1.5 * 2**23
"""Adding this rounds to an integer, which is then the low bits of the sum."""
_EXPONENT_BIAS = 127
_POWER_OF_TWO = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151264, 0.00132647291)
"""Of all polynomials of its degree that start with 1, the nearest between -1/2 and 1/2. It is within 1e-7."""
_BITS_OF_ROOT_HALF = 0x3F3504F3


class VectorMaths(Maths):
    def clip(self, x: Expr, low: float, high: float) -> Expr:
        """TVM's `min` and `max` give their second operand when either is NaN."""
        x = x if low == -math.inf else tirx.max(like(x, low), x)
        return x if high == math.inf else tirx.min(like(x, high), x)

    def larger(self, first: Expr, second: Expr) -> Expr:
        return tirx.Select(tirx.isnan(first), first, tirx.max(first, second))

    def smaller(self, first: Expr, second: Expr) -> Expr:
        return tirx.Select(tirx.isnan(first), first, tirx.min(first, second))

    def is_nan(self, x: Expr) -> Expr:
        return tirx.isnan(x)

    def exp(self, x: Expr) -> Expr:
        """2^n · 2^r, for the nearest whole n. Its relative error grows with x, to 5e-6. Subnormals are zero."""
        x = self.let(self.clip(x * math.log2(math.e), -_EXPONENT_BIAS, _EXPONENT_BIAS + 1))
        rounded = self.let(x + (ROUNDER + _EXPONENT_BIAS))
        r = self.let(x - (rounded - (ROUNDER + _EXPONENT_BIAS)))
        return polynomial(r, _POWER_OF_TWO) * tirx.reinterpret(x.ty, bits_of(rounded) << 23)

    def _exact_exp(self, x: Expr) -> Expr:
        """2^n · e^r for a small r."""
        x = self.let(self.clip(x, -88.0, 89.0))
        rounded = self.let(x * math.log2(math.e) + ROUNDER)
        n = self.let(rounded - ROUNDER)
        r = self.let(n * -_LN2_LOW + (n * -_LN2_HIGH + x))
        power = tirx.reinterpret(x.ty, (bits_of(rounded) + _EXPONENT_BIAS) << 23)
        return polynomial(r, [1 / math.factorial(k) for k in range(7)]) * power

    def full_exp(self, x: Expr) -> Expr:
        def by_range(low: float, usual: float, high: float) -> Expr:
            return tirx.Select(x < -80.0, like(x, low), tirx.Select(x > 80.0, like(x, high), like(x, usual)))

        return self._exact_exp(self.held(x - by_range(-32, 0, 32))) * by_range(math.exp(-32), 1, math.exp(32))

    def log(self, x: Expr) -> Expr:
        """x is 2^n · m with m between √½ and √2, and ln m = 2 artanh((m - 1) / (m + 1))."""
        is_subnormal = x < 2.0**-126
        bits = self.let(bits_of(tirx.Select(is_subnormal, x * 2.0**24, x)))
        n = self.let((bits - _BITS_OF_ROOT_HALF) >> 23)
        m = self.let(tirx.reinterpret(x.ty, bits - (n << 23)))
        exponent = n.astype(x.ty) - tirx.Select(is_subnormal, like(x, 24), like(x, 0))
        usual = exponent * math.log(2) + twice_artanh(self, (m - 1.0) / (m + 1.0))
        special = tirx.Select(x < 0.0, like(x, math.nan), tirx.Select(tirx.EQ(x, like(x, 0)), like(x, -math.inf), x))
        return tirx.Select(tirx.And(x > 0.0, x < like(x, math.inf)), usual, special)

    def to_bf16(self, x: Expr) -> Expr:
        return rounded_to_bf16(self, x)

    def quantise(self, x: Expr, zero: Expr | None = None) -> Expr:
        rounded = self.let(x + ROUNDER)
        bits = bits_of(self.clip(rounded if zero is None else rounded + zero, ROUNDER, ROUNDER + 255))
        return bits.astype(typed("uint8", lanes_of(x)))
