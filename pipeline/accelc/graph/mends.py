"""Other spellings for what OpenVINO's kernels get wrong. Each says whether it found anything."""

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import (
    attribute,
    constant,
    graph_of,
    made_by,
    nodes_of,
    operand,
    optional_operand,
    set_inputs,
    static_shape,
)
from accelc.graph.ranges import from_values
from accelc.graph.writer import Writer, separate_output, write_after
from accelc.runtime.errors import EngineError
from accelc.runtime.tensors import Array

_HIGHEST_MILD_POWER = 4
_AXIS_AS_INPUT = 20


def divide_whole_multiples(model: ir.Model) -> bool:
    """An integer division that is fused into a reduction or a product is done in floats, and then rounded."""
    fused: set[ir.Value | None] = set()
    for node in model.graph.all_nodes():
        is_host = node.op_type.startswith("Reduce") or node.op_type in ("Einsum", "Gemm", "MatMul")
        if is_host or (node.op_type != "Shape" and not fused.isdisjoint(node.inputs)):
            fused.update(node.outputs)
    nodes = [
        node for node in nodes_of(model, "Div")
        if node.outputs[0] in fused and (dtype := node.outputs[0].dtype) and dtype.is_integer()
    ]  # fmt: skip
    for node in nodes:
        write, x, divisor, quotient = Writer(node), operand(node, 0), operand(node, 1), node.outputs[0]
        multiple = write("Sub", x, rest := write("Mod", x, divisor, fmod=1))
        for value in (rest, multiple):
            value.type, value.shape = quotient.type, quotient.shape
        node.replace_input_with(0, multiple)
    return bool(nodes)


def pad_before_averaging(model: ir.Model) -> bool:
    """With `ceil_mode`, a window that reaches past the padding would count those places too."""
    nodes = [
        node for node in nodes_of(model, "AveragePool")
        if attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    ]  # fmt: skip
    for node in nodes:
        write, x = Writer(node), operand(node, 0)
        given = {name: item.value for name, item in node.attributes.items()}
        pads = np.pad(_pads(node), ((0, 0), (2, 0)))
        unpadded = {name: value for name, value in given.items() if name not in ("pads", "count_include_pad")}
        pooled = write("AveragePool", write("Pad", x, pads.flatten()), **unpadded)
        sizes = write("Shape", write("AveragePool", x, **given))  # a window may not start in the padding at the end
        write.finish(write("Slice", pooled, np.zeros(pads.shape[1], np.int64), sizes))
    return bool(nodes)


def drop_windows_in_padding(model: ir.Model) -> bool:
    """With `ceil_mode`, a maximum would also be taken of a window that starts past the end of the input."""
    nodes = [node for node in nodes_of(model, "MaxPool") if attribute(node, "ceil_mode") and _may_start_past_end(node)]
    for node in nodes:
        write, (before, _), strides = Writer(node), _pads(node), np.array(attribute(node, "strides"), np.int64)
        sizes = write("Gather", write("Shape", operand(node, 0)), axes := np.arange(2, 2 + len(strides)))
        starts = write("Div", write("Add", sizes, before + strides - 1), strides)
        for value in filter(lambda value: value.name, node.outputs):
            kept = write_after(value, "overhanging", "Slice")
            set_inputs(value.consumers()[0], [value, np.zeros_like(axes), starts, axes])
            value.shape = kept.shape = None
    return bool(nodes)


def _may_start_past_end(pool: ir.Node) -> bool:
    extents = (np.array(attribute(pool, "kernel_shape")) - 1) * attribute(pool, "dilations", 1) + 1
    return bool((attribute(pool, "strides", 1) > extents - _pads(pool)[1]).any())


def _pads(pool: ir.Node) -> Array:
    """Those before, and those after."""
    return np.array(attribute(pool, "pads", [0] * 2 * len(attribute(pool, "kernel_shape"))), np.int64).reshape(2, -1)


def compute_empty_outputs(model: ir.Model) -> bool:
    """A constant without elements is read as a scalar."""
    empty = {
        index: np.zeros(shape, value.dtype.numpy()) for index, value in enumerate(model.graph.outputs)
        if value.dtype and 0 in (shape := static_shape(value) or ()) and not value.is_graph_input()
    }  # fmt: skip
    for index, array in empty.items():
        value = model.graph.outputs[index]
        name, value.name = value.name, f"{value.name}.{index}"
        write = Writer(separate_output(model.graph, index, name))
        ends = np.array(array.shape, np.int64)
        write.finish(write("Slice", np.zeros(np.maximum(ends, 1), array.dtype), ends * 0, ends))
    return bool(empty)


