"""What rules are written in, beside arithmetic. All of it runs on both DirectML and WebGPU."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import TensorProto

from accelc.runtime.tensors import Array
from accelc.training.symbols import (
    Dims,
    Operand,
    Tensor,
    apply,
    constant,
    elementwise,
    first,
    integers,
    reshape,
    transpose,
    with_gradient,
)

NOWHERE = -1
"""In a table of positions, one that lies in the padding."""


def as_float(tensor: Tensor) -> Tensor:
    return elementwise("Cast", tensor, to=TensorProto.FLOAT)


def above(left: Operand, right: Operand) -> Tensor:
    """One where it holds, and zero elsewhere."""
    return as_float(elementwise("Greater", left, right))


def equal(left: Operand, right: Operand) -> Tensor:
    return as_float(elementwise("Equal", left, right))


def counting(size: int, axis: int, rank: int) -> Tensor:
    """0, 1, 2... along one axis. Compared with indices, it makes them one-hot."""
    return along(constant(np.arange(size)), axis, rank)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return reshape(vector, [vector.size if other == axis else 1 for other in range(rank)])


def reduce(operator: str, tensor: Tensor, axes: Iterable[int]) -> Tensor:
    """The reduced axes stay, with size one."""
    axes = sorted(axis % tensor.rank for axis in axes if tensor.shape[axis] != 1)
    if not axes:
        return tensor
    if tensor.operator == "Transpose":
        order = tensor.attributes["perm"]
        return transpose(reduce(operator, first(tensor), [order[axis] for axis in axes]), order)
    return apply(operator, tensor, integers(axes), keepdims=1)


def total(tensor: Tensor, axes: Iterable[int]) -> Tensor:
    return reduce("ReduceSum", tensor, axes)


def mean(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return total(tensor, axes) / math.prod(tensor.shape[axis] for axis in axes)


def total_to(tensor: Tensor, shape: Dims) -> Tensor:
    """Undoes broadcasting."""
    aligned = (1,) * (tensor.rank - len(shape)) + shape
    return reshape(total(tensor, [axis for axis, size in enumerate(aligned) if size == 1]), shape)


def expand(tensor: Tensor, shape: Dims) -> Tensor:
    return reshape(tensor, shape) if tensor.size == math.prod(shape) else apply("Expand", tensor, integers(shape))


def swapped(tensor: Tensor, one: int = -2, other: int = -1) -> Tensor:
    order = list(range(tensor.rank))
    order[one], order[other] = order[other], order[one]
    return transpose(tensor, order)


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of matrices or stacks of them. A transposed matrix is read as it lies."""
    if right.rank == 2 and left.rank > 2:
        return reshape(matmul(reshape(left, (-1, left.shape[-1])), right), (*left.shape[:-1], right.shape[1]))
    if left.rank > 2 or right.rank > 2:
        return apply("MatMul", left, right)
    flags = [int(factor.operator == "Transpose") for factor in (left, right)]
    factors = [first(factor) if flag else factor for factor, flag in zip((left, right), flags, strict=True)]
    return apply("Gemm", *factors, *filter(None, [bias]), transA=flags[0], transB=flags[1])


def narrow(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    if stop - start == tensor.shape[axis]:
        return tensor
    result = apply("Slice", tensor, integers([start]), integers([stop]), integers([axis]))
    return with_gradient(result, [tensor], lambda gradient: [widen(gradient, axis, start, tensor.shape[axis] - stop)])


def widen(tensor: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Pads one axis with zeros."""
    pads = [0] * 2 * tensor.rank
    pads[axis], pads[tensor.rank + axis] = before, after
    return apply("Pad", tensor, integers(pads))


def take(tensor: Tensor, axis: int, table: Array, padding: float = 0.0) -> Tensor:
    """Picks positions that are known ahead, as `np.take` does."""
    size, source = tensor.shape[axis], tensor
    if np.array_equal(table.ravel(), np.arange(size)):
        return reshape(tensor, _in_place_of(tensor.shape, axis, table.shape))
    if (table == NOWHERE).any():
        border = expand(constant(padding, tensor.dtype), _in_place_of(tensor.shape, axis, (1,)))
        source = apply("Concat", tensor, border, axis=axis)
    result = apply("Gather", source, constant(np.where(table == NOWHERE, size, table), np.int32), axis=axis)
    return with_gradient(result, [tensor], lambda gradient: [put(gradient, axis, table, size)])


def put(tensor: Tensor, axis: int, table: Array, size: int) -> Tensor:
    """The reverse of `take`, which sums what came from one position.

    DirectML has no scatter that adds, so each position gathers what is its own.
    """
    (sources,) = np.nonzero(table.ravel() != NOWHERE)
    sources = sources[np.argsort(table.ravel()[sources], kind="stable")]
    targets = table.ravel()[sources]
    turns = np.arange(len(targets)) - np.searchsorted(targets, targets)
    reverse = np.full((turns.max(initial=0) + 1, size), NOWHERE)
    reverse[turns, targets] = sources
    flat = reshape(tensor, (*tensor.shape[:axis], table.size, *tensor.shape[axis + table.ndim :]))
    return reshape(total(take(flat, axis, reverse), [axis]), _in_place_of(flat.shape, axis, (size,)))


def _in_place_of(shape: Dims, axis: int, sizes: Dims) -> Dims:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
