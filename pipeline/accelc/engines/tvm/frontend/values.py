"""What is known of a graph's values before it runs: their shapes, and the content of those that are made of sizes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from accelc.runtime.errors import EngineError
from accelc.runtime.tensors import Array

from ..shapes import Dims
from ..sizes import Dim, OpenSizeError, is_open
from .network import origin_of

_SHAPE, _SIZES = "open shape", "open sizes"
"""Keys in a value's `meta`."""


def shape_of(value: ir.Value) -> Dims:
    if (shape := known_shape(value)) is not None:
        return shape
    producer = value.producer()
    what = f"the result of {origin_of(producer)}" if producer else f"input {value.name!r}"
    raise EngineError(
        f"TVM needs shapes that follow from those of the inputs, but {what} has the shape {value.shape}.",
        "If an input has a dynamic axis, try fixing it with --shape or --batch.",
    )


def known_shape(value: ir.Value) -> Dims | None:
    if value.const_value is not None:
        return tuple(value.const_value.shape.numpy())
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else value.meta.get(_SHAPE)


def set_shape(value: ir.Value, shape: Sequence[Dim]) -> None:
    value.shape = ir.Shape([repr(size) if is_open(size) else int(size) for size in shape])
    value.meta[_SHAPE] = tuple(size if is_open(size) else int(size) for size in shape)


def open_content(value: ir.Value | None) -> Array | None:
    """An array of sizes, if that is what the value holds and some of them are open."""
    return value.meta.get(_SIZES) if value else None


def content_of(value: ir.Value | None) -> Array | None:
    """Of a constant, or of a value that is made of sizes."""
    return value.const_value.numpy() if value and value.const_value is not None else open_content(value)


def listed(value: ir.Value | None) -> list[Dim]:
    if (content := content_of(value)) is None:
        raise OpenSizeError
    return list(content.ravel().tolist())


def as_value(array: Array, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
    """A constant, or for an array of objects, a value of that type which is made of sizes."""
    if array.dtype.hasobject and is_open(*array.flat):
        value = ir.Value(type=ir.TensorType(dtype), shape=ir.Shape(array.shape))
        value.meta[_SIZES] = array
    else:
        tensor = ir.tensor(np.asarray(array, dtype.numpy() if array.dtype.hasobject else None, order="C"))
        value = ir.Value(type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
    value.name = f"constant.{id(value)}"
    return value
