"""Reads a frozen graph: one GraphDef, with its weights as constants, which does not say what its outputs are."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from accelc.runtime.errors import InputError, did_you_mean
from accelc.runtime.inputs.files import FETCH_AGAIN
from accelc.runtime.tensors import Arrays
from accelc.sources.examples import named_outputs
from accelc.sources.framework import Conversion, model_errors
from accelc.sources.layouts import Layout
from accelc.sources.options import SourceOptions, parse_shape
from accelc.sources.tensorflow.exporter import convert_graph
from accelc.sources.tensorflow.model import TensorFlowModel, declared_by, scope_of
from accelc.support.files import File, short_hash

_VARIABLES = ("VarHandleOp", "Variable", "VariableV2")


class FrozenGraph(TensorFlowModel):
    def __init__(self, path: Path, chosen: str | None, example: object, options: SourceOptions) -> None:
        """`chosen` names the outputs, with commas between."""
        definition = _parse(path)
        with model_errors(f"{path} cannot be loaded"), tf.Graph().as_default() as graph:
            tf.import_graph_def(definition, name="")
        results = [_tensor(path, graph, name.strip()) for name in chosen.split(",")] if chosen else _last_tensors(graph)
        if not results:
            raise InputError(f"{path} is a TensorFlow graph that computes nothing from an input.")
        self._graph = _needed(path, definition, results)
        names = [node.name for node in self._graph.node if node.op == "Placeholder"]
        ends = named_outputs({item.name.removesuffix(":0").replace(":", "_"): item for item in results}, names)
        self._ends = {name: tensor.name for name, tensor in ends.items()}
        # A tf.function would make its results wait for operators inside TensorFlow 1's loops, which cannot be done.
        imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(self._graph, name=""), [])
        function = imported.prune([f"{name}:0" for name in names], list(self._ends.values()))

        def outputs(tensors: Mapping[str, Any]) -> dict[str, Any]:
            return dict(zip(ends, function(*(tf.convert_to_tensor(tensors[name]) for name in names)), strict=True))

        specs = [_spec(path, graph.get_tensor_by_name(f"{name}:0"), options) for name in names]
        super().__init__(outputs, declared_by(names, specs, example), (File.at(path).sha256, chosen))

    def fingerprint(self) -> str:
        """Without a trace, for which the shapes may not be known yet."""
        return short_hash(repr(self._identity))

    def convert(self, layout: Layout, example: Arrays) -> Conversion:
        return Conversion(convert_graph(self._graph, layout, self._ends, scope_of), frozenset())


def _needed(path: Path, definition: Any, results: Sequence[Any]) -> Any:
    """The part of the graph that they depend on, with each optional input at its default."""
    needed = tf.compat.v1.graph_util.extract_sub_graph(definition, [tensor.op.name for tensor in results])
    for node in needed.node:
        if node.op in _VARIABLES:
            raise InputError(
                f"{path} is a TensorFlow graph that is not frozen: it lacks the value of the variable {node.name!r}.",
                "Freeze it with its checkpoint, or give a SavedModel.",
            )
        if node.op == "PlaceholderWithDefault":
            node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
            del node.attr["dtype"], node.attr["shape"]
    if {"Enter", "TensorListReserve"} <= {node.op for node in needed.node}:
        raise InputError(
            f"{path} has a loop of TensorFlow 2 that was taken apart when it was frozen, which tf2onnx cannot read.",
            "Freeze it with lower_control_flow=False, or give the Keras model or its SavedModel.",
        )
    return needed


def _parse(path: Path) -> Any:
    content, definition = path.read_bytes(), tf.compat.v1.GraphDef()
    try:
        if content.lstrip().startswith(b"node"):
            text_format.Parse(content, definition)
        else:
            definition.ParseFromString(content)
    except (DecodeError, text_format.ParseError) as error:
        raise InputError(f"{path} is a TensorFlow graph that is cut off or damaged.", FETCH_AGAIN) from error
    for node in definition.node:
        node.ClearField("device")
    return definition


def _last_tensors(graph: Any) -> Sequence[Any]:
    """Those that depend on an input, and that nothing reads. Savers and summaries give strings or nothing."""
    operators = graph.get_operations()
    reached = set(pending := [operator for operator in operators if operator.type == "Placeholder"])
    while pending:
        users = {user for tensor in pending.pop().outputs for user in tensor.consumers()} - reached
        reached |= users
        pending += users
    waited_for = {other for operator in operators for other in operator.control_inputs}
    return [
        tensor for operator in operators
        if operator in reached and operator not in waited_for and not any(item.consumers() for item in operator.outputs)
        for tensor in _results_of(operator) if tensor.dtype.is_numeric or tensor.dtype.is_bool
    ]  # fmt: skip


def _results_of(operator: Any) -> Sequence[Any]:
    if operator.type in ("Placeholder", "Switch") or any(item.op.type == "Switch" for item in operator.inputs):
        return []  # the markers that TensorFlow 1 leaves on each side of a condition
    has_extras = operator.type.startswith("FusedBatchNorm") or operator.type == "Merge"
    return list(operator.outputs[:1] if has_extras else operator.outputs)


def _tensor(path: Path, graph: Any, name: str) -> Any:
    tensors = {item.name.removesuffix(":0"): item for operator in graph.get_operations() for item in operator.outputs}
    if (tensor := tensors.get(name.removesuffix(":0"))) is None:
        raise InputError(f"{path} has no tensor {name!r}.", did_you_mean(name, list(tensors)[-1000:]))
    return tensor


def _spec(path: Path, tensor: Any, options: SourceOptions) -> Any:
    if tensor.shape.rank is not None:
        return tf.TensorSpec(tensor.shape, tensor.dtype)
    if tensor.dtype.is_bool:  # such as `is_training`
        return tf.TensorSpec((), tensor.dtype)
    name = tensor.op.name
    for shape in map(parse_shape, options.shapes):
        if shape.name in (name, None):
            return tf.TensorSpec([None] * len(shape.sizes), tensor.dtype)
    raise InputError(f"{path} does not say what shape {name!r} has.", f"Give it with --shape {name}=...")
