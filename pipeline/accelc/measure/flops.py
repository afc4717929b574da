"""Counts the arithmetic of a graph, and the bytes that it cannot avoid moving.

The count is the textbook's, with a multiply-add as two operations, whatever an engine really does. So a Winograd
convolution, which multiplies less, can seem to pass the device's peak.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from accelc.graph.edits import attribute, operand, static_shape
from accelc.graph.store import Graph
from accelc.graph.tidy import infer_shapes, tidy


@dataclass(frozen=True)
class Work:
    flops: int
    bytes: int

    @property
    def intensity(self) -> float:
        """Operations for each byte."""
        return self.flops / max(self.bytes, 1)


class _UnknownSizeError(Exception):
    pass


def graph_work(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> Work | None:
    """Of one run on inputs of these shapes. Its bytes are those of inputs, outputs and the weights that it reads.

    None where the graph has a loop, a branch, a vendor's operator, or a product whose size depends on the data.
    """
    model = sized(graph, shapes)
    works = {node: node_work(node) for node in model.graph}
    if any(work is None and (node.op_type in _PRODUCTS or _is_opaque(node)) for node, work in works.items()):
        return None
    outside = {*model.graph.inputs, *model.graph.initializers.values()}
    moved = sum(max((_bytes_read(*use) for use in value.uses()), default=0) for value in outside)
    moved += sum(map(_bytes, model.graph.outputs))
    return Work(sum(work.flops for work in works.values() if work), moved)


def sized(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> ir.Model:
    """The model with its dynamic inputs fixed to `shapes`, and every size worked out that follows from them."""
    model = graph.load()
    if dynamic := [value for value in model.graph.inputs if static_shape(value) is None]:
        for value in dynamic:
            value.shape = ir.Shape(shapes[str(value.name)])
        for node in model.graph:
            for value in node.outputs:
                value.shape = None if static_shape(value) is None else value.shape
        tidy(model, set(model.graph.initializers))
    if any(static_shape(value) is None for node in model.graph for value in node.outputs):
        infer_shapes(model)
    return model


def node_work(node: ir.Node) -> Work | None:
    """Its bytes are all that the node reads and writes. None if its work, or a size, is unknown."""
    if _is_opaque(node):
        return None
    try:
        flops = _flops(node)
    except _UnknownSizeError:
        return None
    read = sum(_bytes_read(node, index) for index in range(len(node.inputs)))
    return Work(flops, read + sum(map(_bytes, node.outputs)))


def _flops(node: ir.Node) -> int:
    if node.op_type in _MOVES:
        return 0
    if node.op_type in _PRODUCTS:
        return 2 * _PRODUCTS[node.op_type](node)
    if node.op_type in ("AveragePool", "LpPool", "MaxPool"):
        return _size(node.outputs[0]) * math.prod(attribute(node, "kernel_shape"))
    if node.op_type.startswith(("Reduce", "Global", "Arg")):
        return _size(operand(node, 0))
    return _size(node.outputs[0]) * _FOR_EACH_ELEMENT.get(node.op_type, 1)


def _convolution(node: ir.Node) -> int:
    return _size(node.outputs[0]) * math.prod(_shape(operand(node, 1))[1:])


def _transposed_convolution(node: ir.Node) -> int:
    return _size(operand(node, 0)) * math.prod(_shape(operand(node, 1))[1:])


def _matrix_product(node: ir.Node) -> int:
    return _size(node.outputs[0]) * _shape(operand(node, 0))[0 if attribute(node, "transA") else -1]


def _einsum(node: ir.Node) -> int:
    sizes: dict[str | int, int] = {}
    for index, term in enumerate(attribute(node, "equation").replace(" ", "").partition("->")[0].split(",")):
        shape = _shape(operand(node, index))
        before, _, after = term.partition("...")
        elided = range(len(before) + len(after) - len(shape), 0)
        axes: list[str | int] = [*before, *elided, *after]
        for axis, size in zip(axes, shape, strict=True):
            sizes[axis] = max(size, sizes.get(axis, 1))
    return math.prod(sizes.values())


def _recurrence(node: ir.Node) -> int:
    steps = math.prod(_shape(operand(node, 0))[:2])
    return steps * (_size(operand(node, 1)) + _size(operand(node, 2)))


_PRODUCTS: dict[str, Callable[[ir.Node], int]] = {
    **dict.fromkeys(("Conv", "ConvInteger"), _convolution),
    **dict.fromkeys(("Gemm", "MatMul", "MatMulInteger"), _matrix_product),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrence),
    "ConvTranspose": _transposed_convolution,
    "Einsum": _einsum,
}
"""The multiply-adds of each operator that is mostly made of them."""

_FOR_EACH_ELEMENT = {
    "BatchNormalization": 2, "Softmax": 5, "LogSoftmax": 5,
    "GroupNormalization": 7, "InstanceNormalization": 7, "LayerNormalization": 7,
}  # fmt: skip
_UNCOUNTED = {"Attention", "DeformConv", "DFT", "QLinearConv", "QLinearMatMul", "STFT"}
_LOOK_UPS = {"Gather", "GatherElements", "GatherND", "Slice"}
_MOVES = _LOOK_UPS | {
    "Cast", "CastLike", "Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Dropout", "Expand", "Flatten",
    "Identity", "Pad", "Range", "Reshape", "ScatterElements", "ScatterND", "Shape", "Size", "SpaceToDepth", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip


def _is_opaque(node: ir.Node) -> bool:
    """Whether it may do any amount of work, for all that is known here."""
    has_subgraph = any(item.type == ir.AttributeType.GRAPH for item in node.attributes.values())
    return has_subgraph or node.domain != "" or node.op_type in _UNCOUNTED


def _shape(value: ir.Value) -> tuple[int, ...]:
    if (shape := static_shape(value)) is None:
        raise _UnknownSizeError
    return shape


def _size(value: ir.Value) -> int:
    return math.prod(_shape(value))


def _bytes(value: ir.Value | None) -> int:
    if value is None or value.dtype is None or value.dtype == ir.DataType.STRING or static_shape(value) is None:
        return 0
    return math.ceil(_size(value) * value.dtype.itemsize)


def _bytes_read(node: ir.Node, index: int) -> int:
    whole = _bytes(node.inputs[index])
    return min(whole, _bytes(node.outputs[0])) if node.op_type in _LOOK_UPS and index == 0 else whole
