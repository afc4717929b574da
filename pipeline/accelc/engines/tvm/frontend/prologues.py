"""Moves a lone elementwise kernel into the product that reads it, so that its results never leave the nearest cache.

Such are a batch norm after a concatenation, and the gate of a squeeze-and-excitation block.
"""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

from ..ops import Convolution, Map, MatrixProduct
from ..shapes import Axes, dense_strides
from ..sizes import is_open
from .network import Launch, LoweredNetwork


def fuse_prologues(network: LoweredNetwork) -> None:
    views = (*network.outputs.values(), *(view for launch in network.launches for view in launch.tensors))
    uses, replaced = Counter(view.block for view in views), dict[Launch, Launch | None]()
    for first, second in pairwise(network.launches):
        if uses[first.tensors[0].block] == 2 and (fused := _fused(first, second)):
            replaced |= {first: None, second: fused}
    network.substitute(replaced)


def _fused(first: Launch, second: Launch) -> Launch | None:
    before, op = first.op, second.op
    if not (isinstance(before, Map) and isinstance(op, MatrixProduct | Convolution)):
        return None
    (written, *operands, source), read = first.tensors, second.tensors[-1]
    product = op if isinstance(op, MatrixProduct) else op.as_product(op.window.strides)
    shape, (output, *accesses) = before.epilogue.shape, before.epilogue.tensors
    is_padded = isinstance(op, Convolution) and any(op.window.before + op.window.after)
    if is_padded or product.right or product.arithmetic or before.epilogue.further or is_open(*shape):
        return None
    is_left_factor = (
        (written.block, written.offset) == (read.block, read.offset)
        and output.strides == dense_strides(shape)
        and product.batch.size == 1
        and product.rows == Axes.of(shape[:-1], output.strides[:-1])
        and product.depth == Axes(shape[-1:], (1,))
    )
    is_read_in_vectors = all(each.strides[-1] in (0, 1) for each in (before.source, *accesses))
    if not (is_left_factor and is_read_in_vectors and before.source.dtype == "float32"):
        return None
    op = replace(op, prologue=replace(before.epilogue, tensors=(before.source, *accesses)))
    return Launch(second.nodes + first.nodes, op, (*second.tensors[:-1], source, *operands), second.weights)
