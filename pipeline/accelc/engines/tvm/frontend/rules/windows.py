"""Convolutions and pooling, over one or two spatial axes. Their results have the channels last in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import gcd

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, optional_operand

from ...ops import WIDENED, Bytes, Channelwise, ChannelwiseKind, Convolution, ImageWindow, Pair
from ...shapes import Dims, Run, ceil_div
from ...sizes import Dim, is_open, larger, smaller
from ..fusion import Fusion
from ..planner import Planner, Rule, require
from ..values import shape_of
from ..views import View

_FEW_CHANNELS = 16
"""A convolution gathers fewer than these from any layout, while it pads them."""


def _convolution(planner: Planner, node: ir.Node) -> None:
    weights, groups = planner.view(node.inputs[1]), attribute(node, "group", 1)
    filters, channels, *size = weights.shape
    is_depthwise = channels == 1 and 1 < groups == filters
    source = _images(planner, node, any_layout=channels * groups < _FEW_CHANNELS and not is_depthwise)
    weights = weights.reshaped((groups, filters // groups, channels, *_pair(size, 1))).permuted((0, 3, 4, 2, 1))
    convolve(planner, node, source, weights, _biased(planner, node))


def convolve(
    planner: Planner, node: ir.Node, source: View, weights: View, fusion: Fusion, integers: Bytes | None = None
) -> None:
    """`source` is images, and `weights` have the axes (group, y, x, channel, filter)."""
    _, images = fusion.finish(_channels_last(node), as_images)
    _add(planner, _window_of(node, source, weights.shape[1:3]), [*images, source, weights], fusion, integers)


def _add(planner: Planner, window: ImageWindow, views: list[View], fusion: Fusion, integers: Bytes | None) -> None:
    *images, source, weights = views
    groups, *_, channels, filters = weights.shape
    if channels == filters == 1 < groups and window.strides[3] == 1 and (not integers or integers.dot == WIDENED):
        taps = planner.dense(weights.permuted((1, 2, 3, 4, 0)))
        planner.add(Channelwise("convolve", window, fusion.epilogue(images), integers), [*images, source, taps])
        return
    tensors = [view.reshaped((*view.shape[:3], groups, filters)).permuted((3, 0, 1, 2, 4)) for view in images]
    epilogue = fusion.epilogue(tensors)
    if weights.is_known:
        planner.add(Convolution(window, groups, filters, epilogue, arithmetic=integers), [*tensors, source], weights)
    else:
        planner.add(Convolution(window, groups, filters, epilogue, weights.strides), [*tensors, source, weights])


def _transposed_convolution(planner: Planner, node: ir.Node) -> None:
    """The results at every stride-th row and column are a plain convolution, with some of the taps, reversed."""
    weights, groups, source = planner.view(node.inputs[1]), attribute(node, "group", 1), _images(planner, node)
    channels, filters, *size = weights.shape
    whole, fusion = _window_of(node, source, size), _biased(planner, node)
    if attribute(node, "output_shape") or attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        whole = replace(whole, before=_implied_pads(node, whole))
    weights = weights.reshaped((groups, channels // groups, filters, *whole.size)).permuted((0, 3, 4, 1, 2))
    _, images = fusion.finish(_channels_last(node), as_images)
    for down, across in product(*(_combs(whole, axis) for axis in (0, 1))):
        parts = [view.sliced(1, down.results).sliced(2, across.results) for view in images]
        if not all((down.taps, down.sources, across.taps, across.sources)):
            fusion.map(View.of(np.zeros((), np.float32)).broadcast(parts[0].shape), parts)
            continue
        part = source.sliced(1, down.sources).sliced(2, across.sources)
        taps = weights.sliced(1, down.taps).sliced(2, across.taps)
        window = ImageWindow(
            part.shape, whole.strides, (len(down.taps), len(across.taps)), (1, 1), (down.dilation, across.dilation),
            (down.before, across.before), (down.after, across.after), (down.results.count, across.results.count),
        )  # fmt: skip
        _add(planner, window, [*parts, part, taps], fusion, None)


def _implied_pads(node: ir.Node, window: ImageWindow) -> Pair:
    """What a transposed convolution cuts off the start of its results, when it is told only their size."""
    spread = replace(window, places=_pair(window.image[1:3], 1))
    extra, is_upper = _pair(attribute(node, "output_padding", ()), 0), attribute(node, "auto_pad") == "SAME_UPPER"
    totals = (larger(0, spread.reach(axis) + extra[axis] - window.places[axis]) for axis in (0, 1))
    return _pair([(total + (not is_upper)) // 2 for total in totals], 0)


@dataclass(frozen=True)
class _Comb:
    """Along one axis of a transposed convolution, the results that the same taps give, and the window that does so."""

    results: Run
    taps: range
    sources: Run
    dilation: int
    before: int
    after: Dim


def _combs(window: ImageWindow, axis: int) -> Iterator[_Comb]:
    """Tap k takes source i to the result i · step + k · dilation - before."""
    step, dilation, size = window.step[axis], window.dilation[axis], window.image[1 + axis]
    common = gcd(step, dilation)
    for first in range(step if is_open(window.places[axis]) else min(step, window.places[axis])):
        results, shifted = Run(first, ceil_div(window.places[axis] - first, step), step), first + window.before[axis]
        last_tap = max((k for k in range(window.size[axis]) if (shifted - k * dilation) % step == 0), default=-1)
        taps = range(last_tap, -1, -step // common)
        start = (shifted - last_tap * dilation) // step
        end = start + results.count + (len(taps) - 1) * dilation // common
        sources = Run(max(start, 0), smaller(end, size) - max(start, 0))
        yield _Comb(results, taps, sources, dilation // common, max(-start, 0), larger(end - size, 0))


def _pool(planner: Planner, node: ir.Node) -> None:
    kind: ChannelwiseKind = "max"
    if node.op_type == "AveragePool":
        kind = "mean with padding" if attribute(node, "count_include_pad", 0) else "mean"
    source = _images(planner, node)
    epilogue, tensors = Fusion(planner, node.outputs[0]).finish(_channels_last(node), as_images)
    window = _window_of(node, source, attribute(node, "kernel_shape"))
    planner.add(Channelwise(kind, window, epilogue), [*tensors, source])


def _channels_last(node: ir.Node) -> Dims:
    return (0, *range(2, len(shape_of(node.outputs[0]))), 1)


def as_images(view: View) -> View:
    """With the axes (image, y, x, channel). A sequence is an image of one row."""
    return view.reshaped((*view.shape[:2], *_pair(view.shape[2:], 1))).permuted((0, 2, 3, 1))


def _images(planner: Planner, node: ir.Node, any_layout: bool = False) -> View:
    source = planner.floats(node.inputs[0])
    require(len(source.shape) in (3, 4), "windows over one or two axes")
    images = as_images(source)
    return images if any_layout or images.shape[3] == 1 or images.strides[3] == 1 else planner.copy(images)


def _biased(planner: Planner, node: ir.Node) -> Fusion:
    fusion = Fusion(planner, node.outputs[0])
    if (bias := optional_operand(node, 2)) is not None:
        view = planner.view(bias)
        fusion.then("Add", view.reshaped(view.shape + (1,) * (len(shape_of(node.outputs[0])) - 2)))
    return fusion


def _pair(values: Sequence[Dim], missing: int) -> Pair:
    *_, down, across = missing, missing, *values
    return down, across


def _window_of(node: ir.Node, images: View, sides: Sequence[int]) -> ImageWindow:
    size, places = _pair(sides, 1), _pair(shape_of(node.outputs[0])[2:], 1)
    step, dilation = _pair(attribute(node, "strides", ()), 1), _pair(attribute(node, "dilations", ()), 1)
    pads, mode = attribute(node, "pads", ()), attribute(node, "auto_pad", "NOTSET")
    before, after = _pair(pads[: len(pads) // 2], 0), _pair(pads[len(pads) // 2 :], 0)
    strides = (*images.broadcast(images.shape).strides[:3], images.strides[3] if images.shape[3] > 1 else 1)
    window = ImageWindow(images.shape, strides, size, step, dilation, before, after, places)
    if not mode.startswith("SAME"):
        return window
    down, across = (larger(0, window.reach(axis) - images.shape[1 + axis]) for axis in (0, 1))
    less, more = (down // 2, across // 2), (down - down // 2, across - across // 2)
    before, after = (less, more) if mode == "SAME_UPPER" else (more, less)
    return replace(window, before=before, after=after)


RULES: dict[str, Rule] = {
    "AveragePool": _pool,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _pool,
}
