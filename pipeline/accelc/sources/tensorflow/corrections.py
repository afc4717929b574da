"""Rewriters that tf2onnx runs before its own conversions, for operators that those would get wrong."""

from functools import partial
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tensorflow.python.eager.context import eager_mode

from accelc.runtime.tensors import Array

_WIDE_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_RESIZE_SETTINGS = {
    "ResizeArea": ("align_corners",),
    "ResizeBicubic": ("align_corners", "half_pixel_centers"),
    "ScaleAndTranslate": ("antialias",),
}


def keep_selections(graph: Any, nodes: list[Any]) -> list[Any]:
    """tf2onnx would multiply both sides by a mask, so that a NaN or infinity on the side not taken gets through."""
    for node in nodes:
        if node.type in ("Select", "SelectV2") and graph.get_dtype(node.output[0]) != onnx.TensorProto.BOOL:
            node.set_attr("handles_nan", True)
    return nodes


def divide_integers_exactly(graph: Any, nodes: list[Any]) -> list[Any]:
    """tf2onnx rounds their quotients towards zero, where TensorFlow rounds down."""
    for node in nodes:
        if node.type not in ("FloorDiv", "FloorMod") or graph.get_dtype(node.output[0]) not in _WIDE_INTEGERS:
            continue
        make = partial(graph.make_node, op_name_scope=node.name, dtypes=node.output_dtypes, shapes=node.output_shapes)
        result = make("Mod", node.input)
        if node.type == "FloorDiv":
            # Taking the remainder off first would overflow at the ends of the range.
            quotient = make("Div", node.input).output[0]
            rest = make("Sub", [node.input[0], make("Mul", [quotient, node.input[1]]).output[0]]).output[0]
            excess = make("Div", [make("Sub", [result.output[0], rest]).output[0], node.input[1]])
            result = make("Sub", [quotient, excess.output[0]])
        graph.replace_all_inputs(node.output[0], result.output[0])
    return list(graph.get_nodes())


def resize_by_products(graph: Any, nodes: list[Any]) -> list[Any]:
    """ONNX lacks TensorFlow's other filters, and its bicubic differs by 1e-3. Each is one matrix for each axis."""
    for node in nodes:
        if node.type not in _RESIZE_SETTINGS or not all(item.is_const() for item in node.inputs[1:]):
            continue
        sides = (graph.get_shape(node.input[0]) or [-1] * 4)[1:3]
        if min(sides) < 1:
            continue
        image = graph.make_node("Cast", node.input[:1], {"to": onnx.TensorProto.FLOAT}, op_name_scope=node.name)
        for axis in (1, 0):  # a product acts on the axis before the channels
            matrix = graph.make_const(f"{node.name}/filter{axis}", _filter_matrix(node, axis, sides[axis]))
            product = graph.make_node("MatMul", [matrix.output[0], image.output[0]], op_name_scope=node.name)
            image = graph.make_node("Transpose", product.output, {"perm": [0, 2, 1, 3]}, op_name_scope=node.name)
        graph.replace_all_inputs(node.output[0], image.output[0])
    return list(graph.get_nodes())


def _filter_matrix(node: Any, axis: int, side: int) -> Array:
    """What TensorFlow itself makes of an image one pixel wide, with each row lit in a channel of its own."""
    size, *motion = (item.get_tensor_value()[axis] for item in node.inputs[1:])
    given = {"images": np.eye(side, dtype=np.float32)[None, :, None], "size": [size, 1]}
    if motion:
        given |= {"scale": [motion[0], 1.0], "translation": [motion[1], 0.0]}
        given["kernel_type"] = node.get_attr_str("kernel_type")
    given |= {flag: bool(node.get_attr_value(flag)) for flag in _RESIZE_SETTINGS[node.type]}
    with eager_mode():
        return np.array(getattr(tf.raw_ops, node.type)(**given))[0, :, 0]


CORRECTIONS = [keep_selections, divide_integers_exactly, resize_by_products]
