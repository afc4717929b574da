"""Reverse-mode differentiation: `trace` replays a graph on symbolic tensors, and `gradients` walks back over them."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from accelc.graph.canonical import OPSET
from accelc.runtime.errors import InputError
from accelc.training.algebra import total_to
from accelc.training.network import DETACH
from accelc.training.rules import DEFINITIONS, GRADIENTS
from accelc.training.rules.base import OperatorCall, StepContext, cannot_train
from accelc.training.symbols import (
    Tensor,
    UnknownShapeError,
    ancestors,
    apply_for_several,
    constant,
    detached,
    operands,
)

_ALWAYS_DEFINED = (
    *("ReduceSum", "ReduceMean", "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"),  # they leave rows out
    *("Dropout", "Bernoulli", "RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike"),
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),  # a loss looks through them
)
_NEVER = ("Multinomial", "If", "Loop", "Scan")


def trace(
    model: ir.Model, weights: Mapping[str, Tensor], context: StepContext, *, for_gradients: bool = True
) -> dict[str, Tensor]:
    """The outputs by name. Without `for_gradients`, operators stay as the model has them wherever they can."""
    if (opset := model.opset_imports[""]) != OPSET:
        raise InputError(f"Only a model that converts to opset {OPSET} can be trained, and this stays at {opset}.")
    others = [node for node in model.graph if f"{node.domain}::{node.op_type}" != DETACH]
    if foreign := {node.op_type for node in others if node.domain or node.op_type in _NEVER}:
        raise cannot_train(sorted(foreign))
    tensors = {value: weights.get(str(value.name)) or _placeholder(value) for value in model.graph.inputs}
    context.batched.update(tensors.values())
    for name, value in model.graph.initializers.items():
        if value.const_value is not None:
            tensors[value] = weights.get(name) or constant(value.const_value.numpy(), value.const_value.dtype.numpy())
    for node in model.graph:
        inputs = [tensors[value] if value else None for value in node.inputs]
        call = OperatorCall(node.op_type, inputs, _attributes(node), context, len(node.outputs))
        results = (
            [detached(call[0])] if node.domain else _results(call, DEFINITIONS if for_gradients else _ALWAYS_DEFINED)
        )
        if any(value.uses() or value.is_graph_output() for value in node.outputs[len(results) :]):
            raise cannot_train([f"the further outputs of {node.op_type}"])
        tensors.update(zip(node.outputs, results, strict=False))
        if not context.batched.isdisjoint(inputs):
            context.batched.update(results)
    return {str(value.name): tensors[value] for value in model.graph.outputs}


def _placeholder(value: ir.Value) -> Tensor:
    if value.shape is None or value.dtype is None or not value.shape.is_static():
        raise InputError(f"Training needs fixed shapes, and input {value.name!r} has none.", "Fix it with --shape.")
    return Tensor(value.shape.numpy(), value.dtype.numpy(), name=value.name)


def _attributes(node: ir.Node) -> dict[str, object]:
    return {
        name: ir.serde.serialize_tensor(item.value) if item.type == ir.AttributeType.TENSOR else item.value
        for name, item in node.attributes.items()
    }


def _results(call: OperatorCall, defined: Collection[str]) -> Sequence[Tensor]:
    try:
        if call.operator in defined:
            results = DEFINITIONS[call.operator](call)
            return [results] if isinstance(results, Tensor) else results
        if call.operator == "BatchNormalization" and call[3].name in call.context.momenta:
            return apply_for_several(call.operator, call.inputs, call.attributes | {"training_mode": 1}, 3)
        if call.results == 1:
            return [call.unchanged()]
        return apply_for_several(call.operator, call.inputs, call.attributes, call.results)
    except UnknownShapeError as error:
        raise InputError(
            f"accelc cannot train this model: the size of what {error} gives depends on the data.",
            "A step has fixed shapes. Mask the values that you do not want, in place of selecting the others.",
        ) from error


def gradients(result: Tensor, seed: Tensor, weights: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """`seed` is the gradient of `result`. Weights that it does not depend on are left out."""
    path = _between(weights, result)
    if lacking := {item.operator for item in path if item.operator and item.operator not in GRADIENTS}:
        raise cannot_train(sorted(lacking))
    found = {result: seed}
    for tensor in reversed(path):
        if tensor in found and tensor.inputs:
            gradient = found.pop(tensor)
            shares = tensor.backward(gradient) if tensor.backward else GRADIENTS[tensor.operator](tensor, gradient)
            for source, share in zip(operands(tensor), shares, strict=False):
                if share is not None and source in path:
                    share = total_to(share, source.shape)
                    found[source] = found[source] + share if source in found else share
    return {weight: found[weight] for weight in weights if weight in found}


def _between(weights: Sequence[Tensor], result: Tensor) -> dict[Tensor, None]:
    """In order, the tensors that a gradient passes through."""

    def real_operands(tensor: Tensor) -> list[Tensor]:
        return [item for item in operands(tensor) if item.dtype.kind == "f"]

    wanted = set(weights)
    path: dict[Tensor, None] = {}
    for tensor in ancestors([result], real_operands):
        if tensor in wanted or any(item in path for item in real_operands(tensor)):
            path[tensor] = None
    return path
