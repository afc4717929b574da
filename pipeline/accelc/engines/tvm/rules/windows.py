"""Convolutions and pooling, over one or two spatial axes. Their results have the channels last in memory."""

from collections.abc import Sequence

import onnx_ir as ir

from accelc.engines.tvm.fusion import Chain
from accelc.engines.tvm.kernels.channelwise import Channelwise, Kind
from accelc.engines.tvm.kernels.convolution import Convolution
from accelc.engines.tvm.kernels.product import Product
from accelc.engines.tvm.kernels.tiles import Axes
from accelc.engines.tvm.kernels.window import Pair, Window
from accelc.engines.tvm.planner import Planner, Rule, attribute, is_float, optional_input, require, shape_of
from accelc.engines.tvm.views import Dims, View

_FEW_CHANNELS = 16
"""A convolution gathers fewer than these from any layout, while it pads them."""


def _convolution(planner: Planner, node: ir.Node) -> None:
    weights, groups = planner.constant(node.inputs[1]), attribute(node, "group", 1)
    filters, channels, *size = weights.shape
    is_depthwise = channels == 1 and 1 < groups == filters
    source = _images(planner, node, any_layout=channels * groups < _FEW_CHANNELS and not is_depthwise)
    window, chain = _window(node, source, size), _biased(planner, node)
    weights = weights.reshape(groups, filters // groups, channels, *window.size).transpose(0, 3, 4, 2, 1)
    if is_depthwise:
        epilogue, tensors = chain.finish(_channels_last(node), _as_images)
        planner.add(Channelwise("convolve", window, epilogue), [*tensors, source], weights.reshape(filters, -1).T)
        return

    def by_group(view: View) -> View:
        images = _as_images(view)
        return images.reshaped((*images.shape[:3], groups, filters // groups)).permuted((3, 0, 1, 2, 4))

    epilogue, tensors = chain.finish(_channels_last(node), by_group)
    planner.add(Convolution(window, groups, filters // groups, epilogue), [*tensors, source], weights)


def _transposed_convolution(planner: Planner, node: ir.Node) -> None:
    """Where the windows tile the result, each place in a window is a matrix product of its own."""
    weights = planner.constant(node.inputs[1])
    channels, filters, *size = weights.shape
    given = planner.view(node.inputs[0]).shape[2:]
    require(attribute(node, "group", 1) == 1 and list(attribute(node, "strides", [1] * len(size))) == size)
    require(shape_of(node.outputs[0])[2:] == tuple(places * side for places, side in zip(given, size, strict=True)))
    require(not any(attribute(node, "pads", ())) and set(attribute(node, "dilations", [1])) == {1})
    source, (down, across) = _images(planner, node), _pair(size, 1)
    images, height, width, _ = source.shape
    weights = weights.reshape(channels, filters, down, across).transpose(2, 3, 0, 1)

    def by_place(view: View) -> View:
        return _as_images(view).reshaped((images, height, down, width, across, filters)).permuted((2, 4, 0, 1, 3, 5))

    epilogue, tensors = _biased(planner, node).finish(_channels_last(node), by_place)
    rows, depth = Axes.of(source.shape[:3], source.strides[:3]), Axes((channels,), (1,))
    planner.add(Product(Axes((down * across,), (0,)), rows, depth, filters, epilogue), [*tensors, source], weights)


def _max_pool(planner: Planner, node: ir.Node) -> None:
    require(not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]))
    _pool(planner, node, "max")


def _average_pool(planner: Planner, node: ir.Node) -> None:
    require(set(attribute(node, "dilations", [1])) == {1})
    _pool(planner, node, "mean with padding" if attribute(node, "count_include_pad", 0) else "mean")


def _pool(planner: Planner, node: ir.Node, kind: Kind) -> None:
    source = _images(planner, node)
    epilogue, tensors = Chain(planner, node.outputs[0]).finish(_channels_last(node), _as_images)
    window = _window(node, source, attribute(node, "kernel_shape"))
    planner.add(Channelwise(kind, window, epilogue), [*tensors, source])


def _channels_last(node: ir.Node) -> Dims:
    return (0, *range(2, len(shape_of(node.outputs[0]))), 1)


def _as_images(view: View) -> View:
    """With the axes (image, y, x, channel). A sequence is an image of one row."""
    return view.reshaped((*view.shape[:2], *_pair(view.shape[2:], 1))).permuted((0, 2, 3, 1))


def _images(planner: Planner, node: ir.Node, any_layout: bool = False) -> View:
    source = planner.view(node.inputs[0])
    require(is_float(node.inputs[0]) and len(source.shape) in (3, 4))
    images = _as_images(source)
    return images if any_layout or images.shape[3] == 1 or images.strides[3] == 1 else planner.copy(images)


def _biased(planner: Planner, node: ir.Node) -> Chain:
    chain = Chain(planner, node.outputs[0])
    if (bias := optional_input(node, 2)) is not None:
        view = planner.view(bias)
        chain.then("Add", view.reshaped(view.shape + (1,) * (len(shape_of(node.outputs[0])) - 2)))
    return chain


def _pair(values: Sequence[int], missing: int) -> Pair:
    *_, down, across = missing, missing, *values
    return down, across


def _window(node: ir.Node, images: View, sides: Sequence[int]) -> Window:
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
