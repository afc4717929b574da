"""The numbers of a program that depend on the sizes of its inputs, or on the processor."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..devices import has_spare_adders
from ..errors import InputError
from ..tensors import Array, AxisRange, Signature, TensorSpec

Number = int
"""Itself if it is not negative. Otherwise it stands for value `~number`: the threads, the axes, then each step's."""

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda dividend, divisor: dividend // (divisor or 1),  # a condition then fails
    "least": min,
    "most": max,
    "by adders": lambda with_spare, without: with_spare if has_spare_adders() else without,
}


@dataclass(frozen=True)
class Step:
    operation: str
    first: Number
    second: Number


@dataclass(frozen=True)
class Condition:
    """What an operator needs of the sizes, such as an image no smaller than its window."""

    zero: Number
    operator: str


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    shape: tuple[Number, ...]
    dtype: np.dtype[Any]
    """On the host."""


@dataclass(frozen=True)
class Values:
    """The formulas, worked out for one call."""

    known: Sequence[int]

    def __call__(self, number: Number) -> int:
        return number if number >= 0 else self.known[~number]

    def shape(self, port: Port) -> tuple[int, ...]:
        return tuple(map(self, port.shape))

    def all(self, numbers: Array) -> Array:
        return np.where(numbers < 0, np.array(self.known, np.int64).take(~numbers, mode="clip"), numbers)


@dataclass(frozen=True)
class Formulas:
    axes: tuple[str, ...] = ()
    ranges: tuple[AxisRange, ...] = ()
    steps: tuple[Step, ...] = ()
    conditions: tuple[Condition, ...] = ()

    def for_inputs(self, ports: Sequence[Port], shapes: Sequence[tuple[int, ...]], threads: int = 1) -> Values:
        """Raises `InputError` for shapes that the kernels do not take. They would read past their tensors."""
        specs = [TensorSpec(port.name, tuple(map(self._axis_of, port.shape)), port.dtype) for port in ports]
        signature = Signature(tuple(specs), (), dict(zip(self.axes, self.ranges, strict=True)))
        if problem := signature.misfit({port.name: shape for port, shape in zip(ports, shapes, strict=True)}):
            raise InputError(problem)
        pairs = (
            pair for spec, shape in zip(specs, shapes, strict=True) for pair in zip(spec.shape, shape, strict=True)
        )
        return self.for_sizes({axis: size for axis, size in pairs if isinstance(axis, str)}, threads)

    def for_sizes(self, sizes: Mapping[str, int], threads: int = 1) -> Values:
        known = [threads, *(sizes[axis] for axis in self.axes)]
        for step in self.steps:
            first, second = step.first, step.second
            operands = first if first >= 0 else known[~first], second if second >= 0 else known[~second]
            known.append(OPERATIONS[step.operation](*operands))
        values = Values(known)
        for condition in self.conditions:
            if values(condition.zero):
                given = ", ".join(f"{axis} = {sizes[axis]}" for axis in self.axes)
                problem = f"The model's {condition.operator} cannot take these sizes: {given}."
                raise InputError(problem, "It would have an empty tensor, or tensors that do not fit together.")
        return values

    def _axis_of(self, number: Number) -> int | str:
        return number if number >= 0 else self.axes[~number - 1]
