"""Applies an epilogue to vectors of results. None of its functions calls the C library."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tvm import tirx

from ..ops import CONSTANT, LOAD, Access, Epilogue
from .code import Code, Expr, Pointer, bits_of, is_mask, lanes_of, offset_of, splat, typed

_SLOW = frozenset({"Elu", "Erf", "Exp", "Gelu", "Log", "Mish", "Sigmoid", "Softplus", "Tanh"})
"""Long chains of instructions, each of which waits for the one before."""
TOGETHER = 4

# Abramowitz and Stegun, formula 7.1.26: erfc to within 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
_ROUNDER = 1.5 * 2**23
"""Adding this rounds to an integer, which is then the low bits of the sum."""
_BITS_OF_ROOT_HALF = 0x3F3504F3


@dataclass(frozen=True)
class EpilogueRow:
    """Where one row starts in each of an epilogue's tensors."""

    epilogue: Epilogue
    code: Code
    starts: Sequence[Pointer]

    @classmethod
    def at(cls, code: Code, epilogue: Epilogue, row: Expr) -> "EpilogueRow":
        starts = [
            code.at(code.tensor(position, tensor.dtype) + offset_of(row, epilogue.shape[:-1], tensor.strides[:-1]))
            for position, tensor in enumerate(epilogue.tensors)
        ]
        return cls(epilogue, code, starts)

    @property
    def together(self) -> int:
        """How many vectors to finish at once, so that the processor has work while it waits for a slow function."""
        return TOGETHER if any(operation.function in _SLOW for operation in self.epilogue.operations) else 1

    def below(self, rows: Expr) -> "EpilogueRow":
        """Along the last axis of the rows."""
        pairs = zip(self.starts, self.epilogue.tensors, strict=True)
        return replace(self, starts=[start + rows * tensor.strides[-2] for start, tensor in pairs])

    def finish(self, result: Expr, column: Expr) -> None:
        """Takes a vector of results, and its first column."""
        epilogue, code, lanes = self.epilogue, self.code, lanes_of(result)
        values = [self._bound(result)]
        for operation in epilogue.operations:
            if operation.function == LOAD:
                position = int(operation.attributes[0])
                tensor = epilogue.tensors[position]
                value = load(self.starts[position] + column * tensor.strides[-1], lanes, tensor)
            elif operation.function == CONSTANT:
                value = splat(operation.attributes[0], lanes)
            else:
                operands = (values[number] for number in operation.operands)
                value = VECTOR_FUNCTIONS[operation.function](code, *operands, *operation.attributes)
            values.append(self._bound(value))
        self._store(0, values[-1], column)
        for position, number in enumerate(epilogue.further, epilogue.arity - len(epilogue.further)):
            self._store(position, values[number], column)

    def _bound(self, value: Expr) -> Expr:
        return value if is_mask(value) else self.code.let(value)  # TVM cannot bind a mask

    def _store(self, position: int, value: Expr, column: Expr) -> None:
        stride = self.epilogue.tensors[position].strides[-1]
        stored = value.astype(typed("uint8", lanes_of(value))) if is_mask(value) else value
        self.code.store(self.starts[position] + column * stride, stored, stride)


def load(pointer: Pointer, lanes: int, tensor: Access) -> Expr:
    """Neighbours along the tensor's last axis. Booleans come as a mask."""
    value = pointer.load(lanes, tensor.strides[-1])
    return value > tirx.const(0, "uint8") if tensor.dtype == "bool" else value


def _like(x: Expr, number: float) -> Expr:
    return splat(number, lanes_of(x))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = _like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def clip(x: Expr, low: float, high: float) -> Expr:
    """Keeps NaN, because TVM's `min` and `max` give their second operand when either is NaN."""
    x = x if low == -math.inf else tirx.max(_like(x, low), x)
    return x if high == math.inf else tirx.min(_like(x, high), x)


def larger(first: Expr, second: Expr) -> Expr:
    """NaN if either is."""
    return tirx.Select(tirx.isnan(first), first, tirx.max(first, second))


def smaller(first: Expr, second: Expr) -> Expr:
    return tirx.Select(tirx.isnan(first), first, tirx.min(first, second))


def exp(code: Code, x: Expr) -> Expr:
    """2^n · e^r for a small r. What would be subnormal is zero."""
    x = code.let(clip(x, -88.0, 89.0))
    rounded = code.let(x * math.log2(math.e) + _ROUNDER)
    n = code.let(rounded - _ROUNDER)
    r = code.let(n * -_LN2_LOW + (n * -_LN2_HIGH + x))
    power = tirx.reinterpret(x.ty, (bits_of(rounded) + 127) << 23)
    return _polynomial(r, [1 / math.factorial(k) for k in range(7)]) * power


def _log(code: Code, x: Expr) -> Expr:
    """x is 2^n · m with m between √½ and √2, and ln m = 2 artanh((m - 1) / (m + 1))."""
    is_subnormal = x < 2.0**-126
    bits = code.let(bits_of(tirx.Select(is_subnormal, x * 2.0**24, x)))
    n = code.let((bits - _BITS_OF_ROOT_HALF) >> 23)
    m = code.let(tirx.reinterpret(x.ty, bits - (n << 23)))
    exponent = n.astype(x.ty) - tirx.Select(is_subnormal, _like(x, 24), _like(x, 0))
    usual = exponent * math.log(2) + _twice_artanh(code, (m - 1.0) / (m + 1.0))
    special = tirx.Select(x < 0.0, _like(x, math.nan), tirx.Select(tirx.EQ(x, _like(x, 0)), _like(x, -math.inf), x))
    return tirx.Select(tirx.And(x > 0.0, x < _like(x, math.inf)), usual, special)


