"""Computes what does not depend on the inputs, removes what does nothing, and fills in types and shapes."""

import math
from collections.abc import Collection
from functools import partial

import onnx_ir as ir
from onnx_ir.passes import common

from accelc.graph.derived import derive_moves
from accelc.graph.edits import static_shape
from accelc.graph.simplify import simplify
from accelc.graph.writer import separate_output

_MOST_ROUNDS = 8
_MOST_NEW_ELEMENTS = 1 << 20
# Quantised weights must stay small, and engines look for these nodes to choose their integer kernels.
_NEVER_FOLDED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Dropout", "Bernoulli"}
_EXPANDING = {"ConstantOfShape", "Expand", "Range", "Tile", "OneHot"}


def tidy(model: ir.Model, parameters: Collection[str] = ()) -> None:
    """Initializers named in `parameters` keep their names and layouts, and no decision depends on their values."""
    from onnxscript import optimizer  # a second to import, which a cached export need not pay

    if model.functions:
        common.InlinePass()(model)
    kept = {value for name, value in model.graph.initializers.items() if name in parameters}
    fold_constants = partial(
        optimizer.fold_constants,
        onnx_shape_inference=True,
        output_size_limit=1 << 62,
        should_fold=partial(_is_foldable, kept),
    )
    lift_constants = common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)
    for _ in range(_MOST_ROUNDS):
        derive_moves(model, kept)
        changed = fold_constants(model).modified
        lift_constants(model)
        changed |= simplify(model, kept)
        common.RemoveUnusedNodesPass()(model)
        infer_shapes(model)
        if not changed:
            break
    _share_small_constants(model.graph, kept)
    common.CommonSubexpressionEliminationPass()(model)
    sweep(model)


def infer_shapes(model: ir.Model) -> None:
    """Where inference fails, shapes stay unknown, and the passes that need them leave those nodes alone."""
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)


def sweep(model: ir.Model) -> None:
    """Clears away what edits leave behind."""
    common.RemoveUnusedNodesPass()(model)
    common.IdentityEliminationPass()(model)
    for index, value in enumerate(model.graph.outputs):
        if value.is_initializer():  # which not every engine can return
            name, value.name = value.name, f"{value.name}.constant"
            separate_output(model.graph, index, name)
    common.OutputFixPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
    common.NameFixPass()(model)


def _is_foldable(kept: set[ir.Value], node: ir.Node) -> bool:
    if node.op_type in _NEVER_FOLDED or len(node.outputs) > 1 or any(value in kept for value in node.inputs):
        return False
    shape = static_shape(node.outputs[0])
    if shape is None:
        return node.op_type not in _EXPANDING
    read = sum(value.const_value.size for value in node.inputs if value and value.const_value is not None)
    return math.prod(shape) <= max(read, _MOST_NEW_ELEMENTS)


def _share_small_constants(graph: ir.Graph, kept: set[ir.Value]) -> None:
    """Lets equal computations be seen as equal."""
    first: dict[object, ir.Value] = {}
    for value in tuple(graph.initializers.values()):
        tensor = value.const_value
        if tensor is None or tensor.size > 16 or tensor.dtype == ir.DataType.STRING:
            continue
        if value not in kept and not value.is_graph_output() and not value.is_graph_input():
            twin = first.setdefault((tensor.dtype, tensor.shape.numpy(), tensor.tobytes()), value)
            if twin is not value:
                value.replace_all_uses_with(twin)
