"""Operators that only move, pick or repeat elements, embeddings among them."""

import math
from itertools import accumulate

import numpy as np
from onnx import TensorProto

from accelc.graph.transposes import inverse
from accelc.training.algebra import (
    NOWHERE,
    above,
    as_float,
    counting,
    equal,
    expand,
    matmul,
    narrow,
    swapped,
    take,
    total,
    widen,
)
from accelc.training.rules.base import GRADIENTS, OperatorCall, Shares, definition_of, gradient_of
from accelc.training.symbols import (
    Tensor,
    apply,
    apply_for_several,
    constant,
    elementwise,
    first,
    operands,
    reshape,
    transpose,
    with_gradient,
)

GRADIENTS.update(
    Reshape=lambda y, g: [reshape(g, first(y).shape)],
    Transpose=lambda y, g: [transpose(g, inverse(y.attributes["perm"]))],
    Expand=lambda y, g: [g],
)


@definition_of("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(call: OperatorCall) -> Tensor:
    return reshape(call[0], call.unchanged().shape)


@definition_of("Shape")
def _shape(call: OperatorCall) -> Tensor:
    return constant(call[0].shape[call.get("start") : call.get("end")], np.int64)


@definition_of("Transpose")
def _transpose(call: OperatorCall) -> Tensor:
    return transpose(call[0], call.get("perm", range(call[0].rank)[::-1]))


@gradient_of("Concat")
def _(y: Tensor, g: Tensor) -> Shares:
    axis = y.attributes["axis"] % y.rank
    return _pieces(g, axis, [part.shape[axis] for part in operands(y)])


@definition_of("Split")
def _split(call: OperatorCall) -> list[Tensor]:
    parts, axis = apply_for_several("Split", call.inputs, call.attributes, call.results), call.axis(0)
    return _pieces(call[0], axis, [part.shape[axis] for part in parts])


def _pieces(whole: Tensor, axis: int, sizes: list[int]) -> list[Tensor]:
    return [narrow(whole, axis, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@definition_of("Slice")
def _slice(call: OperatorCall) -> Tensor:
    x, starts = call[0], call.known(1)
    axes, steps = call.known(3, range(len(starts))), call.known(4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, call.known(2), steps, strict=True):
        kept, axis = range(x.shape[axis])[start:end:step], axis % x.rank
        x = narrow(x, axis, kept.start, kept.start + len(kept)) if step == 1 else take(x, axis, np.array(kept))
    return x


@definition_of("Pad")
def _pad(call: OperatorCall) -> Tensor:
    x, pads, mode = call[0], call.known(1), call.get("mode", "constant")
    filling = float(np.sum(call.known(2, 0.0)))
    for axis, before, after in zip(call.known(3, range(x.rank)), pads, pads[len(pads) // 2 :], strict=False):
        axis %= x.rank
        x = narrow(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
        before, after, positions = max(before, 0), max(after, 0), np.arange(x.shape[axis])
        if mode != "constant":
            x = take(x, axis, np.pad(positions, (before, after), mode))
        elif filling:
            x = take(x, axis, np.pad(positions, (before, after), constant_values=NOWHERE), filling)
        elif before or after:
            x = _with_zeros(x, axis, before, after)
    return x


def _with_zeros(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    padded = widen(x, axis, before, after)
    return with_gradient(padded, [x], lambda g: [narrow(g, axis, before, before + x.shape[axis])])


@gradient_of("Tile")
def _(y: Tensor, g: Tensor) -> Shares:
    shape = first(y).shape
    split = [size for new, old in zip(y.shape, shape, strict=True) for size in (new // old, old)]
    return [reshape(total(reshape(g, split), range(0, len(split), 2)), shape)]


@definition_of("Trilu")
def _triangle(call: OperatorCall) -> Tensor:
    kept = (np.triu if call.get("upper", 1) else np.tril)(np.ones(call[0].shape[-2:]), call.known(1, 0))
    return with_gradient(call.unchanged(), [call[0]], lambda g: [g * constant(kept)])


@definition_of("DepthToSpace")
def _depth_to_space(call: OperatorCall) -> Tensor:
    (batch, _, height, width), block = call[0].shape, call.get("blocksize")
    if call.get("mode") == "CRD":
        moved = transpose(reshape(call[0], (batch, -1, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    else:
        moved = transpose(reshape(call[0], (batch, block, block, -1, height, width)), (0, 3, 4, 1, 5, 2))
    return reshape(moved, call.unchanged().shape)


@definition_of("Gather")
def _gather(call: OperatorCall) -> Tensor:
    """An embedding's gradient is a product with one-hot rows: one for each of the table's, or of those that are used.

    DirectML has no scatter that adds. So each use of a row writes the sum for all its uses.
    """
    table, indices, axis = call[0], call[1], call.axis(0)
    size, y = table.shape[axis], call.unchanged()
    if indices.value is not None and indices.size == 1 and table.name not in call.context.padding_rows:
        position = int(indices.value.item()) % size
        return reshape(narrow(table, axis, position, position + 1), y.shape)

    def backward(g: Tensor) -> Shares:
        used, outer = reshape(_from_the_front(indices, size), (1, -1)), math.prod(table.shape[:axis])
        picked = reshape(swapped(reshape(g, (outer, indices.size, -1)), 0, 1), (indices.size, -1))
        if (padding := call.context.padding_rows.get(table.name or "")) is not None:
            picked = elementwise("Where", elementwise("Equal", reshape(used, (-1, 1)), padding), 0, picked)
        if size <= 2 * indices.size:
            sums = matmul(equal(counting(size, 0, 2), used), picked)
        else:
            sums, blank = (
                matmul(equal(reshape(used, (-1, 1)), used), picked),
                expand(constant(0), (size, picked.shape[1])),
            )
            sums = apply("ScatterND", blank, apply("Cast", reshape(used, (-1, 1)), to=TensorProto.INT64), sums)
        return [reshape(swapped(reshape(sums, (size, outer, -1)), 0, 1), table.shape)]

    return with_gradient(y, [table], backward)


@gradient_of("GatherElements")
def _(y: Tensor, g: Tensor) -> Shares:
    source, indices = operands(y)
    axis = y.attributes.get("axis", 0) % y.rank
    size, opened = source.shape[axis], (*y.shape[: axis + 1], 1, *y.shape[axis + 1 :])
    one_hot = equal(reshape(_from_the_front(indices, size), opened), counting(size, axis + 1, len(opened)))
    share = reshape(total(one_hot * reshape(g, opened), [axis]), (*y.shape[:axis], size, *y.shape[axis + 1 :]))
    for other, (has, needs) in enumerate(zip(share.shape, source.shape, strict=True)):
        share = widen(share, other, 0, needs - has) if has < needs else share
    return [share]


@gradient_of("GatherND")
def _(y: Tensor, g: Tensor) -> Shares:
    """Each set of indices names one row of the source, once the axes that it covers are joined."""
    source, indices = operands(y)
    skipped, depth = y.attributes.get("batch_dims", 0), indices.shape[-1]
    stack, sizes = math.prod(source.shape[:skipped]), source.shape[skipped : skipped + depth]
    positions = reshape(as_float(indices), (stack, 1, -1, depth))
    positions += above(0, positions) * constant(sizes)
    rows = total(positions * constant([math.prod(sizes[axis + 1 :]) for axis in range(depth)]), [3])
    one_hot = equal(counting(math.prod(sizes), 1, 3), reshape(rows, (stack, 1, -1)))
    return [reshape(matmul(one_hot, reshape(g, (stack, one_hot.shape[2], -1))), source.shape)]


def _from_the_front(indices: Tensor, size: int) -> Tensor:
    positions = as_float(indices)
    return positions + above(0, positions) * size
