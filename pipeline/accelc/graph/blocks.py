"""Weights in blocks of 8 or 4 bits, in the form that ONNX Runtime's providers take."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from accelc.graph.derived import from_steps
from accelc.graph.edits import become, operand, optional_operand, set_constant
from accelc.graph.writer import Writer
from accelc.runtime.tensors import Array

BLOCK = 32
"""The weights, neighbours in one sum, that share a scale."""
MICROSOFT = "com.microsoft"
PRODUCT = f"{MICROSOFT}.MatMulNBits"
_MAY_ROUND_TO_BYTES = 4
"""Its `accuracy_level`, for activations."""


@dataclass(frozen=True)
class BlockWeights:
    """A weight is `(step - 2 ** (bits - 1)) · scale`."""

    steps: Array
    """Bytes, with the axes (column, block, byte). Of two steps in a byte, the first is in the low bits."""
    scales: Array
    """In fp16, with the axes (column, block)."""
    bits: int


def multiply_by_blocks(product: ir.Node, weights: BlockWeights) -> None:
    """In the place of the weights of a MatMul, or of a Gemm that scales nothing."""
    (columns, blocks), write = weights.scales.shape, Writer(product)
    sizes = {"K": blocks * BLOCK, "N": columns, "bits": weights.bits, "block_size": BLOCK}
    result = write("MatMulNBits", product.inputs[0], weights.steps, **sizes, accuracy_level=_MAY_ROUND_TO_BYTES)
    node = result.producer()
    assert node is not None
    assert node.graph is not None
    node.domain, node.graph.opset_imports[MICROSOFT] = MICROSOFT, 1
    set_constant(node, 2, from_steps(weights.scales))
    result.type, result.shape = product.outputs[0].type, product.outputs[0].shape
    if bias := optional_operand(product, 2):
        become(product, "Add", [result, bias])
    else:
        write.finish(result)


def gather_from_blocks(gather: ir.Node, rows: BlockWeights) -> None:
    """In the place of a table, in 8 bits. Only the rows that are picked are widened."""
    write, indices = Writer(gather), operand(gather, 1)
    steps = write("Cast", write("Gather", rows.steps, indices), to=ir.DataType.FLOAT)
    scales = write("Gather", None, indices)
    picking = scales.producer()
    assert picking is not None
    set_constant(picking, 0, from_steps(rows.scales[..., None]))
    floats = write("Mul", write("Sub", steps, np.array(128, np.float32)), scales)
    become(gather, "Reshape", [floats, np.array([0] * len(indices.shape or ()) + [rows.steps[0].size], np.int64)])
