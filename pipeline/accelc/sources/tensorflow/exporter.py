"""Takes a TensorFlow function, a graph or a TensorFlow Lite file through tf2onnx.

Weights go through as inputs, and become initializers afterwards. So nothing is folded into them, they keep their
names and layouts, and no serialised graph has to hold them.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tf2onnx import tf_loader, tfonnx

from accelc.graph.canonical import name_ends
from accelc.graph.edits import MODULE
from accelc.runtime.tensors import Array
from accelc.sources.framework import Conversion, model_errors
from accelc.sources.layouts import Layout, ModelInput
from accelc.sources.tensorflow.corrections import CORRECTIONS
from accelc.sources.tensorflow.operators import complete_operators

Function = Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Any]]
"""From inputs and weights to outputs, all by name."""

_TF2ONNX_OPSET = 18  # its newest
_KEEPS_FROM_INLINING = ("_XlaMustCompile", "_noinline")


def convert_function(
    function: Function, layout: Layout, weights: Mapping[str, Array], module_of: Callable[[str], str]
) -> Conversion:
    """`module_of` gives the layer that a TensorFlow node's name points to."""
    input_names = [item.name for item in layout.inputs]
    output_names: list[str] = []

    def flat(*tensors: Any) -> list[Any]:
        given = dict(zip(weights, tensors[len(input_names) :], strict=True))
        outputs = function(dict(zip(input_names, tensors, strict=False)), given)
        output_names[:] = outputs
        return list(outputs.values())

    specs = [_spec(item) for item in layout.inputs]
    specs += [tf.TensorSpec(array.shape, array.dtype) for array in weights.values()]
    with model_errors("TensorFlow cannot convert the model"), _quiet(), tf.device("/CPU:0"):
        traced = tf.function(flat).get_concrete_function(*specs)
        placeholders = [tensor.name for tensor in traced.inputs[: len(specs)]]
        named = dict(zip(placeholders[len(input_names) :], weights.items(), strict=True))
        graph, outputs, captured = _inlined(traced)
        named |= captured
        model = _to_onnx(graph, [*placeholders, *captured], outputs)
    values = {value.name: value for value in model.graph.inputs}
    _keep_inputs(model, placeholders[: len(input_names)])
    for placeholder, (name, array) in named.items():
        if value := values.get(placeholder):
            value.name, value.const_value = name, ir.tensor(array, name=name)
            model.graph.register_initializer(value)
    _note_modules(model, module_of)
    return Conversion(_completed(model, layout, output_names), frozenset(name for name, _ in named.values()))


def convert_graph(graph: Any, layout: Layout, outputs: Mapping[str, str], module_of: Callable[[str], str]) -> ir.Model:
    """A GraphDef, whose placeholders have the inputs' names. `outputs` gives a tensor for each name."""
    graph, shapes = copy.deepcopy(graph), {item.name: _spec(item).shape for item in layout.inputs}
    for node in graph.node:
        node.attr.pop("_output_shapes", None)
        if node.name in shapes:
            node.attr["shape"].shape.CopyFrom(shapes[node.name].as_proto())
    with model_errors("TensorFlow cannot convert the model"), _quiet():
        model = _to_onnx(graph, [f"{name}:0" for name in shapes], list(outputs.values()))
    _keep_inputs(model, [f"{name}:0" for name in shapes])
    _note_modules(model, module_of)
    return _completed(model, layout, list(outputs))


def convert_lite(file: Path, layout: Layout, outputs: list[str], origins: Mapping[str, str]) -> ir.Model:
    """`origins` says, by a tensor's name, where in the original model it came from."""
    inputs = [item.name for item in layout.inputs]
    with model_errors("TensorFlow cannot convert the model"), _quiet(), warnings.catch_warnings(action="ignore"):
        converted = tfonnx.process_tf_graph(
            None, tflite_path=str(file), opset=_TF2ONNX_OPSET, custom_rewriter=CORRECTIONS, input_names=inputs,
            output_names=outputs,
        )  # fmt: skip
        model = ir.serde.deserialize_model(converted.make_model("graph"))
    _keep_inputs(model, inputs)
    origin = ""
    for node in reversed(list(model.graph.all_nodes())):  # those that tf2onnx adds lead up to a tensor of the file's
        node.metadata_props[MODULE] = origin = origins.get(node.outputs[0].name or "", origin)
    return _completed(model, layout, outputs)


