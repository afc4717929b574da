"""Operators that pick elements out, or put them in."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, where

from .numerics import positions
from .table import decomposes

aten = torch.ops.aten

_MEAN, _MAXIMUM = 1, 2


@decomposes(aten.diagonal.default, aten.diagonal_copy.default)
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The exporter multiplies by a mask, which lets an infinity or a NaN off the diagonal into the result."""
    x = x.movedim((dim1, dim2), (-2, -1))
    rows, columns, down, across = *x.shape[-2:], max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(rows - down, columns - across), 0)
    return x.flatten(-2).index_select(-1, torch.arange(length) * (columns + 1) + (down * columns + across))


@decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, values: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    is_on_diagonal = positions(x, dim2) - positions(x, dim1) == offset
    spread = values.to(x.dtype).unsqueeze(-1 if offset >= 0 else -2)
    size = x.shape[dim1 if offset >= 0 else dim2]
    spread = torch.nn.functional.pad(spread, [0, 0] * (offset >= 0) + [0, size - values.shape[-1]])
    return where(is_on_diagonal, spread.movedim((-2, -1), (dim1, dim2)), x)


@decomposes(aten.as_strided_scatter.default)
def _as_strided_scatter(
    x: Tensor, values: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    if not x.is_contiguous():
        raise NotImplementedError("it takes only a contiguous tensor")
    places = torch.arange(x.numel()).as_strided(size, stride, storage_offset)
    return x.flatten().scatter(0, places.reshape(-1), values.reshape(-1)).view_as(x)


@decomposes(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@decomposes(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The exporter lists the places, so that a shape depends on the data. One too many is an index out of range."""
    x, mask = torch.broadcast_tensors(x, mask)
    choices = torch.cat([source.new_zeros(1), source.reshape(-1)])
    return where(mask, choices.index_select(0, mask.reshape(-1).cumsum(0)).view(x.shape), x)


@decomposes(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """ONNX has no mean among its reductions, and the exporter writes none."""
    if reduce != "mean":
        return NotImplemented
    if not x.ndim:
        along_an_axis = partial(_scatter_reduce, reduce=reduce, include_self=include_self)
        return _scatter_into_scalar(along_an_axis, x, dim, index, values)
    total = x.scatter_reduce(dim, index, values, "sum", include_self=include_self)
    count = torch.full_like(x, int(include_self)).scatter_add(dim, index, torch.ones_like(values)).clamp(min=1)
    return total / count if x.is_floating_point() else total // count


@decomposes(aten.index_reduce.default)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    places = index.reshape(positions(values, dim).shape).expand_as(values)
    return x.scatter_reduce(dim, places, values, reduce, include_self=include_self)


@decomposes(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(x: Tensor, dim: int, index: Tensor, values: Tensor | float, *, reduce: str) -> Tensor:
    values = values if isinstance(values, Tensor) else x.new_full(index.shape, values)
    return x.scatter_reduce(dim, index, values, "sum" if reduce == "add" else "prod")


def _scatter_into_scalar(operator: Any, x: Tensor, dim: int, index: Tensor, values: Tensor | float) -> Tensor:
    """ONNX scatters only along an axis."""
    if x.ndim:
        return NotImplemented
    return operator(x[None], 0, index.view(-1), values.view(-1) if isinstance(values, Tensor) else values)[0]


for _operator in (aten.scatter.src, aten.scatter.value, aten.scatter_add.default):
    decomposes(_operator)(partial(_scatter_into_scalar, _operator))


@decomposes(aten.put.default)
def _put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put((index.reshape(-1),), values.reshape(-1), accumulate).view(x.shape)


@decomposes(aten.embedding_bag.padding_idx)
def _padded_embedding_bag(table: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Here -1 is the last row, and further in it is no row."""
    *others, padding_idx = args
    others.append(-1 if padding_idx is None else padding_idx % table.shape[0])
    return _embedding_bag(table, *others)


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    table: Tensor, ids: Tensor, offsets: Tensor, scale_grad_by_freq: bool = False, mode: int = 0, sparse: bool = False,
    per_sample_weights: Tensor | None = None, include_last_offset: bool = False, padding_idx: int = -1,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The exporter writes a loop, which only ONNX Runtime takes. Only a backward pass reads the further results."""
    ids, starts, count = ids.reshape(-1).long(), offsets.long(), offsets.shape[0] - include_last_offset
    bags = ids.new_zeros(ids.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts)).cumsum(0)[:-1] - 1
    if padding_idx >= 0:
        bags = where(ids == padding_idx, count, bags)  # one more bag, for what is left out
    rows = table.index_select(0, ids)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.reshape(-1, 1)
    sizes = ids.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags))[:-1]
    places, empty = bags[:, None].expand_as(rows), table.new_zeros(count + 1, table.shape[1])
    if mode == _MAXIMUM:
        y = where(sizes[:, None] > 0, (empty - math.inf).scatter_reduce(0, places, rows, "amax")[:-1], 0)
    else:
        y = empty.scatter_add(0, places, rows)[:-1]
    return y / sizes[:, None].clamp(min=1) if mode == _MEAN else y, bags, sizes, sizes.clone()
