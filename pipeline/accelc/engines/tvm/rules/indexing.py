"""Operators that pick elements by a table of indices: gathering, resizing, and padding with the tensor's own values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from accelc.engines.tvm.fusion import Chain
from accelc.engines.tvm.kernels.base import Access
from accelc.engines.tvm.kernels.elementwise import Guard, Take
from accelc.engines.tvm.kernels.epilogue import Epilogue
from accelc.engines.tvm.network import IndexCheck
from accelc.engines.tvm.planner import Planner, Rule, is_float, require, shape_of
from accelc.engines.tvm.views import View
from accelc.graph.edits import attribute, optional_operand
from accelc.runtime.errors import EngineError
from accelc.runtime.tensors import Array

_Table = tuple[Array, Array | None]
"""For each place along an axis, the indices of its taps, and their weights if there are several."""


def safe_indices(planner: Planner, node: ir.Node, sizes: Sequence[int]) -> View:
    """TVM's kernels trust their indices, and would crash on one that is out of range."""
    given = planner.dense(planner.view(node.inputs[1]))
    if given.is_constant:
        indices, limits = given.array(), np.array(sizes, given.dtype).squeeze()
        if np.any((indices < -limits) | (indices >= limits)):
            raise EngineError(f"A {node.op_type} in the graph has a constant index that is out of range.")
        return View.of(indices % limits)
    safe, parts = View.new(given.shape, given.dtype), len(sizes)
    for part, size in enumerate(sizes):
        stray = View.new((), np.int64)
        target, source = (view.reshaped((view.size,)).sliced(0, range(part, view.size)) for view in (safe, given))
        planner.add(Guard(given.size // parts, parts, size, given.dtype.name), [target, stray, source])
        planner.network.checks.append(IndexCheck(stray, node.op_type, size))
    return safe


def _gather(planner: Planner, node: ir.Node) -> None:
    source = planner.view(node.inputs[0])
    axis = attribute(node, "axis", 0) % len(source.shape)
    indices = safe_indices(planner, node, [source.shape[axis]])
    if indices.is_constant and indices.size == 1:
        index = indices.array().item()
        planner.views[node.outputs[0]] = source.sliced(axis, range(index, index + 1)).reshaped(
            shape_of(node.outputs[0])
        )
    else:
        _take(planner, source, axis, indices.reshaped((*indices.shape, 1)), None, node.outputs[0])


def _take(
    planner: Planner, source: View, axis: int, indices: View, weights: View | None, result: ir.Value | None
) -> View:
    """The last axis of `indices` is the taps. The result keeps the source's layout, and is a new one if not given."""
    *picked, taps = indices.shape
    before, after = slice(axis), slice(axis + 1, None)
    shape = (*source.shape[before], *picked, *source.shape[after])
    new_axes = [[old + (len(picked) - 1) * (old > axis)] for old in range(len(source.shape))]
    new_axes[axis] = list(range(axis, axis + len(picked)))
    order = [new for old in source.order for new in new_axes[old]]

    def arrange(view: View) -> View:
        return view.permuted(order) if shape else view.reshaped((1,))

    if result is None:
        tensors = [arrange(target := View.new(shape, source.dtype, order))]
        epilogue = Epilogue(tensors[0].shape, (Access(tensors[0].strides, source.dtype.name),))
    else:
        epilogue, tensors = Chain(planner, result).finish(order, arrange)
        target = tensors[0]
    walks = (
        (source, (*source.strides[before], *(0 for _ in picked), *source.strides[after])),
        (indices, (*(0 for _ in source.shape[before]), *indices.strides[:-1], *(0 for _ in source.shape[after]))),
    )
    own, table = (Access(arrange(replace(v, shape=shape, strides=steps)).strides, v.dtype.name) for v, steps in walks)
    kernel = Take(own, source.strides[axis], table, taps, epilogue)
    planner.add(kernel, [*tensors, source, indices, *([weights] if weights else [])])
    return target


def _resample(planner: Planner, node: ir.Node, tables: dict[int, _Table]) -> None:
    """One axis after another."""
    view = planner.view(node.inputs[0])
    if not tables:
        planner.views[node.outputs[0]] = view
    for left, (axis, (indices, weights)) in enumerate(tables.items(), 1 - len(tables)):
        factors = None if weights is None else View.of(weights.astype(np.float32))
        view = _take(planner, view, axis, View.of(indices.astype(np.int32)), factors, None if left else node.outputs[0])


def _pad(planner: Planner, node: ir.Node) -> None:
    source, mode = planner.view(node.inputs[0]), attribute(node, "mode", "constant")
    rank, pads, axes = len(source.shape), planner.constant(node.inputs[1]), optional_operand(node, 3)
    listed = range(rank) if axes is None else (planner.constant(axes) % rank).tolist()
    sides = {axis: side for axis, side in zip(listed, pads.reshape(2, -1).T.tolist(), strict=True) if any(side)}
    require(pads.min() >= 0)
    if mode != "constant":
        indices = {axis: np.pad(np.arange(source.shape[axis]), side, mode) for axis, side in sides.items()}
        _resample(planner, node, {axis: (table[:, None], None) for axis, table in indices.items()})
        return
    filler = planner.view(value) if (value := optional_operand(node, 2)) else View.of(np.zeros((), source.dtype))
    inside = planner.place(node.outputs[0], source.order)
    for axis, (before, after) in sides.items():
        first, inside, last = inside.split(axis, [before, source.shape[axis], after])
        for border in (first, last):
            if border.size:
                planner.map(filler.reshaped(()).broadcast(border.shape), [border])
    planner.map(source, [inside])


def _resize(planner: Planner, node: ir.Node) -> None:
    source, shape = planner.view(node.inputs[0]), shape_of(node.outputs[0])
    require(is_float(node.inputs[0]) and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch")
    require(not attribute(node, "antialias", 0) and not attribute(node, "exclude_outside", 0))
    scales = np.divide(shape, source.shape).astype(np.float32)
    if (given := optional_operand(node, 2)) is not None and planner.constant(given).size:
        scales[list(attribute(node, "axes", range(len(shape))))] = planner.constant(given)
    sizes = enumerate(zip(source.shape, shape, scales, strict=True))
    tables = {axis: _taps(node, _places(node, old, new, scale), old) for axis, (old, new, scale) in sizes if scale != 1}
    repeats = [new // old for old, new in zip(source.shape, shape, strict=True)]
    copies = [np.arange(size).repeat(count)[:, None] for size, count in zip(source.shape, repeats, strict=True)]
    if all(np.array_equal(indices, copies[axis]) for axis, (indices, _) in tables.items()):
        _repeat(planner, node, repeats)
    else:
        _resample(planner, node, dict(reversed(tables.items())))


def _repeat(planner: Planner, node: ir.Node, repeats: Sequence[int]) -> None:
    """Each element, by copying a view that has it several times."""
    source = planner.view(node.inputs[0])
    split = tuple(size for pair in zip(source.shape, repeats, strict=True) for size in pair)
    repeated = source.reshaped(tuple(size for old in source.shape for size in (old, 1))).broadcast(split)
    planner.map(repeated, [planner.place(node.outputs[0], source.order).reshaped(split)])


def _places(node: ir.Node, old: int, new: int, scale: np.float32) -> Array:
    """Where each place of the result lies in the source. In float32, so that ties fall as in other engines."""
    mode, places = attribute(node, "coordinate_transformation_mode", "half_pixel"), np.arange(new, dtype=np.float32)
    require(mode in ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"))
    if mode == "align_corners" or (mode == "pytorch_half_pixel" and new == 1):
        return places * (old - 1) / max(new - 1, 1)
    return places / scale if mode == "asymmetric" else (places + 0.5) / scale - 0.5


def _taps(node: ir.Node, places: Array, size: int) -> _Table:
    mode, places = attribute(node, "mode", "nearest"), places[:, None]
    if mode == "nearest":
        rounded = {
            "ceil": np.ceil(places),
            "floor": np.floor(places),
            "round_prefer_ceil": np.floor(places + 0.5),
            "round_prefer_floor": np.ceil(places - 0.5),
        }
        return rounded[attribute(node, "nearest_mode", "round_prefer_floor")].clip(0, size - 1), None
    indices = np.floor(places) + (np.arange(2) if mode == "linear" else np.arange(-1, 3))
    distances, a = np.abs(indices - places), attribute(node, "cubic_coeff_a", -0.75)
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distances), a * np.polyval([1, -5, 8, -4], distances)
    return indices.clip(0, size - 1), 1 - distances if mode == "linear" else np.where(distances <= 1, near, far)


RULES: dict[str, Rule] = {"Gather": _gather, "Pad": _pad, "Resize": _resize}
