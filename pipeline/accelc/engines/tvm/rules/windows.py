"""Convolutions and pooling, over one or two spatial axes. Their results have the channels last in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd

import numpy as np
import onnx_ir as ir

from accelc.engines.tvm.fusion import Chain
from accelc.engines.tvm.kernels.channelwise import Channelwise, Kind
from accelc.engines.tvm.kernels.convolution import Convolution
from accelc.engines.tvm.kernels.window import Pair, Window
from accelc.engines.tvm.planner import Planner, Rule, is_float, require, shape_of
from accelc.engines.tvm.views import Dims, View
from accelc.graph.edits import attribute, optional_operand

_FEW_CHANNELS = 16
"""A convolution gathers fewer than these from any layout, while it pads them."""


def _convolution(planner: Planner, node: ir.Node) -> None:
    weights, groups = planner.view(node.inputs[1]), attribute(node, "group", 1)
    filters, channels, *size = weights.shape
    is_depthwise = channels == 1 and 1 < groups == filters
    source = _images(planner, node, any_layout=channels * groups < _FEW_CHANNELS and not is_depthwise)
    window, chain = window_of(node, source, size), _biased(planner, node)
    weights = weights.reshaped((groups, filters // groups, channels, *window.size)).permuted((0, 3, 4, 2, 1))
    chain.fuse()
    _convolve(planner, window, source, weights, chain, [*map(as_images, chain.tensors(channels_last(node)))])


def _convolve(planner: Planner, window: Window, source: View, weights: View, chain: Chain, images: list[View]) -> None:
    """`images` are the chain's tensors, and `weights` have the axes (group, y, x, channel, filter)."""
    groups, *_, channels, filters = weights.shape
    if channels == filters == 1 < groups and window.strides[3] == 1:
        taps = planner.dense(weights.permuted((1, 2, 3, 4, 0)))
        planner.add(Channelwise("convolve", window, chain.epilogue(images)), [*images, source, taps])
        return
    tensors = [by_group(view, groups) for view in images]
    epilogue = chain.epilogue(tensors)
    if weights.is_constant:
        planner.add(Convolution(window, groups, filters, epilogue), [*tensors, source], weights.array())
    else:
        planner.add(Convolution(window, groups, filters, epilogue, weights.strides), [*tensors, source, weights])


