"""Windows over any number of axes, by a table of the elements that each one covers, or plane by plane."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import inf, prod
from typing import Any

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, constant, operand, optional_operand
from accelc.graph.writer import Writer
from accelc.runtime.tensors import Array

from ...shapes import Dims, ceil_div
from ...sizes import is_open
from ..network import origin_of, refusal
from ..speller import Spelling
from ..values import shape_of
from .common import dtype_of, ints, is_float, needs_further_results, reshaped, sliced


@dataclass(frozen=True)
class _Taps:
    """Each table has the axes (place, tap)."""

    positions: Array
    """In the flattened image. A tap outside it repeats its window's first."""
    inside: Array
    padded: Array
    """Whether it is inside the image or its padding, and not an overhang."""

    @classmethod
    def of(cls, node: ir.Node, image: Dims, window: Sequence[int], places: Dims) -> "_Taps":
        rank = len(image)
        steps, dilations = (np.array(attribute(node, name, [1] * rank)) for name in ("strides", "dilations"))
        before, after = np.reshape(attribute(node, "pads", [0] * 2 * rank), (2, -1))
        if (mode := attribute(node, "auto_pad", "NOTSET")).startswith("SAME"):
            total = np.maximum(0, np.subtract(places, 1) * steps + np.subtract(window, 1) * dilations + 1 - image)
            before = (total + (mode == "SAME_LOWER")) // 2
            after = total - before
        starts, offsets = (np.indices(shape).reshape(rank, -1).T for shape in (places, window))
        points = starts[:, None] * steps + offsets * dilations - before
        inside = ((points >= 0) & (points < image)).all(-1)
        positions = np.ravel_multi_index(tuple(np.moveaxis(points, -1, 0)), image, "clip").astype(np.int64)
        first = np.take_along_axis(positions, inside.argmax(1, keepdims=True), 1)
        return cls(np.where(inside, positions, first), inside, (points < image + after).all(-1))


def _pool(write: Writer, node: ir.Node) -> list[ir.Value] | None:
    x, shape = operand(node, 0), shape_of(node.outputs[0])
    if not _needs_a_table(node):
        return [_pool_in_turn(write, node)] if node.op_type != "LpPool" and is_float(x) and _has_planes(node) else None
    images, channels, *image = shape_of(x)
    taps = _Taps.of(node, tuple(image), attribute(node, "kernel_shape"), shape[2:])
    if _is_dilated(node) and attribute(node, "count_include_pad", 0) and not taps.padded.all():
        raise refusal(origin_of(node), "engines disagree on the mean of a dilated window that overhangs the padding")
    terms = write("Gather", reshaped(write, x, images, channels, -1), taps.positions, axis=2)
    if node.op_type != "MaxPool":
        return [reshaped(write, _sum(write, node, write("Where", taps.inside, terms, 0), taps), *shape)]
    terms = write("Where", taps.inside, terms, -inf if is_float(x) else np.iinfo(dtype_of(x)).min)
    largest = write("ReduceMax", terms, ints(-1))
    if not needs_further_results(node):
        return [reshaped(write, largest, *shape)]
    tap = write("ArgMax", terms, axis=-1)
    if is_float(x):  # PyTorch names the last NaN
        tap = write("Where", write("IsNaN", largest), write("ArgMax", terms, axis=-1, select_last_index=1), tap)
    numbers = np.arange(prod(image), dtype=np.int64).reshape(
        image, order="F" if attribute(node, "storage_order") else "C"
    )
    rows = np.arange(0, taps.positions.size, taps.positions.shape[1], dtype=np.int64)[:, None]
    position = write("Gather", numbers.ravel()[taps.positions.ravel()], write("Add", tap, rows))
    planes = prod(image) * np.arange(images * channels, dtype=np.int64).reshape(images, channels, 1, 1)
    return [reshaped(write, value, *shape) for value in (largest, write("Add", position, planes))]


