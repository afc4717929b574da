"""Exact simplifications of single nodes and pairs.

ONNX Script has rules like these, but they take 1e-9 for zero and remove a parameter that happens to be all zeros.
"""

import re
from collections.abc import Callable, Set

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import (
    attribute,
    become,
    bypass,
    constant,
    is_used_once,
    made_by,
    nodes_of,
    operand,
    optional_operand,
    rank,
    remove_if_unused,
    static_shape,
)
from accelc.graph.transposes import merge_transposes
from accelc.graph.writer import Writer

Parameters = Set[ir.Value]


def simplify(model: ir.Model, parameters: Parameters) -> bool:
    """Says whether anything changed."""
    return any([_RULES[node.op_type](node, parameters) for node in nodes_of(model, *_RULES)])  # noqa: C419 (all must run)


def _neutral_operand(node: ir.Node, parameters: Parameters) -> bool:
    neutral = 1 if node.op_type in ("Mul", "Div") else 0
    for index in (1, 0) if node.op_type in ("Mul", "Add") else (1,):
        value, other = operand(node, index), operand(node, 1 - index)
        if value not in parameters and (array := constant(value)) is not None and np.all(array == neutral):
            keeps_shape = static_shape(other) is not None and static_shape(other) == static_shape(node.outputs[0])
            if keeps_shape or (array.size == 1 and array.ndim <= (rank(other) or 0)):
                bypass(node, other)
                return True
    return False


def _zero_bias(node: ir.Node, parameters: Parameters) -> bool:
    bias = optional_operand(node, 2)
    if bias in parameters or (array := constant(bias)) is None or array.any():
        return False
    node.resize_inputs(2)
    return True


def _whole_slice(node: ir.Node, _: Parameters) -> bool:
    source, given = operand(node, 0), optional_operand(node, 4)
    steps = np.ones(1) if given is None else constant(given)
    if steps is None or (steps != 1).any():
        return False
    starts, ends = constant(optional_operand(node, 1)), constant(optional_operand(node, 2))
    is_open = starts is not None and ends is not None and not starts.any() and (ends == np.iinfo(np.int64).max).all()
    if is_open or (static_shape(source) is not None and static_shape(source) == static_shape(node.outputs[0])):
        bypass(node, source)
        return True
    return False


def _empty_pad(node: ir.Node, _: Parameters) -> bool:
    if (pads := constant(optional_operand(node, 1))) is None or pads.any():
        return False
    bypass(node, operand(node, 0))
    return True


def _tiled_scalar(node: ir.Node, _: Parameters) -> bool:
    """OpenVINO leaves its result unwritten."""
    if rank(operand(node, 0)) != 0:
        return False
    bypass(node, operand(node, 0))
    return True


def _plain_reshape(node: ir.Node, _: Parameters) -> bool:
    """Gives a reshape a constant target, and skips the reshapes before it."""
    shape = node.outputs[0].shape
    if shape is None or len(node.inputs) != 2:
        return False
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    if 0 in sizes or sizes.count(-1) > 1:
        return False
    source, target = operand(node, 0), constant(operand(node, 1))
    earlier = made_by(source, "Reshape", "Flatten", "Squeeze", "Unsqueeze")
    if not earlier and not node.attributes and target is not None and target.tolist() == sizes:
        return False
    become(node, "Reshape", [operand(earlier, 0) if earlier else source, np.array(sizes, np.int64)])
    return True


def _unflattened_softmax(node: ir.Node, _: Parameters) -> bool:
    """Raising an opset past 12 puts a softmax between two reshapes, which hide attention from engines."""
    flatten, users = made_by(node.inputs[0], "Flatten"), node.outputs[0].consumers()
    if not flatten or not is_used_once(node.outputs[0]) or not (reshape := made_by(users[0].outputs[0], "Reshape")):
        return False
    x = operand(flatten, 0)
    if attribute(node, "axis") not in (1, -1) or attribute(flatten, "axis", 1) not in (-1, (rank(x) or 0) - 1):
        return False
    measure = made_by(reshape.inputs[1], "Shape")
    is_restored = measure is not None and measure.inputs[0] is x and not measure.attributes
    if not is_restored and (static_shape(x) is None or static_shape(x) != static_shape(reshape.outputs[0])):
        return False
    become(reshape, node.op_type, [x], axis=-1)
    reshape.metadata_props.update(node.metadata_props)
    remove_if_unused(node)
    return True


def _scalar_range(node: ir.Node, _: Parameters) -> bool:
    """ONNX Runtime takes vectors of one number for the bounds, but only as long as nothing has inferred that."""
    vectors = [index for index in range(3) if static_shape(operand(node, index)) == (1,)]
    for index in vectors:
        node.replace_input_with(index, Writer(node)("Squeeze", node.inputs[index]))
    return bool(vectors)


def _einsum_as_product(node: ir.Node, _: Parameters) -> bool:
    """Attention is often written so. Every engine has a fast MatMul, and few have a fast Einsum."""
    terms = re.fullmatch(r"(\w+),(\w+)->(\w+)", attribute(node, "equation").replace(" ", ""))
    if terms is None or any(len(set(term)) < len(term) for term in terms.groups()):
        return False
    left, right, result = terms.groups()
    batch = [axis for axis in result if axis in left and axis in right]
    rows, inner, columns = (set(left) - set(right), set(left) - set(result), set(right) - set(left))
    shapes = [operand(node, index).shape for index in (0, 1)]
    if not len(rows) == len(inner) == len(columns) == 1 or not {*rows, *columns} <= set(result):
        return False
    if shapes[0] is None or shapes[1] is None or operand(node, 0).dtype != ir.DataType.FLOAT:
        return False
    sizes = {shape[term.index(min(inner))] for shape, term in ((shapes[0], left), (shapes[1], right))}
    if len(sizes) > 1 and 1 in sizes:  # Einsum would broadcast that
        return False
    write = Writer(node)
    factors = [
        write("Transpose", value, perm=[term.index(axis) for axis in (*batch, *before, *after)])
        for value, term, before, after in zip(node.inputs, (left, right), (rows, inner), (inner, columns), strict=True)
    ]
    axes = [*batch, *rows, *columns]
    become(node, "Transpose", [write("MatMul", *factors)], perm=[axes.index(axis) for axis in result])
    return True


_RULES: dict[str, Callable[[ir.Node, Parameters], bool]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _neutral_operand),
    **dict.fromkeys(("Conv", "ConvTranspose"), _zero_bias),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _unflattened_softmax),
    "Einsum": _einsum_as_product,
    "Pad": _empty_pad,
    "Range": _scalar_range,
    "Reshape": _plain_reshape,
    "Slice": _whole_slice,
    "Tile": _tiled_scalar,
    "Transpose": lambda node, _: merge_transposes(node),
}