def _twice_artanh(code: Code, small: Expr) -> Expr:
    small = code.let(small)
    return small * _polynomial(code.let(small * small), [2 / odd for odd in range(1, 15, 2)])


def _softplus(code: Code, x: Expr) -> Expr:
    tail = code.let(exp(code, tirx.abs(x) * -1.0))
    return clip(x, 0.0, math.inf) + _twice_artanh(code, tail / (tail + 2.0))


def _elu(code: Code, x: Expr, alpha: float) -> Expr:
    series = x * _polynomial(x, [1 / math.factorial(k) for k in range(1, 6)])
    return tirx.Select(x < 0.0, tirx.Select(x > -0.1, series, exp(code, x) - 1.0) * alpha, x)


def _as_float(x: Expr) -> Expr:
    return tirx.Select(x, _like(x, 1), _like(x, 0)) if is_mask(x) else x


def _erfc(code: Code, magnitude: Expr) -> Expr:
    t = code.let(1.0 / (magnitude * _ERFC_SCALE + 1.0))
    return code.let(_polynomial(t, _ERFC_TERMS) * t * exp(code, magnitude * magnitude * -1.0))


def _odd(code: Code, x: Expr, of_magnitude: Callable[[Expr], Expr], series: Sequence[float]) -> Expr:
    """An odd function. Near zero its series keeps the relative error small."""
    magnitude = code.let(tirx.abs(x))
    far = code.let(of_magnitude(magnitude))
    return tirx.Select(magnitude < 0.1, x * _polynomial(code.let(x * x), series), tirx.Select(x < 0.0, far * -1.0, far))


def _erf(code: Code, x: Expr) -> Expr:
    series = [2 / math.sqrt(math.pi) * term for term in (1, -1 / 3, 1 / 10)]
    return _odd(code, x, lambda magnitude: 1.0 - _erfc(code, magnitude), series)


def _tanh(code: Code, x: Expr) -> Expr:
    return _odd(code, x, lambda magnitude: 1.0 - 2.0 / (exp(code, magnitude * 2.0) + 1.0), (1, -1 / 3, 2 / 15))


def _sigmoid(code: Code, x: Expr) -> Expr:
    return 1.0 / (exp(code, x * -1.0) + 1.0)


def _gelu(code: Code, x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return x * _sigmoid(code, (x * x * 0.044715 + 1.0) * x * (2 * math.sqrt(2 / math.pi)))
    tail = code.let(_erfc(code, code.let(tirx.abs(x) * math.sqrt(0.5))) * 0.5)
    return x * tirx.Select(x < 0.0, tail, 1.0 - tail)


def _quantise(code: Code, x: Expr, zero: Expr | None = None) -> Expr:
    """Takes what is already divided by its scale."""
    rounded = code.let(x + _ROUNDER)
    bits = bits_of(clip(rounded if zero is None else rounded + zero, _ROUNDER, _ROUNDER + 255))
    return bits.astype(typed("uint8", lanes_of(x)))


def _dequantise(code: Code, steps: Expr, scale: Expr, zero: Expr | None = None) -> Expr:
    x = steps.astype(scale.ty)
    return (x if zero is None else x - zero) * scale


def _leaky(x: Expr, slope: Expr) -> Expr:
    return tirx.Select(x < 0.0, x * slope, x)


def _pure(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda code, *arguments: function(*arguments)


VECTOR_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Abs": _pure(tirx.abs),
    "Add": _pure(operator.add),
    "And": _pure(tirx.And),
    "Cast": _pure(_as_float),
    "Clip": _pure(clip),
    "DequantizeLinear": _dequantise,
    "Div": _pure(operator.truediv),
    "Elu": _elu,
    "Equal": _pure(tirx.EQ),
    "Erf": _erf,
    "Exp": exp,
    "Gelu": _gelu,
    "Greater": _pure(operator.gt),
    "GreaterOrEqual": _pure(operator.ge),
    "HardSigmoid": lambda code, x, alpha, beta: clip(x * alpha + beta, 0.0, 1.0),
    "HardSwish": lambda code, x: x * clip(x * (1 / 6) + 0.5, 0.0, 1.0),
    "IsNaN": _pure(tirx.isnan),
    "LeakyRelu": _pure(_leaky),
    "Less": _pure(operator.lt),
    "LessOrEqual": _pure(operator.le),
    "Log": _log,
    "Max": lambda code, *terms: reduce(larger, terms),
    "Min": lambda code, *terms: reduce(smaller, terms),
    "Mish": lambda code, x: x * _tanh(code, code.let(_softplus(code, x))),
    "Mul": _pure(operator.mul),
    "Neg": lambda code, x: x * -1.0,
    "Not": _pure(tirx.Not),
    "Or": _pure(tirx.Or),
    "Pow": lambda code, x, exponent: math.prod([x] * (exponent - 1), start=x),
    "PRelu": _pure(_leaky),
    "QuantizeLinear": _quantise,
    "Reciprocal": lambda code, x: 1.0 / x,
    "Relu": lambda code, x: clip(x, 0.0, math.inf),
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Sqrt": _pure(tirx.sqrt),
    "Sub": _pure(operator.sub),
    "Sum": lambda code, *terms: reduce(operator.add, terms),
    "Tanh": _tanh,
    "Where": _pure(tirx.Select),
}
"""One for each of `ops.FUNCTIONS`. Each takes the code being written, its operands, and then its attributes."""