def _pool_in_turn(write: Writer, node: ir.Node) -> ir.Value:
    """Over three axes: within each plane, and then across the planes."""
    (images, channels, planes, *_), shape = shape_of(operand(node, 0)), shape_of(node.outputs[0])
    own = {"count_include_pad": attribute(node, "count_include_pad", 0)} if node.op_type == "AveragePool" else {}
    (step, dilation, before, after), window = _split_window(node)
    size, *sizes = attribute(node, "kernel_shape")
    across = {"strides": [step, 1], "dilations": [dilation, 1], "pads": [before, 0, after, 0]}
    within = write(node.op_type, _planes_of(write, _channels_last(write, node)), kernel_shape=sizes, **window, **own)
    stacked = reshaped(write, write("Transpose", within, perm=[0, 2, 3, 1]), images, planes, -1, channels)
    lines = write("Transpose", stacked, perm=[0, 3, 1, 2])
    return reshaped(write, write(node.op_type, lines, kernel_shape=[size, 1], **across, **own), *shape)


def _has_planes(node: ir.Node) -> bool:
    """Whether it is over three fixed axes, and states its padding."""
    shape, is_same = shape_of(operand(node, 0)), attribute(node, "auto_pad", "NOTSET").startswith("SAME")
    return len(shape) == 5 and not (is_open(*shape) or is_same or attribute(node, "output_shape"))


def _split_window(node: ir.Node) -> tuple[Dims, dict[str, Any]]:
    """The step, dilation and two paddings across the planes, and the attributes for within one."""
    (step, *steps), (dilation, *dilations) = (attribute(node, name, [1] * 3) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 6)
    return (step, dilation, *pads[::3]), {"strides": steps, "dilations": dilations, "pads": [*pads[1:3], *pads[4:]]}


def _channels_last(write: Writer, node: ir.Node) -> ir.Value:
    return write("Transpose", operand(node, 0), perm=[0, 2, 3, 4, 1])


def _planes_of(write: Writer, volumes: ir.Value) -> ir.Value:
    """As a batch of images."""
    return write("Transpose", reshaped(write, volumes, -1, *shape_of(volumes)[2:]), perm=[0, 3, 1, 2])


def _is_dilated(pool: ir.Node) -> bool:
    return set(attribute(pool, "dilations", [1])) != {1}


def _needs_a_table(pool: ir.Node) -> bool:
    x = operand(pool, 0)
    if needs_further_results(pool) or (_is_dilated(pool) and pool.op_type != "MaxPool"):
        return True
    if pool.op_type != "LpPool" and x.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) and len(shape_of(x)) <= 4:
        return False
    has_uneven_ends = attribute(pool, "ceil_mode", 0) or attribute(pool, "auto_pad", "NOTSET").startswith("SAME")
    return bool(has_uneven_ends or len(shape_of(x)) > 5)  # which TVM's own pooling gets wrong


def _sum(write: Writer, pool: ir.Node, terms: ir.Value, taps: _Taps) -> ir.Value:
    if pool.op_type == "LpPool":
        p = attribute(pool, "p", 2)
        return write("Pow", write("ReduceSum", write("Pow", write("Abs", terms), p), ints(-1)), 1 / p)
    counted = taps.padded if attribute(pool, "count_include_pad", 0) else taps.inside
    return write("Div", write("ReduceSum", terms, ints(-1)), counted.sum(1, keepdims=True).astype(dtype_of(terms)))


def _convolution(write: Writer, node: ir.Node) -> ir.Value | None:
    """Over three axes: for each tap along the first, a convolution of the planes that it meets, as a batch."""
    if not _has_planes(node):
        return None
    weights, (images, filters, planes, *places) = operand(node, 1), shape_of(node.outputs[0])
    x, ((step, dilation, *pads), window) = _channels_last(write, node), _split_window(node)
    if any(pads):
        x = write("Pad", x, ints(*pads), None, ints(1))
    total = None
    for tap in range(shape_of(weights)[2]):
        first = tap * dilation
        met = write("Slice", x, ints(first), ints(first + (planes - 1) * step + 1), ints(1), ints(step))
        own, bias = write("Gather", weights, np.array(tap), axis=2), None if tap else optional_operand(node, 2)
        term = write("Conv", _planes_of(write, met), own, bias, group=attribute(node, "group", 1), **window)
        total = term if total is None else write("Add", total, term)
    assert total is not None
    return write("Transpose", reshaped(write, total, images, planes, filters, *places), perm=[0, 2, 1, 3, 4])


