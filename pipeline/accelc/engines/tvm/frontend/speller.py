"""Walks a graph, and puts operators that the templates take in the place of those that TVM lacks or gets wrong."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from accelc.graph.edits import Input, attribute, constant, graph_of, remove_if_unused, set_constant, set_inputs
from accelc.graph.schemas import default_of, definition_of, schema_of
from accelc.graph.writer import Writer
from accelc.runtime.tensors import Array

from ..sizes import Dim, is_open
from .network import ORIGIN, RESULT, has_graphs, name_of, origin_of, refusing, result_of
from .open_shapes import OpenShapes
from .values import as_value, content_of, known_shape, open_content, set_shape

Spelling = Callable[[Writer, ir.Node], ir.Value | Sequence[ir.Value] | None]
"""Gives a node's results. To leave it as it is, gives None before it has written anything.

Every value that it reads or writes has a known shape, in which sizes may be open. The opset may be any from 18 on.
"""

_SMALL = 4096
_NEVER_COMPUTED = ("Bernoulli", "DequantizeLinear", "Dropout", "Multinomial", "Random")
"""How their names start. Integer kernels look for the weights behind a DequantizeLinear."""


def spell(model: ir.Model, spellings: Mapping[str, Spelling]) -> dict[Dim, str]:
    """Also fills in the shapes that this makes known, and computes what is constant or empty.

    Gives the sizes that a call must make zero for those shapes to hold.
    """
    walk = _Walk(model.opset_imports[""], spellings)
    named = {*model.graph.inputs, *(value for node in model.graph for value in node.outputs)}
    for node in list(model.graph):
        with refusing(node):
            results = walk.settle(node)
        for old, new in zip(node.outputs, results, strict=False):
            if new is old:
                continue
            if new not in named and not new.is_initializer():  # so that a profile finds its layer
                new.name = old.name
                named.add(new)
            elif old.is_graph_output():
                kept = ir.Value(name=old.name, type=new.type, shape=new.shape)
                kept.meta.update(old.meta)
                node.prepend(ir.node("Identity", [new], outputs=[kept]))
                named.add(new := kept)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    for node in reversed(list(model.graph)):
        remove_if_unused(node)
    return walk.open_shapes.conditions


def by_definition(write: Writer, node: ir.Node) -> Sequence[ir.Value] | None:
    """As the standard spells it, where it does."""
    assert isinstance(write, _Steps)
    function, schema = definition_of(node, write.walk.opset), schema_of(node.op_type, write.walk.opset)
    if function is None or schema is None or any(has_graphs(step) for step in function):
        return None
    values: dict[ir.Value | None, ir.Value | None] = dict(zip(function.inputs, node.inputs, strict=False))
    for step in function:
        attributes = {
            name: node.attributes.get(referred) or default_of(schema, referred) if referred else item
            for name, item in step.attributes.items()
            for referred in [item.ref_attr_name]
        }
        given = {name: ir.Attr(name, item.type, item.value) for name, item in attributes.items() if item is not None}
        results = write.several(step.op_type, [values.get(value) for value in step.inputs], given, len(step.outputs))
        values |= zip(step.outputs, results, strict=False)
    results = [result for value in function.outputs if (result := values[value])]
    if known_shape(node.outputs[0]) == () != known_shape(results[0]):  # some constants in the standard have an axis
        results[0] = write("Reshape", results[0], np.zeros(0, np.int64))
    return results


class _Walk:
    def __init__(self, opset: int, spellings: Mapping[str, Spelling]) -> None:
        self.opset, self._spellings = opset, spellings
        self.open_shapes = OpenShapes()
        self._corrected: set[ir.Value] = set()
        """The values whose shapes are not those that the graph came with."""

    def settle(self, node: ir.Node) -> Sequence[ir.Value]:
        """Gives the values that stand for its results."""
        for position, value in enumerate(node.inputs):
            if value and constant(value) is None and (empty := _if_empty(value)) is not None:
                set_constant(node, position, empty)
        if has_graphs(node) or not all(_is_fixed(value) for value in node.inputs if value):
            return node.outputs
        if any(_is_open(value) for value in node.inputs if value):
            self._infer_open(node)
        else:
            self._infer(node)
        if (arrays := self._computed(node)) is not None:
            return [
                as_value(array, value.dtype or ir.DataType.INT64)
                for array, value in zip(arrays, node.outputs, strict=False)
            ]
        spelling = self._spellings.get(name_of(node))
        results = spelling and spelling(_Steps(node, self), node)
        return node.outputs if results is None else [results] if isinstance(results, ir.Value) else results

    def _infer_open(self, node: ir.Node) -> None:
        """The shapes that the graph came with name the sizes in their own way, and are of no use."""
        inputs = (size for value in node.inputs if value for size in known_shape(value) or ())
        named = {repr(size): size for size in inputs if is_open(size)}
        for value in node.outputs:
            value.shape = None
        self._ask_onnx(node)
        shapes: Sequence[Any] | None = self.open_shapes.infer(node)
        if shapes is None:
            shapes = [
                None if value.shape is None else [n if isinstance(n, int) else named.get(str(n)) for n in value.shape]
                for value in node.outputs
            ]
        for value, shape in zip(node.outputs, shapes, strict=False):
            if shape is not None and None not in shape:
                set_shape(value, shape)

    def _ask_onnx(self, node: ir.Node) -> None:
        if node.domain or not (schema := schema_of(node.op_type, self.opset)):
            return
        inputs = {str(value.name): value for value in node.inputs if value}
        types = {name: _type_of(value) for name, value in inputs.items()}
        small = {
            name: onnx.numpy_helper.from_array(array)
            for name, value in inputs.items()
            if (array := constant(value)) is not None and array.size <= _SMALL
        }
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):  # it is refused later
            found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, small)
            for value in (value for value in node.outputs if value.name in found):
                kind = found[str(value.name)]
                value.type = ir.serde.deserialize_type_proto_for_type(kind)
                value.shape = ir.serde.deserialize_type_proto_for_shape(kind)

    def _infer(self, node: ir.Node) -> None:
        before = list(map(known_shape, node.outputs))
        if not self._corrected.isdisjoint(node.inputs) or not all(map(_is_fixed, node.outputs)):
            self._ask_onnx(node)
        if attribute(node, "ceil_mode", 0):
            _drop_windows_in_padding(node)
        self._corrected.update(
            value for value, shape in zip(node.outputs, before, strict=True) if shape not in (None, known_shape(value))
        )

    def _computed(self, node: ir.Node) -> list[Array] | None:
        empties = [empty for value in node.outputs if (empty := _if_empty(value)) is not None]
        if len(empties) == len(node.outputs):
            return empties
        if node.domain or node.op_type.startswith(_NEVER_COMPUTED):
            return None
        if node.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
            return [tensor.numpy()]
        inputs = [value for value in node.inputs if value]
        if node.op_type in ("Shape", "Size"):
            sizes = known_shape(inputs[0]) or ()
            part = sizes[attribute(node, "start") : attribute(node, "end")]
            return [np.array(part if node.op_type == "Shape" else prod(sizes), object)]
        if any(open_content(value) is not None for value in inputs):
            return self.open_shapes.computed(node, partial(self._evaluated, node))
        if not all(value.const_value is not None and not value.is_graph_input() for value in inputs):
            return None
        sizes_read = [prod(known_shape(value) or ()) for value in inputs]
        is_needed = ORIGIN in node.meta or 0 in sizes_read  # the rules keep views of large weights, and copy nothing
        most = np.inf if sizes_read[:1] == [0] else max(_SMALL, is_needed * sum(sizes_read))
        if any(prod(known_shape(value) or ()) > most for value in node.outputs):
            return None
        return self._evaluated(node, list(map(content_of, inputs)))

    def _evaluated(self, node: ir.Node, arrays: Sequence[Array | None]) -> list[Array] | None:
        from onnx.reference import ReferenceEvaluator  # slow to import, and most graphs need none of it

        proto = ir.serde.serialize_node(node)
        proto.input[:] = [name and f"input{position}" for position, name in enumerate(proto.input)]
        # It raises every kind of exception for what it lacks. The node is then compiled like any other.
        with suppress(Exception), np.errstate(all="ignore"):
            feeds = dict(zip(filter(None, proto.input), arrays, strict=True))
            results = ReferenceEvaluator(proto, opsets={"": self.opset}).run(None, feeds)
            return [
                np.asarray(result, value.dtype.numpy() if value.dtype else None)
                for value, result in zip(node.outputs, results, strict=False)
            ]
        return None


class _Steps(Writer):
    """Settles each node as it is written. A Python number takes the type of the last value beside it."""

    def __init__(self, node: ir.Node, walk: _Walk) -> None:
        super().__init__(node)
        self.walk = walk

    def __call__(self, op_type: str, *inputs: Input | float | Sequence[float], **attributes: Any) -> ir.Value:
        values = [item for item in inputs[op_type == "Where" :] if isinstance(item, ir.Value)]
        dtype = next(
            (value.dtype.numpy() for value in (*values[::-1], *self.node.inputs) if value and value.dtype), None
        )
        typed = [item if isinstance(item, ir.Value | np.ndarray | None) else np.array(item, dtype) for item in inputs]
        return self.several(op_type, typed, attributes, 1)[0]

    def several(
        self, op_type: str, inputs: Sequence[Input], attributes: Mapping[str, Any], count: int
    ) -> Sequence[ir.Value]:
        added = ir.node(op_type, [], attributes, num_outputs=count, metadata_props=dict(self.node.metadata_props))
        added.meta[ORIGIN], added.meta[RESULT] = origin_of(self.node), result_of(self.node)
        graph_of(self.node).insert_before(self.node, added)
        set_inputs(added, [as_value(x) if isinstance(x, np.ndarray) and x.dtype.hasobject else x for x in inputs])
        return self.walk.settle(added)


def _drop_windows_in_padding(pool: ir.Node) -> None:
    """Before opset 22, ONNX's shapes count a last window that starts beyond the image. No framework computes it."""
    source, shape = pool.inputs[0] and known_shape(pool.inputs[0]), known_shape(pool.outputs[0])
    if not source or not shape or attribute(pool, "auto_pad", "NOTSET").startswith("SAME"):
        return
    steps, pads = attribute(pool, "strides", [1] * len(shape)), attribute(pool, "pads", [0] * len(shape))
    axes = zip(shape[2:], source[2:], steps, pads, strict=False)
    places = [count - ((count - 1) * step >= before + size) for count, size, step, before in axes]
    for value in pool.outputs:
        value.shape = ir.Shape((*shape[:2], *places))


def _is_fixed(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and known_shape(value) is not None


def _if_empty(value: ir.Value) -> Array | None:
    shape = known_shape(value)
    return (
        np.empty(shape, value.dtype.numpy())
        if shape and 0 in shape and not is_open(*shape) and value.dtype and _is_fixed(value)
        else None
    )


def _is_open(value: ir.Value) -> bool:
    return open_content(value) is not None or is_open(*known_shape(value) or ())


def _type_of(value: ir.Value) -> onnx.TypeProto:
    shape = [repr(size) if is_open(size) else size for size in known_shape(value) or ()]
    return onnx.helper.make_tensor_type_proto(int(value.dtype or 0), shape)
