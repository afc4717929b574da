"""What the spellings share."""

from typing import Any

import numpy as np
import onnx_ir as ir

from accelc.graph.writer import Writer
from accelc.runtime.tensors import Array

from ...sizes import Dim, is_open


def ints(*values: Dim) -> Array:
    return np.array(values, object if is_open(*values) else np.int64)


def dtype_of(value: ir.Value) -> np.dtype[Any]:
    assert value.dtype is not None
    return value.dtype.numpy()


def is_float(value: ir.Value) -> bool:
    return dtype_of(value).kind == "f"


def needs_further_results(node: ir.Node) -> bool:
    return any(value.uses() or value.is_graph_output() for value in node.outputs[1:])


def reshaped(write: Writer, value: ir.Value, *shape: Dim) -> ir.Value:
    return write("Reshape", value, ints(*shape))


def sliced(write: Writer, value: ir.Value, axis: int, start: Dim, end: Dim) -> ir.Value:
    return write("Slice", value, ints(start), ints(end), ints(axis))


def along(axis: int, rank: int) -> list[int]:
    """The shape in which a vector is broadcast along an axis."""
    return [-1] + [1] * (rank - 1 - axis % rank)
