"""Pooling, resizing, padding and convolutions with arguments that ONNX's own operators do not have."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from onnxscript.function_libs.torch_lib.ops import core
from torch import Tensor, where
from torch.nn.functional import pad

from .numerics import Function, fixed, polynomial
from .table import decomposes, translates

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
    after: list[Any] = []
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


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    near, far = polynomial(distance, (1, 0, -2.5, 1.5)), polynomial(distance, (2, -4, 2.5, -0.5))
    return where(distance < 1, near, where(distance < 2, far, 0))


def _antialiased(
    weigh: Function, radius: int, x: Tensor, counts: Sizes, align_corners: bool,
    scales_h: float | None = None, scales_w: float | None = None,
) -> Tensor:  # fmt: skip
    """The exporter forgets the scales and aligns the corners otherwise, and OpenVINO does not smooth."""
    if not x.is_floating_point() or not all(isinstance(size, int) for size in (*x.shape[2:], *counts)):
        return NotImplemented
    for axis, count, scale in zip((2, 3), counts, (scales_h, scales_w), strict=True):
        if (size := x.shape[axis]) == count:
            continue
        step = ((size - 1) / (count - 1) if count > 1 else 0) if align_corners else 1 / (scale or count / size)
        stretch, centres = max(step, 1), (torch.arange(count)[:, None] + 0.5) * step
        starts = (centres + (0.5 - radius * stretch)).clamp(min=0).long()
        places = starts + torch.arange(math.ceil(2 * radius * stretch) + 1)
        ends = (centres + (0.5 + radius * stretch)).long().clamp(max=size)
        weights = where(places < ends, weigh((places + 0.5 - centres).abs() / stretch), 0)
        total = weights.sum(-1, keepdim=True)
        weights = (weights / where(total == 0, 1, total)).to(x.dtype).view(count, *[1] * (3 - axis), -1)
        x = (_windows_of(x, axis, places.minimum(ends - 1)) * weights).sum(-1)
    return x.clone()


decomposes(aten._upsample_bilinear2d_aa.default)(partial(_antialiased, _triangle, 1))
decomposes(aten._upsample_bicubic2d_aa.default)(partial(_antialiased, _cubic, 2))


translates(aten.grid_sampler_3d.default)(core.aten_grid_sampler)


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
