"""Operators whose kernels read tables that are made for one size. With open sizes, the graph computes the tables."""

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, operand, optional_operand
from accelc.graph.writer import Writer

from ...sizes import Dim, OpenSizeError, is_open
from ..speller import Spelling
from ..values import content_of, listed, shape_of
from .common import along, ints, reshaped

_FLOAT, _INT = ir.DataType.FLOAT, ir.DataType.INT64


def counting(write: Writer, count: Dim, start: Dim = 0) -> ir.Value:
    return write("Range", *(ints(number).reshape(()) for number in (start, start + count, 1)))


def _number(write: Writer, size: Dim) -> ir.Value:
    return write("Cast", ints(size).reshape(()), to=_FLOAT)


def _constant_of_shape(write: Writer, node: ir.Node) -> ir.Value | None:
    if not is_open(*shape_of(node.outputs[0])):
        return None
    filler = attribute(node, "value")
    return write("Expand", np.zeros(1, np.float32) if filler is None else filler.numpy().reshape(1), node.inputs[0])


def _pad(write: Writer, node: ir.Node) -> ir.Value | None:
    x, mode, given = operand(node, 0), attribute(node, "mode", "constant"), optional_operand(node, 3)
    if mode == "constant" or not is_open(*shape_of(node.outputs[0])):
        return None
    pads = listed(node.inputs[1])
    axes = listed(given) if given else range(len(shape_of(x)))
    for axis, before, after in zip(axes, pads, pads[len(pads) // 2 :], strict=False):
        if before < 0 or after < 0 or mode == "wrap":
            raise OpenSizeError
        if before or after:
            last = ints(shape_of(x)[axis] - 1)
            places = counting(write, shape_of(x)[axis] + before + after, -before)
            if mode == "reflect":
                places = write("Sub", last, write("Abs", write("Sub", last, write("Abs", places))))
            x = write("Gather", x, write("Max", write("Min", places, last), ints(0)), axis=axis)
    return x


def _resize(write: Writer, node: ir.Node) -> ir.Value | None:
    x, shape, mode = operand(node, 0), shape_of(node.outputs[0]), attribute(node, "mode", "nearest")
    if not is_open(*shape, *shape_of(x)):
        return None
    unusual = attribute(node, "antialias", 0) or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch"
    if mode == "cubic" or unusual:
        raise OpenSizeError
    scales = content_of(optional_operand(node, 2))
    axes = [axis % len(shape) for axis in attribute(node, "axes", range(len(shape)))]
    given = dict(zip(axes, () if scales is None else scales.tolist(), strict=False))
    for axis, (old, new) in reversed(list(enumerate(zip(shape_of(x), shape, strict=True)))):
        if old == new and given.get(axis, 1) == 1:
            continue
        scale = _number(write, 1) if axis in given else write("Div", _number(write, new), _number(write, old))
        places = _places(write, node, old, new, write("Mul", scale, given.get(axis, 1)))
        last = _number(write, old - 1)

        def taken(places: ir.Value, x: ir.Value = x, axis: int = axis, last: ir.Value = last) -> ir.Value:
            return write("Gather", x, write.cast(write("Min", write("Relu", places), last), _INT), axis=axis)

        if mode == "nearest":
            function, shift = _ROUNDINGS[attribute(node, "nearest_mode", "round_prefer_floor")]
            x = taken(write(function, write("Add", places, shift)))
            continue
        below = write("Floor", places)
        share = write.cast(reshaped(write, write("Sub", places, below), *along(axis, len(shape))), x.dtype)
        first = write("Mul", taken(below), write("Sub", 1, share))
        x = write("Add", first, write("Mul", taken(write("Add", below, 1)), share))
    return x


def _places(write: Writer, node: ir.Node, old: Dim, new: Dim, scale: ir.Value) -> ir.Value:
    """Where each place of the result lies in the source."""
    mode = attribute(node, "coordinate_transformation_mode", "half_pixel")
    places, spaces = write.cast(counting(write, new), _FLOAT), _number(write, new - 1)
    if mode == "align_corners":
        return write("Div", write("Mul", places, _number(write, old - 1)), write("Max", spaces, 1))
    if mode == "asymmetric":
        return write("Div", places, scale)
    if mode not in ("half_pixel", "pytorch_half_pixel"):
        raise OpenSizeError
    centred = write("Sub", write("Div", write("Add", places, 0.5), scale), 0.5)
    return centred if mode == "half_pixel" else write("Mul", centred, write("Min", spaces, 1))


_ROUNDINGS = {
    "ceil": ("Ceil", 0),
    "floor": ("Floor", 0),
    "round_prefer_ceil": ("Floor", 0.5),
    "round_prefer_floor": ("Ceil", -0.5),
}
SPELLINGS: dict[str, Spelling] = {"ConstantOfShape": _constant_of_shape, "Pad": _pad, "Resize": _resize}