def _transposed_convolution(write: Writer, node: ir.Node) -> ir.Value | None:
    is_same = attribute(node, "auto_pad", "NOTSET").startswith("SAME") and not attribute(node, "output_shape")
    if is_same and any(attribute(node, "output_padding", ())):
        raise refusal(origin_of(node), "engines disagree on its size when it has both auto_pad and output_padding")
    return _spread_planes(write, node) if _has_planes(node) else None


def _spread_planes(write: Writer, node: ir.Node) -> ir.Value:
    """Over three axes: tap k takes plane i to i · step + k · dilation, so the taps of each remainder add up alone."""
    weights, (images, filters, planes, *places) = operand(node, 1), shape_of(node.outputs[0])
    batch, ((step, dilation, before, _), window) = _planes_of(write, _channels_last(write, node)), _split_window(node)
    window |= {"group": attribute(node, "group", 1), "output_padding": attribute(node, "output_padding", [0] * 3)[1:]}
    length, combs = ceil_div(before + planes, step), [list[ir.Value]() for _ in range(step)]
    for tap in range(shape_of(weights)[2]):
        shift, remainder = divmod(tap * dilation, step)
        if (kept := min(length - shift, shape_of(operand(node, 0))[2])) > 0:
            spread = write("ConvTranspose", batch, write("Gather", weights, np.array(tap), axis=2), **window)
            term = reshaped(write, write("Transpose", spread, perm=[0, 2, 3, 1]), images, -1, 1, *places, filters)
            term, ends = sliced(write, term, 1, 0, kept), ints(shift, length - shift - kept)
            combs[remainder].append(write("Pad", term, ends, None, ints(1)) if ends.any() else term)
    nothing = partial(write, "Expand", np.zeros((), dtype_of(weights)), ints(images, length, 1, *places, filters))
    joined = write("Concat", *(reduce(partial(write, "Add"), comb) if comb else nothing() for comb in combs), axis=2)
    volumes = sliced(write, reshaped(write, joined, images, -1, *places, filters), 1, before, before + planes)
    bias = optional_operand(node, 2)
    return write("Transpose", volumes if bias is None else write("Add", volumes, bias), perm=[0, 4, 1, 2, 3])


def _zeros(write: Writer, *shape: int) -> ir.Value:
    return write("Expand", 0, ints(*shape))


def _columns_to_image(write: Writer, node: ir.Node) -> ir.Value | None:
    """What falls into the padding is added to one further element, which is then dropped."""
    image, window = constant(operand(node, 1)), constant(operand(node, 2))
    if image is None or window is None:
        return None
    steps, dilations = (attribute(node, name, 1) for name in ("strides", "dilations"))
    padding = np.reshape(attribute(node, "pads", (0, 0)), (2, -1)).sum(0)
    places = (image + padding - (window - 1) * dilations - 1) // steps + 1
    taps, size = _Taps.of(node, tuple(image), window.tolist(), tuple(places)), int(image.prod())
    terms = write("Transpose", reshaped(write, operand(node, 0), -1, taps.positions.size))
    rows = np.where(taps.inside, taps.positions, size).T.reshape(-1, 1)
    sums = write("ScatterND", _zeros(write, size + 1, shape_of(terms)[1]), rows, terms, reduction="add")
    return reshaped(
        write, write("Transpose", sliced(write, sums, 0, 0, size)), shape_of(operand(node, 0))[0], -1, *image
    )


def _unpool(write: Writer, node: ir.Node) -> ir.Value | None:
    """Engines disagree on what the indices mean in an output whose shape is given."""
    if optional_operand(node, 2):
        return None
    shape, (values, indices) = shape_of(node.outputs[0]), (reshaped(write, operand(node, n), -1) for n in (0, 1))
    return reshaped(write, write("ScatterElements", _zeros(write, prod(shape)), indices, values), *shape)


SPELLINGS: dict[str, Spelling] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    "Col2Im": _columns_to_image,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxUnpool": _unpool,
}
