"""Sizes that depend on a model's open axes, or on the number of threads.

Arithmetic keeps them in one form, so sizes that are equal by their making compare equal. Where a size is asked whether
it is zero or equal to another, the answer is no unless that always holds. Any other question whose answer varies is an
error, so no kernel is ever written for one size by accident. Cost models ask for the `usual` value instead.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, reduce
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from accelc.runtime.kernels.formulas import OPERATIONS, Condition, Formulas, Number, Step
from accelc.runtime.tensors import AxisRange

Dim: TypeAlias = Any
"""An `int` or a `Size`."""
Anything = TypeVar("Anything")


class OpenSizeError(TypeError):
    def __init__(self) -> None:
        super().__init__("it needs fixed sizes here, and an axis is dynamic")


@dataclass(frozen=True)
class OpenAxis:
    name: str
    range: AxisRange
    usual: int
    """The size that kernels are tuned for."""

    @property
    def bounds(self) -> tuple[float, float]:
        return max(1, self.range.min), self.range.max or math.inf

    @property
    def size(self) -> "Size":
        return Size({(self,): 1})


@dataclass(frozen=True)
class _Function:
    """What no polynomial can say: a quotient, or one of two sizes."""

    operation: str
    first: Dim
    second: Dim

    @cached_property
    def name(self) -> str:
        return f"{self.operation}({self.first!r},{self.second!r})"

    @cached_property
    def usual(self) -> int:
        return OPERATIONS[self.operation](usual(self.first), usual(self.second))

    @cached_property
    def bounds(self) -> tuple[float, float]:
        (low, high), (other_low, other_high) = bounds(self.first), bounds(self.second)
        if self.operation == "by adders":
            return min(low, other_low), max(high, other_high)
        if self.operation != "divide":
            extreme = min if self.operation == "least" else max
            return extreme(low, other_low), extreme(high, other_high)
        smallest = max(1, other_low)  # a divisor is a size
        return (low // other_high if low >= 0 else low), (high // smallest if 0 <= high < math.inf else max(high, 0))


_Atom = OpenAxis | _Function
_Term = tuple[_Atom, ...]
_variables: dict[tuple["Size", str], Any] = {}
SIZES_OF_VARIABLES: dict[Any, "Size"] = {}
"""In TIR, a size is a variable, whose value each call is given."""


class Size:
    """A polynomial with whole coefficients. Arithmetic gives an `int` where nothing varies."""

    def __init__(self, terms: dict[_Term, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda item: [atom.name for atom in item[0]]))
        self._hash = hash(tuple(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Size) and self._hash == other._hash and self.terms == other.terms)

    def __repr__(self) -> str:
        return "+".join("*".join([str(count), *(atom.name for atom in term)]) for term, count in self.terms.items())

    def __str__(self) -> str:
        """As it stands in the key of a kernel."""
        return f"~{self.usual}"

    @cached_property
    def usual(self) -> int:
        return sum(count * math.prod(atom.usual for atom in term) for term, count in self.terms.items())

    @cached_property
    def bounds(self) -> tuple[float, float]:
        ranges = [reduce(_times, (atom.bounds for atom in term), bounds(n)) for term, n in self.terms.items()]
        return sum(low for low, _ in ranges), sum(high for _, high in ranges)

    def variable(self, dtype: str) -> Any:
        from tvm import tirx

        if (self, dtype) not in _variables:
            _variables[self, dtype] = tirx.Var("size", dtype)
            SIZES_OF_VARIABLES[_variables[self, dtype]] = self
        return _variables[self, dtype]

    def __add__(self, other: Any) -> Any:
        if not _is_dim(other):
            return NotImplemented if isinstance(other, np.ndarray) else other + self.variable(str(other.ty.dtype))
        return _sum([*self.terms.items(), *_terms(other)])

    def __mul__(self, other: Any) -> Any:
        if not _is_dim(other):
            return NotImplemented if isinstance(other, np.ndarray) else other * self.variable(str(other.ty.dtype))
        return _sum((own + term, n * count) for own, n in self.terms.items() for term, count in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_dim(other) else self.variable(str(other.ty.dtype)) - other

    def __rsub__(self, other: Any) -> Any:
        return -self + other if _is_dim(other) else other - self.variable(str(other.ty.dtype))

    def __floordiv__(self, other: Dim) -> Dim:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _quotient(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __divmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __lt__(self, other: Dim) -> bool:
        low, high = bounds(self - other)
        return high < 0 if high < 0 or low >= 0 else self.__index__()

    def __gt__(self, other: Dim) -> bool:
        return bool(-self < -other)

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __ge__(self, other: Dim) -> bool:
        return not self < other

    def __index__(self, *_: object) -> NoReturn:
        raise OpenSizeError

    __float__ = __truediv__ = __rtruediv__ = __index__


THREADS = OpenAxis("(threads)", AxisRange(), 1).size
SPARE_ADDERS = Size({(_Function("by adders", 1, 0),): 1})
"""One on a processor that has them, and otherwise zero."""


def is_open(*sizes: Dim) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def usual(item: Anything) -> Anything:
    """With the usual value in the place of each size: of a size, or of tuples and dataclasses that hold them."""
    given: Any = item
    if isinstance(given, Size):
        given = given.usual
    elif isinstance(given, tuple):
        given = tuple(map(usual, given))
    elif is_dataclass(given) and not isinstance(given, type):
        own = {each.name: getattr(given, each.name) for each in fields(given) if each.compare}
        changed = {
            name: fixed for name, value in own.items() if (fixed := usual(value)) is not value and fixed != value
        }
        given = replace(given, **changed) if changed else given
    return given  # type: ignore[no-any-return]


def bounds(size: Dim) -> tuple[float, float]:
    return size.bounds if isinstance(size, Size) else (size, size)


def smaller(first: Dim, second: Dim) -> Dim:
    low, high = bounds(first - second)
    return first if high <= 0 else second if low >= 0 else _atom("least", first, second)


def larger(first: Dim, second: Dim) -> Dim:
    low, high = bounds(first - second)
    return second if high <= 0 else first if low >= 0 else _atom("most", first, second)


def _atom(operation: str, *operands: Dim) -> Size:
    return Size({(_Function(operation, *(operands if operation == "divide" else sorted(operands, key=repr))),): 1})


def _is_dim(item: object) -> bool:
    return isinstance(item, int | np.integer | Size)


def _terms(size: Dim) -> Iterable[tuple[_Term, int]]:
    return size.terms.items() if isinstance(size, Size) else [((), int(size))]


def _sum(terms: Iterable[tuple[_Term, int]]) -> Dim:
    counts: Counter[_Term] = Counter()
    for term, count in terms:
        counts[tuple(sorted(term, key=lambda atom: atom.name))] += count
    kept = {term: count for term, count in counts.items() if count}
    return Size(kept) if any(kept) else kept.get((), 0)


def _times(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    products = [one * other if one and other else 0 for one in first for other in second]
    return min(products), max(products)


def _quotient(dividend: Dim, divisor: Dim) -> Dim:
    whole, rest = _long_division(dividend, divisor) if is_open(divisor) else _by_number(dividend, int(divisor))
    if rest == 0:
        return whole
    if is_open(divisor):
        return _atom("divide", dividend, divisor)
    if divisor < 0:
        return -dividend // -divisor
    low, high = bounds(rest)
    if -math.inf < low and high < math.inf and low // divisor == high // divisor:
        return whole + int(low // divisor)
    common = math.gcd(divisor, *(count for term, count in _terms(rest) if term))
    rest, divisor = _by_number(rest, common)[0], divisor // common
    for term, count in _terms(rest):  # (x // a + y) // b is (x + a y) // (a b)
        inner = term[0] if len(term) == count == 1 else None
        if isinstance(inner, _Function) and inner.operation == "divide" and not is_open(inner.second):
            return whole + (inner.first + inner.second * (rest - Size({term: 1}))) // (inner.second * divisor)
    return whole + _atom("divide", rest, divisor)


def _by_number(dividend: Dim, divisor: int) -> tuple[Dim, Dim]:
    """What divides term by term, and what is left."""
    whole = _sum((term, count // divisor) for term, count in _terms(dividend) if not term or count % divisor == 0)
    return whole, dividend - whole * divisor


def _long_division(dividend: Dim, divisor: Size) -> tuple[Dim, Dim]:
    def leading(size: Dim) -> tuple[_Term, int]:
        return max(_terms(size), key=lambda item: (len(item[0]), [atom.name for atom in item[0]]))

    whole, (factors, coefficient) = 0, leading(divisor)
    while is_open(dividend):
        term, count = leading(dividend)
        if count % coefficient or Counter(factors) - Counter(term):
            break
        part = _sum([(tuple((Counter(term) - Counter(factors)).elements()), count // coefficient)])
        whole, dividend = whole + part, dividend - part * divisor
    return whole, dividend


def size_of(expression: Any, variables: Mapping[str, Dim]) -> Dim:
    """Of an expression in TIR, whose variables are known by name."""
    if (kind := type(expression).__name__) in _FROM_TIR:
        return _FROM_TIR[kind](size_of(expression.a, variables), size_of(expression.b, variables))
    if kind == "Cast":
        return size_of(expression.value, variables)
    if kind != "IntImm" and getattr(expression, "name", None) not in variables:
        raise OpenSizeError
    return int(expression) if kind == "IntImm" else variables[expression.name]


_FROM_TIR: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add,
    "FloorDiv": operator.floordiv,
    "Max": larger,
    "Min": smaller,
    "Mul": operator.mul,
    "Sub": operator.sub,
}


def axes_in(*sizes: Dim) -> Iterator[OpenAxis]:
    for atom in (atom for size in sizes for term, _ in _terms(size) for atom in term):
        yield from [atom] if isinstance(atom, OpenAxis) else axes_in(atom.first, atom.second)


class FormulaWriter:
    """Turns sizes into the numbers of a stored program."""

    def __init__(self, axes: Iterable[OpenAxis]) -> None:
        self.axes = [axis for axis in dict.fromkeys(axes) if axis.size != THREADS]
        self._numbers = {size: ~place for place, size in enumerate([THREADS, *(axis.size for axis in self.axes)])}
        self._steps: dict[Step, Number] = {}

    def __call__(self, size: Dim) -> Number:
        if not is_open(size):
            return int(size) if size >= 0 else self._step("subtract", 0, -size)
        if size not in self._numbers:
            total = 0
            for term, count in sorted(size.terms.items(), key=lambda item: item[1] < 0):
                factors = [*map(self._of_atom, term), *[abs(count)] * (abs(count) != 1 or not term)]
                product = reduce(lambda left, right: self._step("multiply", left, right), factors)
                total = (
                    self._step("add" if count > 0 else "subtract", total, product) if total or count < 0 else product
                )
            self._numbers[size] = total
        return self._numbers[size]

    def formulas(self, conditions: Iterable[tuple[Dim, str]] = ()) -> Formulas:
        """Each condition is a size that must be zero, with the operator that needs it."""
        needed = tuple(Condition(self(zero), operator) for zero, operator in conditions)
        names, ranges = (
            [axis.name for axis in self.axes],
            [AxisRange(max(1, a.range.min), a.range.max) for a in self.axes],
        )
        return Formulas(tuple(names), tuple(ranges), tuple(self._steps), needed)

    def _of_atom(self, atom: _Atom) -> Number:
        if isinstance(atom, OpenAxis):
            return self._numbers[atom.size]
        return self._step(atom.operation, self(atom.first), self(atom.second))

    def _step(self, operation: str, first: Number, second: Number) -> Number:
        return self._steps.setdefault(Step(operation, first, second), ~(1 + len(self.axes) + len(self._steps)))


def evaluated(sizes: Iterable[Dim], threads: int = 1) -> list[int]:
    """For so many threads, and the usual sizes of the axes."""
    writer = FormulaWriter(axes_in(*(sizes := list(sizes))))
    numbers = list(map(writer, sizes))
    return list(map(writer.formulas().for_sizes({axis.name: axis.usual for axis in writer.axes}, threads), numbers))
