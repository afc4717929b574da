"""The means by which templates write TIR, TVM's low-level language, for any kind of device.

A `for` over `Writer.loop` or its like runs its body once, in Python, to write the body of a loop in TIR. A `for` over a
`range` writes its body that many times, unrolled.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import tvm
import tvm_ffi
from tvm import tirx

from .shapes import Axes, Dims, coalesce
from .sizes import SIZES_OF_VARIABLES, Dim, Size, bounds, larger, smaller

Expr = Any
"""A TIR expression; or a Python number where the value is known, or a `Size` where each call is told it."""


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
        if isinstance(value, Size):
            return value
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
        self.emit(
            tirx.For(
                counter, tirx.IntImm(self.INDEX, 0), as_integer(count, self.INDEX), tirx.ForKind.SERIAL, sequence(body)
            )
        )

    def walk(self, shape: Dims, *strides: Dims) -> Iterator[list[Expr]]:
        """Loops over each axis of `shape`. Gives the offset by each of `strides`."""
        if not shape:
            yield [0] * len(strides)
            return
        for place in self.loop(shape[0]):
            for offsets in self.walk(shape[1:], *(steps[1:] for steps in strides)):
                yield [place * steps[0] + offset for steps, offset in zip(strides, offsets, strict=True)]

    def floating(self, size: Dim) -> Expr:
        return size.variable(self.INDEX).astype("float32") if isinstance(size, Size) else float(size)

    def below(self, first: Expr, second: Expr) -> Expr:
        """`<`, also for sizes whose order varies from call to call."""
        if isinstance(first, int | Size) and isinstance(second, int | Size):
            low, high = bounds(first - second)
            if high < 0 or low >= 0:
                return bool(high < 0)
        return as_integer(first, self.INDEX) < as_integer(second, self.INDEX)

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


def as_integer(value: Expr, dtype: str) -> Expr:
    return (
        tirx.IntImm(dtype, value)
        if isinstance(value, int)
        else value.variable(dtype)
        if isinstance(value, Size)
        else value
    )


def sizes_in(tree: Any) -> dict[Any, Size]:
    """Those that a piece of TIR reads, by their variables."""
    found: list[Any] = []
    tvm_ffi.structural_walk(tree, (tvm.ir.Var, found.append))
    return {variable: SIZES_OF_VARIABLES[variable] for variable in found if variable in SIZES_OF_VARIABLES}


def shape_variables(buffers: Sequence[Any]) -> list[Any]:
    """Those in the shapes of a function that comes from Relax."""
    return list(dict.fromkeys(size for buffer in buffers for size in buffer.shape if isinstance(size, tvm.ir.Var)))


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


def _are_known(*values: Expr) -> bool:
    return all(isinstance(value, int | Size) for value in values)


def _alike(*values: Expr) -> list[Expr]:
    """In the type of the one that is TIR already."""
    dtype = next((str(value.ty.dtype) for value in values if not _are_known(value)), "int64")
    return [as_integer(value, dtype) for value in values]


def divide(value: Expr, size: Expr) -> tuple[Expr, Expr]:
    """`divmod` of what is not negative."""
    if isinstance(size, int) and size == 1:
        return value, 0
    if _are_known(value, size):
        return (0, 0) if value == 0 else (value // size, value % size)
    if isinstance(size, int) and str(value.ty.dtype) == "int32" and size.bit_count() == 1:
        return value >> size.bit_length() - 1, value & size - 1  # a shader's compiler would allow for a sign
    return tirx.truncdiv(*_alike(value, size)), tirx.truncmod(*_alike(value, size))


def least(first: Expr, second: Expr) -> Expr:
    return smaller(first, second) if _are_known(first, second) else tirx.min(*_alike(first, second))


def most(first: Expr, second: Expr) -> Expr:
    return larger(first, second) if _are_known(first, second) else tirx.max(*_alike(first, second))


def clamp(value: Expr, low: Dim, high: Dim) -> Expr:
    return most(least(value, high), low)


def within(index: Expr, size: Dim) -> Expr:
    if isinstance(index, int) and isinstance(size, int):
        return 0 <= index < size
    index, size = _alike(index, size)
    return tirx.And(index >= 0, index < size)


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


def offset_in(axes: Axes, index: Expr) -> Expr:
    return offset_of(index, axes.shape, axes.strides)
