"""Keeps track, while a graph is lowered, of where each of its values lies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import attribute
from accelc.runtime.tensors import Array

from ..ops import Access, Count, Epilogue, Map, Op
from ..shapes import Run, coalesce
from ..sizes import Dim, is_open
from . import DeviceTraits
from .network import Launch, LoweredNetwork
from .stored import recipe_of
from .values import open_content, shape_of
from .views import View


class NoTemplateError(Exception):
    """A rule does not cover this form of its operator, which is left to Relax. The message tells the user why."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise NoTemplateError(f"its templates take only {what}")


class Planner:
    def __init__(self, nodes: Sequence[ir.Node], traits: DeviceTraits) -> None:
        self.traits = traits
        self.network = LoweredNetwork()
        self.positions = {node: position for position, node in enumerate(nodes)}
        self.views: dict[ir.Value, View] = {}
        self.fused: set[ir.Node] = set()
        """Nodes that an earlier kernel's epilogue has computed."""
        self.scales: dict[ir.Value, float] = {}
        """Factors that these values still lack, and that the products which use them will apply."""
        self.nodes: list[ir.Node] = []
        """The node being lowered, and those that have been fused with it."""
        self.shared: dict[object, View] = {}
        """What several nodes would each compute from the same value, under keys of the rules' own."""
        self._wholes: dict[ir.Node, View] = {}

    def knows(self, value: ir.Value) -> bool:
        return value in self.views or value.const_value is not None

    def view(self, value: ir.Value | None) -> View:
        assert value is not None
        if value not in self.views:
            if (sizes := open_content(value)) is not None and value.dtype:
                self.views[value] = self.sizes_as_data(sizes.ravel().tolist(), value.dtype.numpy()).reshaped(
                    sizes.shape
                )
            else:
                assert value.const_value is not None
                self.views[value] = View.of(value.const_value.numpy(), recipe_of(value.const_value))
        return self.views[value]

    def sizes_as_data(self, sizes: Sequence[Dim], dtype: Any) -> View:
        view = View.new((len(sizes),), dtype)
        for size, part in zip(sizes, view.split(0, [1] * len(sizes)), strict=True):
            self.add(Count(1, size, 0, view.dtype.name), [part])
        return view

    def reciprocal(self, count: Dim) -> tuple[str, View | float]:
        """The step of an epilogue that divides by a size."""
        return ("Div", self.sizes_as_data([count], np.float32).reshaped(())) if is_open(count) else ("Mul", 1 / count)

    def is_float(self, value: ir.Value | None) -> bool:
        dtype = value and value.dtype
        return dtype == ir.DataType.FLOAT or (self.traits.half and dtype == ir.DataType.FLOAT16)

    def floats(self, value: ir.Value | None) -> View:
        require(self.is_float(value), "float32")
        return self.view(value)

    def is_constant(self, value: ir.Value | None) -> bool:
        return value is not None and self.knows(value) and self.view(value).is_known

    def constant(self, value: ir.Value | None) -> Array:
        require(self.is_constant(value), "parameters that are constant")
        return self.view(value).array()

    def scalar(self, value: ir.Value | None) -> float | None:
        """The value of a constant with one element."""
        return float(self.constant(value).item()) if self.is_constant(value) and self.view(value).size == 1 else None

    def place(self, value: ir.Value, order: Sequence[int] | None = None) -> View:
        """Makes room for a result. One that is to be concatenated goes straight into its part of the whole."""
        assert value.dtype is not None
        if (concat := next(_concats_of(value), None)) is None:
            self.views[value] = View.new(shape_of(value), value.dtype.numpy(), order)
        else:
            self.views[value] = self.concatenation(concat, value.dtype.numpy(), order)[1][concat.inputs.index(value)]
        return self.views[value]

    def concatenation(self, concat: ir.Node, dtype: Any, order: Sequence[int] | None) -> tuple[View, list[View]]:
        """The room for a Concat's result, and each input's part of it. The first to ask sets the order of the axes."""
        nested = [concat]
        while nested[-1] not in self._wholes and (larger := _holding(nested[-1])):
            nested.append(larger)
        whole = self._wholes.setdefault(nested[-1], View.new(shape_of(nested[-1].outputs[0]), dtype, order))
        for outer, inner in pairwise(reversed(nested)):
            if (result := inner.outputs[0]) in outer.inputs:
                whole = _parts(outer, whole)[outer.inputs.index(result)]
            else:
                whole = whole.sliced(_axis(inner), Run(0, shape_of(result)[_axis(inner)]))
            self._wholes[inner] = whole
        return whole, _parts(concat, whole)

    def add(self, op: Op, tensors: Sequence[View], weights: View | None = None) -> None:
        if tensors[-1].dtype == np.float16:
            op = replace(op, half=True)
        self.network.launches.append(Launch(tuple(self.nodes), op, tuple(tensors), weights))

    def map(self, source: View, tensors: Sequence[View], epilogue: Epilogue | None = None) -> None:
        """Passes `source` through an epilogue with these tensors, walking in the order of the first's memory."""
        views = [view.permuted(tensors[0].order) for view in (*tensors, source)]
        shape, *strides = coalesce(views[0].shape, *(view.strides for view in views))
        axes = list(range(len(shape)))
        if turned := [steps.index(1) for steps in strides if steps[-1] not in (-1, 0, 1) and 1 in steps]:
            axes.insert(-1, axes.pop(turned[0]))
        *accesses, own = (
            Access(tuple(steps[axis] for axis in axes), view.dtype.name)
            for steps, view in zip(strides, views, strict=True)
        )
        operations, further = (epilogue.operations, epilogue.further) if epilogue else ((), ())
        walked = Epilogue(tuple(shape[axis] for axis in axes), tuple(accesses), operations, further)
        self.add(Map(own, walked), (*tensors, source))

    def copy(self, view: View, order: Sequence[int] | None = None) -> View:
        copied = View.new(view.shape, view.dtype, order)
        if view.size:
            self.map(view, [copied])
        return copied

    def dense(self, view: View) -> View:
        """The same values, laid out in the order of their axes, at the start of a block."""
        if view.is_dense and not view.offset:
            return view
        if view.is_known and (recipe := view.block.recipe):
            return View.of(view.array(), recipe.view(view.dtype).strided(view.shape, view.strides, view.offset))
        return View.of(view.array()) if view.is_known else self.copy(view)


def _concats_of(value: ir.Value | None) -> Iterator[ir.Node]:
    return (node for node in (value.consumers() if value else ()) if node.op_type == "Concat" and not node.domain)


def _axis(concat: ir.Node) -> int:
    return int(attribute(concat, "axis")) % len(shape_of(concat.outputs[0]))


def _parts(concat: ir.Node, whole: View) -> list[View]:
    return whole.split(_axis(concat), [shape_of(part)[_axis(concat)] for part in concat.inputs if part])


def _holding(concat: ir.Node) -> ir.Node | None:
    """A Concat whose result has this one's in it: as an input, or as its start, when features pile up in a DenseNet."""
    parts = list(concat.inputs)
    longer = (node for node in _concats_of(parts[0]) if len(node.inputs) > len(parts) and _axis(node) == _axis(concat))
    extensions = (node for node in longer if list(node.inputs[: len(parts)]) == parts)
    return next(chain(_concats_of(concat.outputs[0]), extensions), None)


Rule = Callable[[Planner, ir.Node], None]
"""Lowers a node, or raises `NoTemplateError` before it has added anything."""