def _transposed_convolution(planner: Planner, node: ir.Node) -> None:
    """The results at every stride-th row and column are a plain convolution, with some of the taps, reversed."""
    require(attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID") and not attribute(node, "output_shape"))
    weights, groups, source = planner.view(node.inputs[1]), attribute(node, "group", 1), _images(planner, node)
    channels, filters, *size = weights.shape
    whole, chain = window_of(node, source, size), _biased(planner, node)
    weights = weights.reshaped((groups, channels // groups, filters, *whole.size)).permuted((0, 3, 4, 1, 2))
    chain.fuse()
    images = [*map(as_images, chain.tensors(channels_last(node)))]
    for down, across in product(*(_combs(whole, axis) for axis in (0, 1))):
        parts = [view.sliced(1, down.results).sliced(2, across.results) for view in images]
        if not all((down.taps, down.sources, across.taps, across.sources)):
            planner.map(View.of(np.zeros((), np.float32)).broadcast(parts[0].shape), parts, chain.epilogue(parts))
            continue
        part = source.sliced(1, down.sources).sliced(2, across.sources)
        taps = weights.sliced(1, down.taps).sliced(2, across.taps)
        window = Window(
            part.shape, whole.strides, (len(down.taps), len(across.taps)), (1, 1), (down.dilation, across.dilation),
            (down.before, across.before), (down.after, across.after), (len(down.results), len(across.results)),
        )  # fmt: skip
        _convolve(planner, window, part, taps, chain, parts)


@dataclass(frozen=True)
class _Comb:
    """Along one axis of a transposed convolution, the results that the same taps give, and the window that does so."""

    results: range
    taps: range
    sources: range
    dilation: int
    before: int
    after: int


def _combs(window: Window, axis: int) -> Iterator[_Comb]:
    """Tap k takes source i to the result i · step + k · dilation - before."""
    step, dilation, size = window.step[axis], window.dilation[axis], window.image[1 + axis]
    common = gcd(step, dilation)
    for first in range(min(step, window.places[axis])):
        results, shifted = range(first, window.places[axis], step), first + window.before[axis]
        last_tap = max((k for k in range(window.size[axis]) if (shifted - k * dilation) % step == 0), default=-1)
        taps = range(last_tap, -1, -step // common)
        start = (shifted - last_tap * dilation) // step
        end = start + len(results) + (len(taps) - 1) * dilation // common
        sources = range(max(start, 0), min(end, size))
        yield _Comb(results, taps, sources, dilation // common, max(-start, 0), max(end - size, 0))


def _max_pool(planner: Planner, node: ir.Node) -> None:
    require(not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]))
    _pool(planner, node, "max")


def _average_pool(planner: Planner, node: ir.Node) -> None:
    require(set(attribute(node, "dilations", [1])) == {1})
    _pool(planner, node, "mean with padding" if attribute(node, "count_include_pad", 0) else "mean")


def _pool(planner: Planner, node: ir.Node, kind: Kind) -> None:
    source = _images(planner, node)
    epilogue, tensors = Chain(planner, node.outputs[0]).finish(channels_last(node), as_images)
    window = window_of(node, source, attribute(node, "kernel_shape"))
    planner.add(Channelwise(kind, window, epilogue), [*tensors, source])


def channels_last(node: ir.Node) -> Dims:
    return (0, *range(2, len(shape_of(node.outputs[0]))), 1)


def as_images(view: View) -> View:
    """With the axes (image, y, x, channel). A sequence is an image of one row."""
    return view.reshaped((*view.shape[:2], *_pair(view.shape[2:], 1))).permuted((0, 2, 3, 1))


def by_group(images: View, groups: int) -> View:
    """With the axes (group, image, y, x, filter)."""
    return images.reshaped((*images.shape[:3], groups, images.shape[3] // groups)).permuted((3, 0, 1, 2, 4))


def _images(planner: Planner, node: ir.Node, any_layout: bool = False) -> View:
    source = planner.view(node.inputs[0])
    require(is_float(node.inputs[0]) and len(source.shape) in (3, 4))
    images = as_images(source)
    return images if any_layout or images.shape[3] == 1 or images.strides[3] == 1 else planner.copy(images)


def _biased(planner: Planner, node: ir.Node) -> Chain:
    chain = Chain(planner, node.outputs[0])
    if (bias := optional_operand(node, 2)) is not None:
        view = planner.view(bias)
        chain.then("Add", view.reshaped(view.shape + (1,) * (len(shape_of(node.outputs[0])) - 2)))
    return chain


def _pair(values: Sequence[int], missing: int) -> Pair:
    *_, down, across = missing, missing, *values
    return down, across


def window_of(node: ir.Node, images: View, sides: Sequence[int]) -> Window:
    size, places = _pair(sides, 1), _pair(shape_of(node.outputs[0])[2:], 1)
    step, dilation = _pair(attribute(node, "strides", ()), 1), _pair(attribute(node, "dilations", ()), 1)
    pads, mode = attribute(node, "pads", ()), attribute(node, "auto_pad", "NOTSET")
    before, after = _pair(pads[: len(sides)], 0), _pair(pads[len(sides) :], 0)
    if mode.startswith("SAME"):
        reach = [(places[axis] - 1) * step[axis] + (size[axis] - 1) * dilation[axis] + 1 for axis in (0, 1)]
        totals = [max(0, needed - given) for needed, given in zip(reach, images.shape[1:3], strict=True)]
        less, more = _pair([total // 2 for total in totals], 0), _pair([total - total // 2 for total in totals], 0)
        before, after = (less, more) if mode == "SAME_UPPER" else (more, less)
    strides = (*images.broadcast(images.shape).strides[:3], images.strides[3] if images.shape[3] > 1 else 1)
    return Window(images.shape, strides, size, step, dilation, before, after, places)


RULES: dict[str, Rule] = {
    "AveragePool": _average_pool,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _max_pool,
}
