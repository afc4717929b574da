"""Merges transposes, and cancels those that a channels-last model has around each convolution and pooling.

The transpose after such a node is moved down, past every node that does not mind, until it meets its inverse.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import (
    attribute,
    become,
    bypass,
    constant,
    graph_of,
    made_by,
    nodes_of,
    operand,
    optional_operand,
    rank,
    remove_if_unused,
    set_attribute,
    set_constant,
    static_shape,
)
from accelc.graph.writer import write_after

Order = list[int]

_CHANNELS_FIRST = (
    "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "GlobalAveragePool", "GlobalMaxPool",
    "InstanceNormalization", "LRN", "MaxPool", "Resize", "SpaceToDepth",
)  # fmt: skip
_ELEMENTWISE = (
    "Abs", "Add", "Cast", "Celu", "Clip", "Div", "Elu", "Equal", "Erf", "Exp", "Gelu", "Greater", "GreaterOrEqual",
    "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish",
    "Mul", "Neg", "Pow", "PRelu", "Reciprocal", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Sqrt", "Sub",
    "Sum", "Tanh", "Where",
)  # fmt: skip
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")


def permutation(transpose: ir.Node) -> list[int] | None:
    if (order := attribute(transpose, "perm")) is not None:
        return list(order)
    axes = rank(operand(transpose, 0))
    return None if axes is None else list(reversed(range(axes)))


def merge_transposes(node: ir.Node) -> bool:
    order, source = permutation(node), operand(node, 0)
    if order is None:
        return False
    if (earlier := made_by(source, "Transpose")) and (first := permutation(earlier)):
        order, source = [first[axis] for axis in order], operand(earlier, 0)
    elif order != sorted(order):
        return False
    if order == sorted(order):
        bypass(node, source)
    else:
        become(node, "Transpose", [source], perm=order)
    if earlier:
        remove_if_unused(earlier)
    return True


def fold_transposes(model: ir.Model) -> None:
    moving: set[ir.Value] = set()
    for node in list(nodes_of(model, "Transpose", *_MOVES)):
        if node.op_type == "Transpose":
            merge_transposes(node)
            if node.graph and node.op_type == "Transpose" and made_by(node.inputs[0], *_CHANNELS_FIRST):
                moving.add(node.outputs[0])
            continue
        above = [source for value in node.inputs if value in moving and (source := made_by(value, "Transpose"))]
        if above and (order := permutation(above[0])) and (after := _MOVES[node.op_type](node, order)) is not None:
            moving.update(_transpose_output(value, after) for value in node.outputs)
            for transpose in above:
                remove_if_unused(transpose)
    for node in nodes_of(model, "Transpose"):
        if not merge_transposes(node):
            _reshape_if_nothing_moves(node)


def _transpose_output(inner: ir.Value, order: Order) -> ir.Value:
    """Its node now computes in the old layout, and a new transpose follows it."""
    if order == sorted(order):
        return write_after(inner, "channels_first", "Identity")
    outer = write_after(inner, "channels_first", "Transpose", perm=order)
    inner.shape = None if inner.shape is None else ir.Shape([inner.shape[axis] for axis in inverse(order)])
    return outer


def inverse(order: Sequence[int]) -> Order:
    return [order.index(axis) for axis in range(len(order))]


def _before(value: ir.Value | None, order: Order) -> ir.Value | None:
    """The value that `order` transposed to give this one."""
    transpose = made_by(value, "Transpose")
    return operand(transpose, 0) if transpose and permutation(transpose) == order else None


def _skip_transposes(node: ir.Node, order: Order, count: int) -> bool:
    """Gives the first `count` inputs the layout from before the transpose, if that is free for all of them."""
    values = {index: value for index, value in enumerate(node.inputs[:count]) if value is not None}
    others = {index: value for index, value in values.items() if _before(value, order) is None}
    for value in others.values():
        if (rank(value) or 0) > len(order) or (constant(value) is None and not _is_one_pixel(value, order)):
            return False
    for index, value in values.items():
        if index not in others:
            node.replace_input_with(index, _before(value, order))
        elif (array := constant(value)) is None:
            back = ir.node("Transpose", [value], {"perm": inverse(order)})
            graph_of(node).insert_before(node, back)
            node.replace_input_with(index, back.outputs[0])
        elif array.size != 1 or node.op_type == "Concat":
            full = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
            set_constant(node, index, full.transpose(inverse(order)))
    return True


def _is_one_pixel(value: ir.Value, order: Order) -> bool:
    return value.shape is not None and len(value.shape) == len(order) > 2 and set(value.shape[1:-1]) == {1}


def _past_elementwise(node: ir.Node, order: Order) -> Order | None:
    return order if _skip_transposes(node, order, len(node.inputs)) else None


def _past_axis(node: ir.Node, order: Order) -> Order | None:
    if not _skip_transposes(node, order, len(node.inputs) if node.op_type == "Concat" else 1):
        return None
    set_attribute(node, "axis", order[attribute(node, "axis", 0)])
    return order


def _past_pad(node: ir.Node, order: Order) -> Order | None:
    widths = constant(node.inputs[1])
    if widths is None or optional_operand(node, 3) is not None or not _skip_transposes(node, order, 1):
        return None
    set_constant(node, 1, widths.reshape(2, -1)[:, inverse(order)].ravel())
    return order


def _past_slice(node: ir.Node, order: Order) -> Order | None:
    axes = constant(optional_operand(node, 3))
    if axes is None or not _skip_transposes(node, order, 1):
        return None
    set_constant(node, 3, np.array(order, axes.dtype)[axes])
    return order


def _past_reduction(node: ir.Node, order: Order) -> Order | None:
    axes = constant(optional_operand(node, 1))
    if axes is None or axes.size == 0 or not _skip_transposes(node, order, 1):
        return None
    reduced = np.sort(np.array(order, np.int64)[axes])
    set_constant(node, 1, reduced)
    if attribute(node, "keepdims", 1):
        return order
    left = [axis for axis in order if axis not in reduced]
    return [sorted(left).index(axis) for axis in left]


def _reshape_if_nothing_moves(node: ir.Node) -> None:
    shape, order = static_shape(operand(node, 0)), permutation(node)
    if shape is not None and order is not None and 0 not in shape:
        longer = [axis for axis in order if shape[axis] != 1]
        if len(longer) == 1 or (longer == sorted(longer) and made_by(node.inputs[0], *_CHANNELS_FIRST)):
            become(node, "Reshape", [node.inputs[0], np.array([shape[axis] for axis in order], np.int64)])


_MOVES: dict[str, Callable[[ir.Node, Order], Order | None]] = {
    **dict.fromkeys(_ELEMENTWISE, _past_elementwise),
    **dict.fromkeys(_REDUCTIONS, _past_reduction),
    "Concat": _past_axis,
    "Split": _past_axis,
    "Pad": _past_pad,
    "Slice": _past_slice,
}
