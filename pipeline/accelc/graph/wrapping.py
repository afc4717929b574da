"""Spells integer arithmetic so that it is exact, and wraps round as in PyTorch, on engines where it would not."""

import onnx_ir as ir

from accelc.graph.edits import constant, nodes_of, operand
from accelc.graph.writer import Writer

_SHORT = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
_HIGHEST_POWER = 8


def multiply_out_powers(model: ir.Model) -> bool:
    """Engines take powers in floats. Says whether there were any."""
    powers = {node: count for node in nodes_of(model, "Pow") if 2 <= (count := _exponent(node)) <= _HIGHEST_POWER}
    for node, count in powers.items():
        write, result = Writer(node), operand(node, 0)
        for _ in range(count - 1):
            result = write("Mul", result, operand(node, 0))
            result.type, result.shape = operand(node, 0).type, operand(node, 0).shape
        write.finish(result)
    return bool(powers)


def widen_short_arithmetic(model: ir.Model) -> bool:
    """For kernels that would stop at the ends of 8 or 16 bits. Says whether there was any."""
    nodes = [node for node in nodes_of(model, "Abs", "Add", "Mul", "Neg", "Sub") if node.outputs[0].dtype in _SHORT]
    for node in nodes:
        write = Writer(node)
        wide = write(node.op_type, *(write.cast(value, ir.DataType.INT32) for value in filter(None, node.inputs)))
        write.finish(write.cast(wide, node.outputs[0].dtype))
    return bool(nodes)


def _exponent(node: ir.Node) -> int:
    """Zero unless the node raises integers to one fixed, whole power."""
    dtype, exponent = operand(node, 0).dtype, constant(operand(node, 1))
    is_plain = dtype and dtype.is_integer() and exponent is not None and exponent.ndim == 0 and exponent % 1 == 0
    return int(exponent) if is_plain and exponent is not None else 0