def keep_infinite_extremes(model: ir.Model) -> bool:
    """The maximum of a row that a mask has filled with minus infinity would be the lowest finite number."""
    nodes = [node for node in nodes_of(model, "ReduceMax", "ReduceMin") if _is_filled_with_infinity(operand(node, 0))]
    for node in nodes:
        write, sign = Writer(node), np.float32(-1 if node.op_type == "ReduceMax" else 1)
        extreme = write(node.op_type, *node.inputs, **{name: item.value for name, item in node.attributes.items()})
        is_lost = write("Equal", extreme, np.array(sign * np.finfo(np.float32).max))
        write.finish(write("Where", is_lost, np.array(sign * np.inf), extreme))
    return bool(nodes)


def _is_filled_with_infinity(value: ir.Value) -> bool:
    if step := made_by(value, "Abs", "Reshape", "Transpose"):
        return _is_filled_with_infinity(operand(step, 0))
    choices = map(constant, choice.inputs[1:]) if (choice := made_by(value, "Where")) else ()
    return any(array is not None and array.dtype == np.float32 and np.isinf(array).any() for array in choices)


def refuse_wide_powers(model: ir.Model) -> bool:
    """It computes float64 in float32, whose range a power soon leaves."""
    powers = {node.outputs[0] for node in nodes_of(model, "Pow") if _grows_fast(node)}
    if any(value.dtype == ir.DataType.DOUBLE for value in powers & from_values(model.graph, model.graph.inputs)):
        raise EngineError("OpenVINO would compute a Pow of float64 in float32.")
    return False


def _grows_fast(power: ir.Node) -> bool:
    exponent = constant(operand(power, 1))
    return exponent is None or bool((np.abs(exponent) > _HIGHEST_MILD_POWER).any())


def transform_plainly(model: ir.Model) -> bool:
    """Only a whole DFT of complex numbers along the second axis is right."""
    nodes = list(nodes_of(model, "DFT"))
    for node in nodes:
        write = Writer(node)
        write.finish(_plain_transform(write, node))
    return bool(nodes)


def _plain_transform(write: Writer, node: ir.Node) -> ir.Value:
    x, given = operand(node, 0), [optional_operand(node, index) for index in (1, 2)]
    length, axis = (None if (array := constant(value)) is None else array.item() for value in given)
    if axis is None:
        axis = -2 if graph_of(node).opset_imports[""] >= _AXIS_AS_INPUT else attribute(node, "axis", 1)
    size, parts = (x.shape[axis], x.shape[-1]) if x.shape else (None, None)
    is_fixed = all(value is None or constant(value) is not None for value in given)
    if not (is_fixed and x.shape and x.dtype and isinstance(size, int) and isinstance(parts, int)):
        raise EngineError("OpenVINO needs a fixed axis and length for a DFT.")
    inverse, is_half = attribute(node, "inverse", 0), attribute(node, "onesided", 0)
    length = length or (2 * size - 2 if inverse and is_half else size)
    order = list(range(len(x.shape) + 1))
    order.insert(1, order.pop(axis % len(x.shape) + 1))

    def first(value: ir.Value, count: int, along: int) -> ir.Value:
        return write("Slice", value, *np.array([[0], [count], [along]], np.int64))

    pads = np.zeros((2, len(order)), np.int64)
    pads[1, [1, -1]] = max(length - size, 0), 2 - parts
    moved = write("Transpose", write("Unsqueeze", x, np.zeros(1, np.int64)), perm=order)
    whole = write("Pad", first(moved, length, 1), pads.flatten())
    if inverse and is_half:  # the half that is left out mirrors all but the ends of this one
        twice = 2 * np.arange(length).reshape(-1, *[1] * (len(order) - 2))
        whole = write("Mul", whole, (np.where(twice % length, 2, 1) * (twice <= length)).astype(x.dtype.numpy()))
    second = [None, np.array(1, np.int64)] if graph_of(node).opset_imports[""] >= _AXIS_AS_INPUT else []
    result = write("DFT", whole, *second, inverse=inverse)
    if is_half:
        result = first(result, 1, -1) if inverse else first(result, length // 2 + 1, 1)
    return write("Squeeze", write("Transpose", result, perm=np.argsort(order).tolist()), np.zeros(1, np.int64))