def _spec(item: ModelInput) -> Any:
    return tf.TensorSpec([None if axis.varies else axis.size for axis in item.axes], item.dtype)


def _keep_inputs(model: ir.Model, names: list[str]) -> None:
    """In that order, and with those that tf2onnx dropped."""
    values = {value.name: value for value in model.graph.inputs}
    model.graph.inputs[:] = [values.get(name) or ir.Value(name=name) for name in names]


def _note_modules(model: ir.Model, module_of: Callable[[str], str]) -> None:
    for node in model.graph.all_nodes():
        node.metadata_props[MODULE] = module_of(node.name or "") or module_of(node.outputs[0].name or "")


def _completed(model: ir.Model, layout: Layout, output_names: list[str]) -> ir.Model:
    for value, spec in zip(model.graph.inputs, layout.specs, strict=True):
        value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(spec.dtype)), ir.Shape(spec.shape)
    name_ends(model, [item.name for item in layout.inputs], output_names)
    return complete_operators(model)


def frozen(traced: Any) -> Any:
    """With its variables as constants, and the functions that it calls inlined."""
    return convert_variables_to_constants_v2(traced, lower_control_flow=False, aggressive_inlining=True)


def _inlined(traced: Any) -> tuple[Any, list[str], dict[str, tuple[str, Array]]]:
    """Gives the graph, its outputs, and the variables that it captured by the placeholders that now stand for them."""
    function = frozen(traced)
    graph = function.graph.as_graph_def(add_shapes=True)
    variables = {id(variable.handle): variable for variable in traced.variables}
    inside = {placeholder.op.name: variables.get(id(handle)) for handle, placeholder in traced.graph.captures}
    looped = _read_by_loops(graph)
    captured: dict[str, tuple[str, Array]] = {}
    for node in graph.node:
        variable = inside.get(node.name)
        if node.op == "Const" and variable is not None and variable.dtype.is_floating and node.name not in looped:
            name = variable.name.removesuffix(":0")
            is_taken = any(name == other for other, _ in captured.values())
            captured[f"{node.name}:0"] = (f"{name}_{len(captured)}" if is_taken else name, variable.numpy())
            node.op = "Placeholder"
            node.attr["shape"].shape.CopyFrom(variable.shape.as_proto())
            del node.attr["value"]
    return graph, [tensor.name for tensor in function.outputs], captured


def _read_by_loops(graph: Any) -> set[str]:
    """tf2onnx makes an LSTM or GRU operator of a loop only if its weights are constants."""
    sources = {node.name: node.input[0] for node in graph.node if node.op == "Identity"}
    read = set()
    for name in (name for node in graph.node if node.op in ("While", "StatelessWhile") for name in node.input):
        while name in sources:
            name = sources[name]
        read.add(name)
    return read


def _to_onnx(graph: Any, inputs: list[str], outputs: list[str]) -> ir.Model:
    """tf2onnx's own optimisers are left out: they are slow, and `fold` does their work."""
    # Keras hands grouped convolutions to XLA on the CPU, in calls that tf2onnx cannot read.
    functions = graph.library.function
    for holder in (*graph.node, *functions, *(node for called in functions for node in called.node_def)):
        for key in set(_KEEPS_FROM_INLINING) & set(holder.attr):
            del holder.attr[key]
    present = {f"{node.name}:0" for node in graph.node}
    inputs = [name for name in inputs if name in present]
    with tf.Graph().as_default():
        graph = tf_loader.tf_optimize(inputs, outputs, graph)
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(graph, name="")
        converted = tfonnx.process_tf_graph(
            imported, opset=_TF2ONNX_OPSET, custom_rewriter=CORRECTIONS, input_names=inputs, output_names=outputs
        )
    return ir.serde.deserialize_model(converted.make_model("graph"))


@contextmanager
def _quiet() -> Iterator[None]:
    """tf2onnx logs an error for each operator that it lacks, which `complete_operators` deals with."""
    with ExitStack() as stack:
        for logger in (logging.getLogger("tf2onnx"), tf.get_logger()):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
