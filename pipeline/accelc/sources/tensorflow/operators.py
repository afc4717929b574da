"""Spells in ONNX the TensorFlow operators that tf2onnx leaves as they are."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf

from accelc.graph.canonical import OPSET
from accelc.graph.edits import MODULE, attribute, become, constant, made_by, nodes_of, set_attribute
from accelc.graph.opsets import raise_opset
from accelc.graph.writer import Writer
from accelc.runtime.errors import InputError

_NEWER = "accelc.newer"
"""The domain in which operators that tf2onnx's opset lacks wait until the graph has been raised."""

_CARRIER = "PyFuncStateless"
"""The one TensorFlow operator with any inputs, any outputs and a text of our own, which no optimiser looks into."""


def onnx_operator(
    op_type: str, inputs: Sequence[Any], shapes: Sequence[Any], *, after: Any = None, **attributes: Any
) -> list[Any]:
    """An ONNX node, for a trace that is converted and never run. Its outputs have its first input's type.

    TensorFlow would try to run one whose inputs are constants, and log its failure, unless it comes `after` a tensor.
    """
    tensors = [tf.convert_to_tensor(item) for item in (*inputs, after) if item is not None]
    token = json.dumps([op_type, [item is not None for item in inputs], attributes])
    outputs = getattr(tf.raw_ops, _CARRIER)(input=tensors, token=token, Tout=[tensors[0].dtype] * len(shapes))
    return [tf.ensure_shape(output, shape) for output, shape in zip(outputs, shapes, strict=True)]


def _unless_zero(write: Writer, test: ir.Value, result: ir.Value) -> ir.Value:
    return write("Where", write("Equal", test, 0.0), 0.0, result)


def _near_zero(write: Writer, x: ir.Value, sign: float, elsewhere: ir.Value) -> ir.Value:
    """Where adding or taking away one would lose the digits of a small x, the series x ± x²/2 has them."""
    is_small = write("Less", write("Abs", x), 2e-3)
    return write("Where", is_small, write("Add", x, write("Mul", write("Mul", x, x), sign / 2)), elsewhere)


def _bucketize(write: Writer, x: ir.Value) -> ir.Value:
    last = np.array([-1], np.int64)
    passed = write("GreaterOrEqual", write("Unsqueeze", x, last), attribute(write.node, "boundaries"))
    return write("ReduceSum", write("Cast", passed, to=ir.DataType.INT32), last, keepdims=0)


_SPELLINGS: dict[str, Callable[..., ir.Value]] = {
    "Bucketize": _bucketize,
    "Erfc": lambda write, x: write("Sub", 1.0, write("Erf", x)),
    "Expm1": lambda write, x: _near_zero(write, x, 1, write("Sub", write("Exp", x), 1.0)),
    "Log1p": lambda write, x: _near_zero(write, x, -1, write("Log", write("Add", x, 1.0))),
    "Inv": lambda write, x: write("Reciprocal", x),
    "MulNoNan": lambda write, x, y: _unless_zero(write, y, write("Mul", x, y)),
    "Xdivy": lambda write, x, y: _unless_zero(write, x, write("Div", x, y)),
    "Xlogy": lambda write, x, y: _unless_zero(write, x, write("Mul", x, write("Log", y))),
    "PreventGradient": lambda _, x: x,
    "Snapshot": lambda _, x: x,
    "TFL_EMBEDDING_LOOKUP": lambda write, ids, table: write("Gather", table, ids),
    "TFL_RELU_0_TO_1": lambda write, x: write("Clip", x, 0.0, 1.0),
    "TFL_RELU_N1_TO_1": lambda write, x: write("Clip", x, -1.0, 1.0),
}


def complete_operators(model: ir.Model) -> ir.Model:
    """Gives a model at accelc's opset. Raises `InputError` for an operator with no spelling, and names its layer."""
    for node in nodes_of(model, _CARRIER):
        _unpack(node)
    for node in nodes_of(model, "Resize"):
        if attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":  # gone since opset 13
            set_attribute(node, "coordinate_transformation_mode", "half_pixel")
            set_attribute(node, "nearest_mode", "round_prefer_ceil")
    for node in nodes_of(model, "Erfc"):
        _restore_gelu(node)
    for node in nodes_of(model, "TFL_GELU"):
        become(node, "Gelu", node.inputs, approximate="tanh" if attribute(node, "approximate", 0) else "none")
        node.domain = _NEWER
    ir.passes.common.RemoveUnusedNodesPass()(model)
    for node in nodes_of(model, *_SPELLINGS):
        become(node, "Identity", [_SPELLINGS[node.op_type](Writer(node), *node.inputs)])
    for node in model.graph.all_nodes():
        if node.domain != _NEWER and not onnx.defs.has(node.op_type, node.domain):
            layer = node.metadata_props.get(MODULE)
            raise InputError(
                f"TensorFlow's {node.op_type} operator{f', in {layer!r},' if layer else ''} has no ONNX equivalent.",
                "Write that part with other operations, or move it out of the model.",
            )
    model.opset_imports[_NEWER] = 1
    model = raise_opset(model, OPSET)
    for node in model.graph.all_nodes():
        node.domain = "" if node.domain == _NEWER else node.domain
    return model


def _unpack(carrier: ir.Node) -> None:
    if (token := attribute(carrier, "token")).startswith("["):  # any other is a user's own Python function
        op_type, is_given, attributes = json.loads(token)
        inputs = iter(carrier.inputs)
        become(carrier, op_type, [next(inputs) if given else None for given in is_given], **attributes)


def _restore_gelu(erfc: ir.Node) -> None:
    """TensorFlow writes exact GELU as (0.5 * x) * erfc(-x * sqrt(0.5)), in which no engine recognises it."""
    negated = made_by(_scaled_by(erfc.inputs[0], math.sqrt(0.5)), "Neg")
    for user in erfc.outputs[0].consumers():
        if negated and user.op_type == "Mul" and any(_scaled_by(x, 0.5) is negated.inputs[0] for x in user.inputs):
            become(user, "Gelu", negated.inputs)
            user.domain = _NEWER


def _scaled_by(value: ir.Value | None, factor: float) -> ir.Value | None:
    """What was multiplied by `factor` to give this."""
    if product := made_by(value, "Mul"):
        for index in (0, 1):
            array = constant(product.inputs[index])
            if array is not None and array.size == 1 and math.isclose(array.item(), factor, rel_tol=1e-6):
                return product.inputs[1 - index]
    return None
