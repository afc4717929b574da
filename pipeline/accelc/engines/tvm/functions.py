"""The functions of an epilogue, for any kind of device, from a few that each kind does in its own way."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce

from tvm import tirx

from .ops import CONSTANT, LOAD, TO_BF16, Channelwise, Epilogue, ReduceKind
from .tir import Expr, Writer, clamp, is_mask, lanes_of, like, splat

# Abramowitz and Stegun, formula 7.1.26: erfc to within 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)

Combine = Callable[[Expr, Expr], Expr]


class Maths(Writer, ABC):
    """All of these keep NaN."""

    @abstractmethod
    def clip(self, x: Expr, low: float, high: float) -> Expr: ...

    @abstractmethod
    def larger(self, first: Expr, second: Expr) -> Expr: ...

    @abstractmethod
    def smaller(self, first: Expr, second: Expr) -> Expr: ...

    @abstractmethod
    def is_nan(self, x: Expr) -> Expr: ...

    @abstractmethod
    def exp(self, x: Expr) -> Expr: ...

    def full_exp(self, x: Expr) -> Expr:
        """Right to the ends of the range of floats, where `exp` may be hasty."""
        return self.exp(x)

    @abstractmethod
    def log(self, x: Expr) -> Expr: ...

    @abstractmethod
    def quantise(self, x: Expr, zero: Expr | None = None) -> Expr:
        """Takes what is already divided by its scale."""

    def to_bf16(self, x: Expr) -> Expr:
        raise NotImplementedError

    def reduction(self, kind: ReduceKind) -> tuple[Combine, float]:
        """How it combines two values, and the value that changes nothing."""
        ways = {"sum": (operator.add, 0.0), "max": (self.larger, -math.inf), "min": (self.smaller, math.inf)}
        return ways[kind]

    def apply(self, epilogue: Epilogue, result: Expr, load: Callable[[int], Expr]) -> dict[int, Expr]:
        """Gives what is to be stored, by the position of its tensor. `load` reads the tensor at a position."""
        values = [self._bound(result)]
        for operation in epilogue.operations:
            if operation.function == LOAD:
                value = load(int(operation.attributes[0]))
            elif operation.function == CONSTANT:
                value = splat(operation.attributes[0], lanes_of(result))
            elif operation.function == TO_BF16:
                value = self.to_bf16(values[operation.operands[0]])
            else:
                operands = (values[number] for number in operation.operands)
                value = self.held(VECTOR_FUNCTIONS[operation.function](self, *operands, *operation.attributes))
            values.append(self._bound(value))
        further = enumerate(epilogue.further, epilogue.arity - len(epilogue.further))
        return {0: values[-1]} | {position: values[number] for position, number in further}

    def _bound(self, value: Expr) -> Expr:
        return value if is_mask(value) or isinstance(value, tirx.IntImm) else self.let(value)  # TVM cannot bind a mask


def counted(op: Channelwise, axis: int, start: Expr) -> Expr:
    """How many of a window's rows or columns count towards its mean."""
    window = op.window
    low, high = 0, window.image[1 + axis]
    if op.kind == "mean with padding":
        low, high = -window.before[axis], high + window.after[axis]
    return clamp(start + window.size[axis], low, high) - clamp(start, low, high)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def twice_artanh(code: Maths, small: Expr) -> Expr:
    small = code.let(small)
    return small * polynomial(code.let(small * small), [2 / odd for odd in range(1, 15, 2)])


def _softplus(code: Maths, x: Expr) -> Expr:
    tail = code.let(code.exp(tirx.abs(x) * -1.0))
    return code.clip(x, 0.0, math.inf) + twice_artanh(code, tail / (tail + 2.0))


def _elu(code: Maths, x: Expr, alpha: float) -> Expr:
    series = x * polynomial(x, [1 / math.factorial(k) for k in range(1, 6)])
    return tirx.Select(x < 0.0, tirx.Select(x > -0.1, series, code.exp(x) - 1.0) * alpha, x)


def _as_float(x: Expr) -> Expr:
    return tirx.Select(x, like(x, 1), like(x, 0)) if is_mask(x) else x


