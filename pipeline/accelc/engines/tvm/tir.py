"""The means by which templates write TIR, TVM's low-level language, for any kind of device.

A `for` over `Writer.loop` or its like runs its body once, in Python, to write the body of a loop in TIR. A `for` over a
`range` writes its body that many times, unrolled.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

from tvm import tirx

from .shapes import Dims, coalesce

Expr = Any
"""A TIR expression, or a Python number where the value is known."""


@dataclass(frozen=True)
class Variable:
    """A value that changes, and that the compiler keeps in a register."""

    buffer: Any

    def load(self) -> Expr:
        return tirx.BufferLoad(self.buffer, [0])


class Writer:
    """The statements of one function, in the making."""

    INDEX: ClassVar[str]
    """The type of its counters."""

    def __init__(self) -> None:
        self._statements: list[Any] = []

    def emit(self, statement: Any) -> None:
        self._statements.append(statement)

    def variable(self, initial: Expr) -> Variable:
        variable = Variable(tirx.decl_buffer((1,), initial.ty, "variable", scope="local", layout=None))
        self.emit(tirx.AllocBuffer(variable.buffer))
        self.assign(variable, initial)
        return variable

    def assign(self, variable: Variable, value: Expr) -> None:
        self.emit(tirx.BufferStore(variable.buffer, value, [0]))

    def let(self, value: Expr) -> Expr:
        """Computes a value here, once."""
        if isinstance(value, int | tirx.IntImm):
            return value if isinstance(value, bool) else int(value)
        name = tirx.Var("value", value.ty)
        self.emit(tirx.Bind(name, value))
        return name

    def held(self, value: Expr) -> Expr:
        """Computes a value once, and hides it from TVM's analysis.

        That copies whatever is bound by `let` into each use, which for a chain of values takes exponential time.
        """
        if not is_mask(value):
            return self.variable(value).load()
        one, zero = (splat(tirx.IntImm("int32", number), lanes_of(value)) for number in (1, 0))
        return self.held(tirx.Select(value, one, zero)) > zero

    def loop(self, count: Expr, start: Expr = 0) -> Iterator[Expr]:
        if isinstance(count, int) and count <= 1:
            yield from [start] * count
            return
        counter = tirx.Var("i", self.INDEX)
        with self._nested() as body:
            yield counter + start
        extent = tirx.IntImm(self.INDEX, count) if isinstance(count, int) else count
        self.emit(tirx.For(counter, tirx.IntImm(self.INDEX, 0), extent, tirx.ForKind.SERIAL, sequence(body)))

    def walk(self, shape: Dims, *strides: Dims) -> Iterator[list[Expr]]:
        """Loops over each axis of `shape`. Gives the offset by each of `strides`."""
        if not shape:
            yield [0] * len(strides)
            return
        for place in self.loop(shape[0]):
            for offsets in self.walk(shape[1:], *(steps[1:] for steps in strides)):
                yield [place * steps[0] + offset for steps, offset in zip(strides, offsets, strict=True)]

    def when(self, condition: Expr) -> Iterator[None]:
        if isinstance(condition, bool):
            yield from [None] * condition
            return
        with self._nested() as body:
            yield
        self.emit(tirx.IfThenElse(condition, sequence(body), None))

    @contextmanager
    def _nested(self) -> Iterator[list[Any]]:
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer


def sequence(statements: Sequence[Any]) -> Any:
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0] if statements else tirx.Evaluate(0)


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def is_mask(value: Expr) -> bool:
    return "bool" in str(value.ty)


def splat(value: Expr, lanes: int = 1) -> Expr:
    scalar = tirx.FloatImm("float32", value) if isinstance(value, int | float) else value
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def like(x: Expr, number: float) -> Expr:
    return splat(number, lanes_of(x))


def typed(name: str, lanes: int) -> str:
    return f"{name}x{lanes}" if lanes > 1 else name


def bits_of(floats: Expr) -> Expr:
    return tirx.reinterpret(typed("int32", lanes_of(floats)), floats)


def divide(value: Expr, size: int) -> tuple[Expr, Expr]:
    """`divmod` of what is not negative."""
    if isinstance(value, int) or size == 1:
        return (value, 0) if size == 1 else divmod(value, size)
    if str(value.ty.dtype) == "int32" and size.bit_count() == 1:  # a shader's compiler would allow for a sign
        return value >> size.bit_length() - 1, value & size - 1
    return tirx.truncdiv(value, size), tirx.truncmod(value, size)


def least(first: Expr, second: Expr) -> Expr:
    return min(first, second) if isinstance(first, int) and isinstance(second, int) else tirx.min(first, second)


def clamp(value: Expr, low: int, high: int) -> Expr:
    return max(low, min(value, high)) if isinstance(value, int) else tirx.max(tirx.min(value, high), low)


def within(index: Expr, size: int) -> Expr:
    return 0 <= index < size if isinstance(index, int) else tirx.And(index >= 0, index < size)


def all_of(*conditions: Expr) -> Expr:
    unknown = [condition for condition in conditions if not isinstance(condition, bool)]
    holds = all(condition for condition in conditions if isinstance(condition, bool))
    return tirx.all(*unknown) if holds and unknown else holds


def unravel(index: Expr, shape: Dims) -> list[Expr]:
    places = [divide(index, prod(shape[axis + 1 :]))[0] for axis in range(len(shape))]
    return [
        divide(place, size)[1] if axis else place for axis, (place, size) in enumerate(zip(places, shape, strict=True))
    ]


def offset_of(index: Expr, shape: Dims, strides: Dims) -> Expr:
    """Where the element with a flat index lies."""
    shape, strides = coalesce(shape, strides)
    return sum(place * stride for place, stride in zip(unravel(index, shape), strides, strict=True) if stride)
