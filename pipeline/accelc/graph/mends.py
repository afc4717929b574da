"""Other spellings for what OpenVINO's kernels get wrong. Each says whether it found anything."""

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, constant, nodes_of, operand
from accelc.graph.writer import Writer, separate_output
from accelc.runtime.errors import EngineError

_HIGHEST_MILD_POWER = 4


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
            value.dtype, value.shape = quotient.dtype, quotient.shape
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
        pads = np.pad(np.reshape(given.get("pads", [0] * 2 * len(given["kernel_shape"])), (2, -1)), ((0, 0), (2, 0)))
        unpadded = {name: value for name, value in given.items() if name not in ("pads", "count_include_pad")}
        pooled = write("AveragePool", write("Pad", x, pads.flatten().astype(np.int64)), **unpadded)
        sizes = write("Shape", write("AveragePool", x, **given))  # a window may not start in the padding at the end
        write.finish(write("Slice", pooled, np.zeros(pads.shape[1], np.int64), sizes))
    return bool(nodes)


def compute_empty_outputs(model: ir.Model) -> bool:
    """A constant without elements is read as a scalar."""
    empty = {
        index: array for index, value in enumerate(model.graph.outputs)
        if (array := constant(value)) is not None and not array.size
    }  # fmt: skip
    for index, array in empty.items():
        value = model.graph.outputs[index]
        name, value.name = value.name, f"{value.name}.{index}"
        write = Writer(separate_output(model.graph, index, name))
        ends = np.array(array.shape, np.int64)
        write.finish(write("Slice", np.zeros(np.maximum(ends, 1), array.dtype), ends * 0, ends))
    return bool(empty)


def refuse_wide_powers(model: ir.Model) -> bool:
    """It computes float64 in float32, whose range a power soon leaves."""
    if any(node.outputs[0].dtype == ir.DataType.DOUBLE for node in nodes_of(model, "Pow") if _grows_fast(node)):
        raise EngineError("OpenVINO would compute a Pow of float64 in float32.")
    return False


def _grows_fast(power: ir.Node) -> bool:
    exponent = constant(operand(power, 1))
    return exponent is None or bool((np.abs(exponent) > _HIGHEST_MILD_POWER).any())
