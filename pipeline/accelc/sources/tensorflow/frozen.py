"""Reads a frozen graph: one GraphDef, with its weights as constants, which does not say what its outputs are."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from accelc.data.files import FETCH_AGAIN
from accelc.runtime.errors import InputError, did_you_mean
from accelc.sources.examples import named_outputs
from accelc.sources.framework import model_errors
from accelc.sources.options import SourceOptions, parse_shape
from accelc.sources.tensorflow.model import TensorFlowModel, declared_by
from accelc.support.files import File, short_hash

_VARIABLES = ("VarHandleOp", "Variable", "VariableV2")


class FrozenGraph(TensorFlowModel):
    def fingerprint(self) -> str:
        """Without a trace, for which the shapes may not be known yet."""
        return short_hash(repr(self._identity))


def read_frozen_graph(path: Path, chosen: str | None, example: object, options: SourceOptions) -> FrozenGraph:
    """`chosen` names the outputs, with commas between."""
    definition = _parse(path)
    with model_errors(f"{path} cannot be loaded"), tf.Graph().as_default() as graph:
        tf.import_graph_def(definition, name="")
    results = [_tensor(path, graph, name.strip()) for name in chosen.split(",")] if chosen else _last_tensors(graph)
    if not results:
        raise InputError(f"{path} is a TensorFlow graph that computes nothing.")
    needed = tf.compat.v1.graph_util.extract_sub_graph(definition, [tensor.op.name for tensor in results])
    if variable := next((node.name for node in needed.node if node.op in _VARIABLES), None):
        raise InputError(
            f"{path} is a TensorFlow graph that is not frozen: it lacks the value of the variable {variable!r}.",
            "Freeze it with its checkpoint, or give a SavedModel.",
        )
    given = [graph.get_operation_by_name(node.name).outputs[0] for node in needed.node if node.op == "Placeholder"]
    ends = {tensor.name.removesuffix(":0").replace(":", "_"): tensor.name for tensor in results}

    def outputs(tensors: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {f"{name}:0": tensor for name, tensor in tensors.items()}
        computed = tf.import_graph_def(needed, feeds, list(ends.values()), name="")
        return named_outputs(dict(zip(ends, computed, strict=True)), list(tensors))

    specs = [_spec(path, tensor, options) for tensor in given]
    inputs = declared_by([tensor.op.name for tensor in given], specs, example)
    return FrozenGraph(outputs, inputs, (File.at(path).sha256, chosen))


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
