"""GridSample, as look-ups of whole pixels: one for the nearest, and four to interpolate."""

from itertools import product

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, operand
from accelc.graph.writer import Writer

from ...sizes import is_open
from ..speller import Spelling
from ..values import shape_of
from .common import reshaped, sliced

_MOST_PIXELS = 2**24
"""Their numbers are worked out in floats."""


def _grid_sample(write: Writer, node: ir.Node) -> ir.Value | None:
    x, grid = operand(node, 0), operand(node, 1)
    is_plain = attribute(node, "mode", "linear") in ("linear", "bilinear", "nearest") and len(shape_of(x)) == 4
    if not is_plain or attribute(node, "padding_mode", "zeros") == "reflection" or is_open(*shape_of(x)):
        return None
    images, channels, height, width = shape_of(x)
    if not (x.dtype == grid.dtype == ir.DataType.FLOAT) or images * height * width > _MOST_PIXELS:
        return None
    pixels = reshaped(write, write("Transpose", x, perm=[0, 2, 3, 1]), images * height * width, channels)
    across, down = (
        _taps(write, node, sliced(write, grid, 3, axis, axis + 1), size) for axis, size in enumerate((width, height))
    )
    starts = np.arange(images, dtype=np.float32).reshape(-1, 1, 1, 1) * (height * width)
    total = None
    for (row, row_weight), (column, column_weight) in product(down, across):
        number = write("Add", write("Add", write("Mul", row, width), column), starts)
        index = reshaped(write, write("Cast", number, to=ir.DataType.INT64), *shape_of(grid)[:3])
        weight = write("Mul", row_weight, column_weight)
        is_unused = write("Equal", weight, 0)  # or an infinity in that pixel would make NaN
        term = write("Where", is_unused, 0, write("Mul", write("Gather", pixels, index), weight))
        total = term if total is None else write("Add", total, term)
    return write("Transpose", total, perm=[0, 3, 1, 2])


def _taps(write: Writer, node: ir.Node, places: ir.Value, size: int) -> list[tuple[ir.Value, ir.Value]]:
    """Along one axis, each neighbour's place within the image, and its weight, which is 0 if it lies outside."""
    middle = (size - 1) / 2
    places = write("Add", write("Mul", places, middle if attribute(node, "align_corners", 0) else size / 2), middle)
    margin = 2 * (attribute(node, "padding_mode", "zeros") == "zeros")
    places = write("Clip", places, -margin, size - 1 + margin)
    if attribute(node, "mode", "linear") == "nearest":
        taps = [(write("Round", places), write("Add", write("Mul", places, 0), 1))]
    else:
        beyond = write("Sub", places, below := write("Floor", places))
        taps = [(below, write("Sub", 1, beyond)), (write("Add", below, 1), beyond)]

    def kept_inside(place: ir.Value, weight: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A place that is NaN counts as outside, and its weight stays NaN."""
        is_inside = write("And", write("GreaterOrEqual", place, 0), write("Less", place, size))
        return write("Where", is_inside, place, 0), write("Mul", weight, write("Cast", is_inside, to=ir.DataType.FLOAT))

    return [kept_inside(*tap) for tap in taps]


SPELLINGS: dict[str, Spelling] = {"GridSample": _grid_sample}
