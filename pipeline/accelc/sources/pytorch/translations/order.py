"""Medians, modes, searches and histograms, which rest on sorting."""

import math
from typing import Any

import torch
from torch import Tensor, where

from .numerics import fixed, positions
from .table import decomposes

aten = torch.ops.aten
Pair = tuple[Tensor, Tensor]


def _is_nan(x: Tensor) -> Tensor:
    return x.isnan() if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


def _ascending(x: Tensor, dim: int) -> Tensor:
    """The indices that sort it, with NaN last. ONNX does not say where TopK puts one."""
    if not x.is_floating_point():
        return x.argsort(dim)
    order = where(x.isnan(), math.inf, x).argsort(dim)
    return order.gather(dim, x.isnan().to(x.dtype).gather(dim, order).argsort(dim))


@decomposes(aten.sort.stable)
def _stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Pair:
    """TopK is always stable."""
    return x.sort(dim, descending)


def _picked(x: Tensor, dim: int, index: Tensor, keepdim: bool) -> Pair:
    values = x.gather(dim, index)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


def _of_scalar(x: Tensor) -> Pair:
    return x.clone(), positions(x, 0)


@decomposes(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    return _picked(x, dim, _ascending(x, dim).narrow(dim, k - 1, 1), keepdim) if x.ndim else _of_scalar(x)


@decomposes(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    if not x.ndim:
        return _of_scalar(x)
    numbers = (~_is_nan(x)).sum(dim, keepdim=True)
    rank = where(numbers < x.shape[dim], numbers, (x.shape[dim] - 1) // 2)  # the first NaN, if there is one
    return _picked(x, dim, _ascending(x, dim).gather(dim, rank), keepdim)


@decomposes(aten.nanmedian.dim)
def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    if not x.ndim:
        return _of_scalar(x)
    rank = ((~_is_nan(x)).sum(dim, keepdim=True) - 1).clamp(min=0) // 2
    return _picked(x, dim, _ascending(x, dim).gather(dim, rank), keepdim)


decomposes(aten.median.default)(lambda x: _median(x.reshape(-1), 0)[0])
decomposes(aten.nanmedian.default)(lambda x: _nanmedian(x.reshape(-1), 0)[0])


@decomposes(aten.mode.default)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    """The last place of the smallest of the commonest values, where its run in sorted order ends."""
    if not x.ndim:
        return _of_scalar(x)
    order, places = _ascending(x, dim), positions(x, dim)
    ordered = x.gather(dim, order)
    run_starts = where(ordered != ordered.roll(1, dim), places, 0).cummax(dim).values
    return _picked(x, dim, order.gather(dim, (places - run_starts).argmax(dim, keepdim=True)), keepdim)


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    ordered: Tensor, values: Tensor | float, *,
    out_int32: bool = False, right: bool = False, side: str | None = None, sorter: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """By bisection."""
    values = values if isinstance(values, Tensor) else torch.full((), values)
    ordered = ordered if sorter is None else ordered.gather(-1, sorter)
    sought = values.reshape(-1) if ordered.ndim == 1 else values
    length, is_past = fixed(ordered.shape[-1]), torch.gt if right or side == "right" else torch.ge
    count = torch.zeros_like(sought, dtype=torch.int64)
    for bit in reversed(range(length.bit_length())):
        further = (count + (1 << bit)).clamp(max=length)
        count = where(is_past(ordered.gather(-1, further - 1), sought), count, further)
    return count.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


@decomposes(aten.repeat_interleave.Tensor)
def _repeat_interleave(counts: Tensor, *, output_size: int | None = None) -> Any:
    if output_size is None:
        return NotImplemented
    return _searchsorted(counts.cumsum(0), torch.arange(output_size), right=True).to(counts.dtype)


@decomposes(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    flat = _searchsorted((x != 0).reshape(-1).cumsum(0), torch.arange(1, size + 1))[:, None]
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    places = [flat // stride % length for stride, length in zip(strides, x.shape, strict=True)]
    return where(flat < x.numel(), torch.cat(places, 1), fill_value)


def _counted(bins: Tensor, count: int, is_inside: Tensor, weights: Tensor) -> Tensor:
    bins = where(is_inside, bins, 0).clamp(max=count - 1).long().reshape(-1)
    return weights.new_zeros(count).scatter_add(0, bins, where(is_inside, weights, 0).reshape(-1))


@decomposes(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min != max:
        return NotImplemented
    low, high = x.min(), x.max()
    low, high = where(low == high, low - 1, low), where(low == high, high + 1, high)
    return _counted((x - low) * bins / (high - low), bins, ~x.isnan(), torch.ones_like(x))


@decomposes(aten.histogram.bins_tensor)
def _histogram(x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False) -> Pair:
    bins, is_inside = _searchsorted(edges, x, right=True) - 1, (x >= edges[0]) & (x <= edges[-1])
    counts = _counted(bins, len(edges) - 1, is_inside, torch.ones_like(x) if weight is None else weight)
    return counts / counts.sum() / edges.diff() if density else counts, edges.clone()


@decomposes(aten.histogram.bin_ct)
def _even_histogram(
    x: Tensor, bins: int = 100, *, range: list[float] | None = None, weight: Tensor | None = None, density: bool = False
) -> Pair:
    low, high = (x.new_full((), end) for end in range) if range else (x.min(), x.max())
    low, high = where(low == high, low - 0.5, low), where(low == high, high + 0.5, high)
    edges = low.lerp(high, torch.linspace(0, 1, bins + 1, dtype=x.dtype))
    return _histogram(x, edges, weight=weight, density=density)
