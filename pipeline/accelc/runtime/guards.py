"""What a plan carries to make up for its engine's lapses, and the looks at each call that this takes."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from .errors import EngineError, InputError, OutOfRangeError, advice
from .records import from_json
from .runner import Plan
from .tensors import Array, Arrays

GUARDS = "guards-"
"""Begins the name of the file, among those that a plan needs, that holds its `Guards`."""
GUARD = "guard/"
"""Begins the names of the outputs that are there only to be checked."""
SIZES = "/sizes"
"""After the name of an output that holds indices, the output with the sizes of their axes."""

Role = Literal["index", "position", "length", "divisor"]
"""Only an index may count from the end of its axis."""


@dataclass(frozen=True)
class Limit:
    """On the integers in an input or an output."""

    name: str
    operator: str
    sizes: tuple[int, ...] = ()
    """Of the axes that they index, unless an output gives those. With several, each has a place on the last axis."""
    bits: int = 0
    """If only their size matters, how many bits they may have."""
    role: Role = "index"

    def check(self, arrays: Arrays, is_input: bool = False) -> None:
        array, source = arrays[self.name], self.name if is_input else None
        if self.bits:
            low, high = extremes(array)
            # The largest of no numbers is minus infinity.
            if not (high < 1 << self.bits - 1 and (array.dtype.kind == "f" or low >= -(1 << self.bits - 1))):
                what = f"Input {source!r} gives {self.operator}" if source else f"{self.operator} has"
                raise too_wide(f"{what} an integer", self.bits, "this engine")
            return
        if self.role == "divisor":
            if not array.all():
                raise EngineError(f"{self.operator} divides an integer by zero.", source and f"Check input {source!r}.")
            return
        sizes = self.sizes or arrays[self.name + SIZES].tolist()
        for place, size in enumerate(sizes):
            low, high = extremes(array[..., place] if len(sizes) > 1 else array)
            first, last = span(self.role, size)
            if array.size and (low < first or high > last):
                raise out_of_range(self.operator, int(high if high > last else low), size, source, self.role)


@dataclass(frozen=True)
class Guards:
    graph: str
    """Runs in the place of the plan's graph, which stays fit for programs that know nothing of guards."""
    exact: str | None = None
    """A slower graph that keeps NaN and infinity. It is loaded for the first call whose inputs have any."""
    on_inputs: tuple[Limit, ...] = ()
    on_outputs: tuple[Limit, ...] = ()
    quantises: bool = False
    """Whether it rounds floats to integers, which can hold neither NaN nor infinity."""

    @classmethod
    def of(cls, root: Path, plan: Plan) -> "Guards | None":
        """Plans of the first release have none."""
        name = next((name for name in plan.needs if name.startswith(GUARDS)), None)
        return from_json(cls, json.loads((root / name).read_bytes())) if name else None


def is_ordinary(feeds: Arrays) -> bool:
    """False if any float is NaN, infinite, or so large that its square is."""
    for array in feeds.values():
        kind = array.dtype.char
        # A dot product is NumPy's quickest way through an array, but not for float16.
        if kind in "fd" and not math.isfinite(np.vdot(array, array)):
            return False
        if kind == "e" and not np.isfinite(array).all():
            return False
    return True


def extremes(array: Array) -> tuple[float, float]:
    """On small arrays, this takes a third of the time of `min` and `max`."""
    return (array.item(array.argmin()), array.item(array.argmax())) if array.size else (0, 0)


def span(role: Role, size: int) -> tuple[int, int]:
    """The lowest and the highest that suit an axis of this size."""
    return -size if role == "index" else 0, size if role == "length" else size - 1


def out_of_range(
    operator: str, index: int | None, size: int | None, source: str | None = None, role: Role = "index"
) -> OutOfRangeError:
    """Not every engine tells the index, or the size of its axis."""
    given = "an index out of range" if index is None else f"the {role} {index}"
    axis = f", for an axis of size {size}" if size is not None else "" if index is None else ", which is out of range"
    rule = ": each {} must lie in {}..{}".format(role, *span(role, size)) if size else ""
    where = f"input {source!r}" if source else "the integer inputs"
    return OutOfRangeError(f"{operator} was given {given}{axis}.", f"Check {where}{rule}.")


def too_wide(what: str, bits: int, engine: str) -> InputError:
    """ONNX Runtime has 64 bits but for the operators that it works out in float64, where TVM has them too."""
    hint = advice(f"Compile this model with --target cpu --engine {'tvm' if bits > 32 else 'ort'}.")
    return InputError(f"{what} beyond {bits} bits, which {engine} would cut short.", hint)
