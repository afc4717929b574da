"""Pooling, padding and convolutions with arguments that ONNX's own operators do not have."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, where
from torch.nn.functional import pad

from .numerics import fixed
from .table import decomposes

aten = torch.ops.aten
Sizes = Sequence[int]


def _for_each_axis(sizes: Sizes, axes: int) -> list[int]:
    return list(sizes) * (axes // len(sizes))


def _pad_ends(x: Tensor, before: Sizes, after: Sizes) -> Tensor:
    return pad(x, [amount for ends in reversed(list(zip(before, after, strict=True))) for amount in ends])


def _average_pool(
    pool: Callable[..., Tensor], axes: int, x: Tensor, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Tensor:  # fmt: skip
    """The exporter ignores the divisor. With zeros wherever a window may reach, each has the same count to undo."""
    if divisor_override is None:
        return NotImplemented
    kernel, stride, padding = (_for_each_axis(sizes, axes) for sizes in (kernel, stride or kernel, padding))
    after = []
    for size, width, step, margin in zip(x.shape[-axes:], kernel, stride, padding, strict=True):
        steps = (size + 2 * margin - width + (step - 1) * ceil_mode) // step
        after.append(torch.sym_min(steps, (size + margin - 1) // step) * step + width - size - margin)
    return pool(_pad_ends(x, padding, after), kernel, stride) * (math.prod(kernel) / divisor_override)


decomposes(aten.avg_pool2d.default)(partial(_average_pool, aten.avg_pool2d, 2))
decomposes(aten.avg_pool3d.default)(partial(_average_pool, aten.avg_pool3d, 3))


def _adaptive_windows(size: int, count: int) -> tuple[Tensor, Tensor]:
    """The places in each window, of which a short one repeats its last, and which of them are no repeats."""
    longest = max(-(-(i + 1) * fixed(size) // count) - i * size // count for i in range(fixed(count)))
    steps = torch.arange(count)[:, None] * size
    ends = (steps + (size + count - 1)) // count
    places = steps // count + torch.arange(longest)
    return places.minimum(ends - 1), places < ends


def _windows_of(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """The axis comes to run over the windows, and a new last one within them."""
    return x.index_select(axis, places.flatten()).unflatten(axis, places.shape).movedim(axis + 1, -1)


@decomposes(aten._adaptive_avg_pool3d.default)
def _adaptive_average(x: Tensor, counts: Sizes) -> Tensor:
    for axis, count in enumerate(counts, x.ndim - 3):
        places, is_own = _adaptive_windows(x.shape[axis], count)
        is_own = is_own.view(count, *[1] * (x.ndim - axis - 1), -1)
        x = where(is_own, _windows_of(x, axis, places), 0).sum(-1) / is_own.to(x.dtype).sum(-1)
    return x


@decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_maximum(x: Tensor, counts: Sizes) -> tuple[Tensor, Tensor]:
    sizes = x.shape[-len(counts) :]
    if all(size % count == 0 for size, count in zip(sizes, counts, strict=True)):
        return NotImplemented
    indices = torch.arange(math.prod(sizes)).view(sizes).expand_as(x)
    for axis, count in reversed(list(enumerate(counts, x.ndim - len(counts)))):  # so that the first of equals wins
        places, _ = _adaptive_windows(x.shape[axis], count)
        x, best = _windows_of(x, axis, places).max(-1)
        indices = _windows_of(indices, axis, places).gather(-1, best.unsqueeze(-1)).squeeze(-1)
    return x, indices


@decomposes(aten.pad.default)
def _pad(x: Tensor, amounts: Sizes, mode: str = "constant", value: float | None = None) -> Tensor:
    """PyTorch copies the edges before it crops, and ONNX afterwards."""
    crops = [amount if isinstance(amount, int) and amount < 0 else 0 for amount in amounts]
    if mode not in ("reflect", "replicate") or not any(crops):
        return NotImplemented
    return pad(pad(x, [amount - crop for amount, crop in zip(amounts, crops, strict=True)], mode), crops)


@decomposes(aten.convolution.default)
def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, output_padding: Sizes, groups: int,
) -> Any:  # fmt: skip
    """ONNX Runtime refuses an output padding as long as the stride, which a dilation allows."""
    axes = weight.ndim - 2
    stride, padding, extra = (_for_each_axis(sizes, axes) for sizes in (stride, padding, output_padding))
    if not transposed or all(amount < step for amount, step in zip(extra, stride, strict=True)):
        return NotImplemented
    whole = aten.convolution(x, weight, None, stride, [0] * axes, dilation, True, [0] * axes, groups)
    y = _pad_ends(whole, [-margin for margin in padding], [a - b for a, b in zip(extra, padding, strict=True)])
    return y if bias is None else y + bias.view(-1, *[1] * axes)
