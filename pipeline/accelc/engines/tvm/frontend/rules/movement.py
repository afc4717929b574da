"""Operators that only move elements. Most become views, and no kernel at all.

Gathering, resizing, and padding with the tensor's own values pick elements by a table of indices.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute, optional_operand
from accelc.runtime.errors import EngineError

from ...ops import Access, Count, Epilogue, Guard, Take
from ...shapes import Run, dense_strides
from ...sizes import Dim, bounds, is_open, larger, smaller, usual
from ..fusion import Fusion
from ..network import IndexCheck, origin_of, refusal
from ..open_shapes import run_of, slices_of
from ..planner import Planner, Rule, require
from ..values import content_of, listed, open_content, shape_of
from ..views import View
from .resizing import Table, scales_of, table_of


def _reshape(planner: Planner, node: ir.Node) -> None:
    """Open sizes may multiply to the same number only in the calls that are let through."""
    view, shape = planner.view(node.inputs[0]), shape_of(node.outputs[0])
    dense = None if view.can_reshape(shape) else replace(planner.dense(view), shape=shape, strides=dense_strides(shape))
    planner.views[node.outputs[0]] = dense or view.reshaped(shape)


def _transpose(planner: Planner, node: ir.Node) -> None:
    view = planner.view(node.inputs[0])
    planner.views[node.outputs[0]] = view.permuted(attribute(node, "perm", range(len(view.shape))[::-1]))


def _expand(planner: Planner, node: ir.Node) -> None:
    planner.views[node.outputs[0]] = planner.view(node.inputs[0]).broadcast(shape_of(node.outputs[0]))


def _slice(planner: Planner, node: ir.Node) -> None:
    view = planner.view(node.inputs[0])
    require(all(content_of(value) is not None for value in node.inputs[1:] if value), "parameters that are constant")
    for axis, run in slices_of(node).items():
        require(run.step > 0, "steps that are positive")
        view = view.sliced(axis, run)
    planner.views[node.outputs[0]] = view.reshaped(shape_of(node.outputs[0]))


def _range(planner: Planner, node: ir.Node) -> None:
    require(any(open_content(value) is not None for value in node.inputs), "bounds that are the sizes of axes")
    (start,), _, (step,) = map(listed, node.inputs)
    planner.views[node.outputs[0]] = view = View.new(shape_of(node.outputs[0]), planner.view(node.inputs[2]).dtype)
    planner.add(Count(view.size, start, step, view.dtype.name), [view])


def _split(planner: Planner, node: ir.Node) -> None:
    axis = attribute(node, "axis", 0)
    parts = planner.view(node.inputs[0]).split(axis, [shape_of(value)[axis] for value in node.outputs])
    planner.views.update(zip(node.outputs, parts, strict=True))


def _concat(planner: Planner, node: ir.Node) -> None:
    sources = [planner.view(value) for value in node.inputs]
    largest = max(sources, key=lambda source: usual(source.size))
    axis = attribute(node, "axis")
    order = (
        largest.order if largest.shape[axis] not in (0, 1) or axis == 0 else None
    )  # an axis of size 1 counts as outermost
    planner.views[node.outputs[0]], parts = planner.concatenation(node, largest.dtype, order)
    for source, part in zip(sources, parts, strict=True):
        if source.size and source != part and (source, part) not in planner.shared:
            planner.shared[source, part] = part  # a Concat that extends this one finds it there
            planner.map(source, [part])


def _tile(planner: Planner, node: ir.Node) -> None:
    require(content_of(node.inputs[1]) is not None, "parameters that are constant")
    repeats = listed(node.inputs[1])
    _repeat(planner, node, repeats, [1] * len(repeats))


def _repeat(planner: Planner, node: ir.Node, wholes: Sequence[Dim], elements: Sequence[int]) -> None:
    """Repeats each axis as a whole, and each element along it, by copying a view that has them several times."""
    view = planner.view(node.inputs[0])
    split = tuple(size for sizes in zip(wholes, view.shape, elements, strict=True) for size in sizes)
    repeated = view.reshaped(tuple(size for old in view.shape for size in (1, old, 1))).broadcast(split)
    planner.map(repeated, [planner.place(node.outputs[0], view.order).reshaped(split)])


def _depth_to_space(planner: Planner, node: ir.Node) -> None:
    view, side = planner.view(node.inputs[0]), attribute(node, "blocksize")
    images, channels, height, width = view.shape
    channels //= side**2
    if attribute(node, "mode", "DCR") == "DCR":
        spread = view.reshaped((images, side, side, channels, height, width)).permuted((0, 3, 4, 1, 5, 2))
    else:
        spread = view.reshaped((images, channels, side, side, height, width)).permuted((0, 1, 4, 2, 5, 3))
    planner.map(spread, [planner.place(node.outputs[0], view.order).reshaped(spread.shape)])


def safe_indices(planner: Planner, node: ir.Node, sizes: Sequence[Dim]) -> View:
    """TVM's kernels trust their indices, and would crash on one that is out of range."""
    given = planner.dense(planner.view(node.inputs[1]))
    if node.op_type.endswith("Elements"):
        _require_lines(planner, node)
    if given.is_known and not is_open(*sizes):
        indices, limits = given.array(), np.array(sizes, given.dtype).squeeze()
        if np.any((indices < -limits) | (indices >= limits)):
            raise EngineError(f"A {origin_of(node)} in the graph has a constant index that is out of range.")
        return View.of(indices % limits)
    if (key := (given, *sizes)) in planner.shared:
        return planner.shared[key]
    safe, parts = planner.shared.setdefault(key, View.new(given.shape, given.dtype)), len(sizes)
    for part, size in enumerate(sizes):
        stray = View.new((), np.int64)
        target, source = (view.reshaped((view.size,)).sliced(0, Run(part, view.size - part)) for view in (safe, given))
        planner.add(Guard(given.size // parts, parts, size, given.dtype.name), [target, stray, source])
        planner.network.checks.append(IndexCheck(stray, origin_of(node), size))
    return safe


def _require_lines(planner: Planner, node: ir.Node) -> None:
    """Along every axis but one, the place of an index is itself an index into the source."""
    source, indices, *updates = (planner.view(value).shape for value in node.inputs)
    axis = attribute(node, "axis", 0) % len(source)
    overhangs = any(
        count > size for other, (count, size) in enumerate(zip(indices, source, strict=True)) if other != axis
    )
    if overhangs or any(np.greater(indices, shape).any() for shape in updates):
        raise refusal(origin_of(node), f"indices of the shape {list(indices)} do not fit its other inputs")


def _gather(planner: Planner, node: ir.Node) -> None:
    source = planner.view(node.inputs[0])
    axis = attribute(node, "axis", 0) % len(source.shape)
    if (index := _only_index(planner, node, source.shape[axis])) is not None:
        planner.views[node.outputs[0]] = source.sliced(axis, Run(index, 1)).reshaped(shape_of(node.outputs[0]))
    else:
        indices = safe_indices(planner, node, [source.shape[axis]])
        _take(planner, source, axis, indices.reshaped((*indices.shape, 1)), None, node.outputs[0])


def _gather_elements(planner: Planner, node: ir.Node) -> None:
    source = planner.view(node.inputs[0])
    axis = attribute(node, "axis", 0) % len(source.shape)
    indices = safe_indices(planner, node, [source.shape[axis]])
    epilogue, tensors = Fusion(planner, node.outputs[0]).finish(list(range(len(source.shape))), lambda view: view)
    lines = Access((*source.strides[:axis], 0, *source.strides[axis + 1 :]), source.dtype.name)
    op = Take(lines, source.strides[axis], Access(indices.strides, indices.dtype.name), 1, epilogue)
    planner.add(op, [*tensors, source, indices])


def _only_index(planner: Planner, node: ir.Node, size: Dim) -> Dim | None:
    """If there is just one, and it is in range whatever the sizes."""
    given = planner.view(node.inputs[1]) if open_content(node.inputs[1]) is None else None
    content = given.array() if given and given.is_known else open_content(node.inputs[1])
    if content is None or content.size != 1:
        return None
    index = content.item() + (size if bounds(content.item())[1] < 0 else 0)
    return index if bounds(index)[0] >= 0 and bounds(size - index)[0] > 0 else None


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
        epilogue, tensors = Fusion(planner, result).finish(order, arrange)
        target = tensors[0]
    walks = (
        (source, (*source.strides[before], *(0 for _ in picked), *source.strides[after])),
        (indices, (*(0 for _ in source.shape[before]), *indices.strides[:-1], *(0 for _ in source.shape[after]))),
    )
    own, table = (Access(arrange(replace(v, shape=shape, strides=steps)).strides, v.dtype.name) for v, steps in walks)
    op = Take(own, source.strides[axis], table, taps, epilogue)
    planner.add(op, [*tensors, source, indices, *([weights] if weights else [])])
    return target


def _resample(planner: Planner, node: ir.Node, view: View, tables: dict[int, Table]) -> None:
    """One axis after another."""
    if not tables:
        planner.views[node.outputs[0]] = view
    for left, (axis, (indices, weights)) in enumerate(tables.items(), 1 - len(tables)):
        factors = None if weights is None else View.of(weights.astype(np.float32))
        view = _take(planner, view, axis, View.of(indices.astype(np.int32)), factors, None if left else node.outputs[0])


def _pad(planner: Planner, node: ir.Node) -> None:
    source, mode = planner.view(node.inputs[0]), attribute(node, "mode", "constant")
    rank, pads, axes = len(source.shape), content_of(node.inputs[1]), optional_operand(node, 3)
    pads = planner.constant(node.inputs[1]) if pads is None else pads
    padded = range(rank) if axes is None else (planner.constant(axes) % rank).tolist()
    sides = {axis: side for axis, side in zip(padded, pads.reshape(2, -1).T.tolist(), strict=True) if any(side)}
    for axis, (before, after) in sides.items():  # a negative pad cuts off, before anything is added
        size = source.shape[axis]
        source = source.sliced(axis, run_of(size, larger(-before, 0), larger(size + smaller(after, 0), 0), 1))
        added = shape_of(node.outputs[0])[axis] - source.shape[axis]
        sides[axis] = [(first := smaller(larger(before, 0), added)), added - first]
    if mode != "constant":
        indices = {axis: np.pad(np.arange(source.shape[axis]), side, mode) for axis, side in sides.items()}
        _resample(planner, node, source, {axis: (table[:, None], None) for axis, table in indices.items()})
        return
    filler = planner.view(value) if (value := optional_operand(node, 2)) else View.of(np.zeros((), source.dtype))
    inside = planner.place(node.outputs[0], source.order)
    for axis, (before, after) in sides.items():
        first, inside, last = inside.split(axis, [before, source.shape[axis], after])
        for border in (first, last):
            if border.size:
                planner.map(filler.reshaped(()).broadcast(border.shape), [border])
    if source.size:
        planner.map(source, [inside])


def _resize(planner: Planner, node: ir.Node) -> None:
    is_nearest, shape = attribute(node, "mode", "nearest") == "nearest", shape_of(node.outputs[0])
    source = planner.view(node.inputs[0]) if is_nearest else planner.floats(node.inputs[0])
    sizes = enumerate(zip(source.shape, shape, scales_of(planner, node), strict=True))
    tables = {axis: table_of(node, old, new, scale) for axis, (old, new, scale) in sizes if scale != 1}
    repeats = [new // old for old, new in zip(source.shape, shape, strict=True)]
    copies = [np.arange(size).repeat(count)[:, None] for size, count in zip(source.shape, repeats, strict=True)]
    if all(np.array_equal(indices, copies[axis]) for axis, (indices, _) in tables.items()):
        _repeat(planner, node, [1] * len(shape), repeats)
    else:
        _resample(planner, node, source, dict(reversed(tables.items())))


VIEWS: dict[str, Rule] = {
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Expand": _expand,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
RULES = VIEWS | {"Concat": _concat, "DepthToSpace": _depth_to_space, "Tile": _tile}
RULES |= {"Gather": _gather, "GatherElements": _gather_elements, "Pad": _pad, "Range": _range, "Resize": _resize}
