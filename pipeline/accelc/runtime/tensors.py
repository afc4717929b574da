"""Named arrays, and what a model expects of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Arrays = Mapping[str, Array]
Shape = tuple[int | str, ...]
"""A number is a fixed size; a name is a dynamic axis, and axes of one name have one size."""


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: Shape
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {format_shape(self.shape)}"


@dataclass(frozen=True)
class AxisRange:
    """The sizes that a dynamic axis may take, both ends included."""

    min: int = 1
    max: int | None = None

    def __contains__(self, size: int) -> bool:
        return size >= self.min and (self.max is None or size <= self.max)

    def __str__(self) -> str:
        return f"{self.min}..{'' if self.max is None else self.max}"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    ranges: dict[str, AxisRange] = field(default_factory=dict)
    """Limits on dynamic axes, by name. An axis that is not listed takes any size."""
    draws: int = 0
    """How many tensors of noise a call samples. If any, the graph has one more input; see `noise.py`."""

    @property
    def shapes(self) -> dict[str, Shape]:
        return {spec.name: spec.shape for spec in self.inputs}

    @property
    def is_dynamic(self) -> bool:
        return any(isinstance(axis, str) for spec in self.inputs for axis in spec.shape)

    def misfit(self, shapes: Mapping[str, Sequence[int]]) -> str | None:
        """Why inputs of these shapes cannot be run, or None if they can."""
        sizes: dict[str, int] = {}
        for spec in self.inputs:
            given = shapes[spec.name]
            problem = f"Input {spec.name!r} has the wrong shape: expected {format_shape(spec.shape)}"
            problem += f", given {format_shape(given)}"
            if len(given) != len(spec.shape):
                return f"{problem}."
            for axis, size in zip(spec.shape, given, strict=True):
                if isinstance(axis, int):
                    if axis != size:
                        return f"{problem}."
                elif axis in self.ranges and size not in self.ranges[axis]:
                    return f"{problem}; axis {axis!r} takes sizes {self.ranges[axis]}."
                elif sizes.setdefault(axis, size) != size:
                    return f"{problem}; axis {axis!r} is {sizes[axis]} elsewhere."
        return None


@dataclass(frozen=True)
class Sample:
    """Inputs, and what the source model made of them."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]


def format_shape(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"