def _erfc(code: Maths, magnitude: Expr) -> Expr:
    t = code.let(1.0 / (magnitude * _ERFC_SCALE + 1.0))
    return code.let(polynomial(t, _ERFC_TERMS) * t * code.exp(magnitude * magnitude * -1.0))


def _odd(code: Maths, x: Expr, of_magnitude: Callable[[Expr], Expr], series: Sequence[float]) -> Expr:
    """An odd function. Near zero its series keeps the relative error small."""
    magnitude = code.let(tirx.abs(x))
    far = code.let(of_magnitude(magnitude))
    return tirx.Select(magnitude < 0.1, x * polynomial(code.let(x * x), series), tirx.Select(x < 0.0, far * -1.0, far))


def _erf(code: Maths, x: Expr) -> Expr:
    series = [2 / math.sqrt(math.pi) * term for term in (1, -1 / 3, 1 / 10)]
    return _odd(code, x, lambda magnitude: 1.0 - _erfc(code, magnitude), series)


def _tanh(code: Maths, x: Expr) -> Expr:
    return _odd(code, x, lambda magnitude: 1.0 - 2.0 / (code.exp(magnitude * 2.0) + 1.0), (1, -1 / 3, 2 / 15))


def _sigmoid(code: Maths, x: Expr) -> Expr:
    return 1.0 / (code.exp(x * -1.0) + 1.0)


def _gelu(code: Maths, x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return x * _sigmoid(code, (x * x * 0.044715 + 1.0) * x * (2 * math.sqrt(2 / math.pi)))
    tail = code.let(_erfc(code, code.let(tirx.abs(x) * math.sqrt(0.5))) * 0.5)
    return x * tirx.Select(x < 0.0, tail, 1.0 - tail)


def _dequantise(code: Maths, steps: Expr, scale: Expr, zero: Expr | None = None) -> Expr:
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
    "Clip": lambda code, x, low, high: code.clip(x, low, high),
    "DequantizeLinear": _dequantise,
    "Div": _pure(operator.truediv),
    "Elu": _elu,
    "Equal": _pure(tirx.EQ),
    "Erf": _erf,
    "Exp": lambda code, x: code.full_exp(x),
    "Floor": _pure(tirx.floor),
    "Gelu": _gelu,
    "Greater": _pure(operator.gt),
    "GreaterOrEqual": _pure(operator.ge),
    "HardSigmoid": lambda code, x, alpha, beta: code.clip(x * alpha + beta, 0.0, 1.0),
    "HardSwish": lambda code, x: x * code.clip(x * (1 / 6) + 0.5, 0.0, 1.0),
    "IsNaN": lambda code, x: code.is_nan(x),
    "LeakyRelu": _pure(_leaky),
    "Less": _pure(operator.lt),
    "LessOrEqual": _pure(operator.le),
    "Log": lambda code, x: code.log(x),
    "Max": lambda code, *terms: reduce(lambda total, term: code.held(code.larger(total, term)), terms),
    "Min": lambda code, *terms: reduce(lambda total, term: code.held(code.smaller(total, term)), terms),
    "Mish": lambda code, x: x * _tanh(code, code.let(_softplus(code, x))),
    "Mul": _pure(operator.mul),
    "Neg": lambda code, x: x * -1.0,
    "Not": _pure(tirx.Not),
    "Or": _pure(tirx.Or),
    "Pow": lambda code, x, exponent: math.prod([x] * (exponent - 1), start=x),
    "PRelu": _pure(_leaky),
    "QuantizeLinear": lambda code, *operands: code.quantise(*operands),
    "Reciprocal": lambda code, x: 1.0 / x,
    "Relu": lambda code, x: code.clip(x, 0.0, math.inf),
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Sqrt": _pure(tirx.sqrt),
    "Sub": _pure(operator.sub),
    "Sum": lambda code, *terms: reduce(operator.add, terms),
    "Tanh": _tanh,
    "Where": _pure(tirx.Select),
}
"""One for each of `ops.FUNCTIONS`. Each takes the code being written, its operands, and then its attributes."""
