"""Every other operator goes through TVM's own importer: ONNX to Relax to TIR, one node at a time."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import lru_cache
from io import StringIO
from math import inf, prod
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.relax.frontend.onnx import from_onnx
from tvm.relax.frontend.onnx.onnx_frontend import _get_convert_map

from accelc.graph.edits import attribute

from ...ops import Imported
from ...sizes import Dim, OpenSizeError, is_open, size_of
from ..network import has_graphs, origin_of, refusal
from ..open_shapes import BROADCASTING
from ..planner import Planner
from ..values import shape_of
from ..views import View
from .movement import safe_indices

IMPORTABLE = frozenset(_get_convert_map())
_SLOWER = 20
"""Than a template, for each operation."""
_LARGEST_PARAMETER = 32
"""Constants up to this size may be shapes, axes or scales, which the importer must see."""

# These read or write wherever their data says, and `safe_indices` does not know how to keep them in bounds.
_UNGUARDED = frozenset({"EmbedLayerNormalization", "MaxRoiPool", "MaxUnpool", "RoiAlign", "Scatter"})
_IGNORED: dict[str, dict[str, object]] = {
    "ConvTranspose": {"output_shape": None},
    "Resize": {"antialias": 0, "axes": None, "exclude_outside": 0, "keep_aspect_ratio_policy": "stretch"},
}
"""Attributes that the importer passes over, with their defaults."""
_TAKE_EXTREMES = ("GlobalMaxPool", "LogSoftmax", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin", "Softmax")


def can_import(node: ir.Node) -> bool:
    return not (node.domain or node.op_type in _UNGUARDED or has_graphs(node)) and node.op_type in IMPORTABLE


def import_node(planner: Planner, node: ir.Node, opset: int) -> None:
    name = origin_of(node)
    if not can_import(node):
        raise refusal(name)
    for ignored, default in _IGNORED.get(node.op_type, {}).items():
        if attribute(node, ignored, default) != default:
            raise refusal(name, f"it would ignore the attribute {ignored} here")
    shapes = {value: shape_of(value) for value in node.outputs if value.uses() or value.is_graph_output()}
    inputs = [None if value is None else planner.dense(planner.view(value)) for value in node.inputs]
    if node.op_type in ("Div", "Mod") and _may_trap(inputs[1]):
        raise refusal(name, "an integer divisor that may be zero would crash the process")
    if sizes := _indexed_sizes(node, inputs):
        inputs[1] = safe_indices(planner, node, sizes)
    inputs = [view and _narrowed(node, position, view, planner.traits.integers) for position, view in enumerate(inputs)]
    variables = [view for view in inputs if view and not _is_parameter(node, view)]
    sizes_named = _named_sizes(node, variables)
    results = _add_calls(planner, _legalized(_alone(node, inputs, opset, sizes_named)), variables, sizes_named)
    for value, view in zip((value for value in node.outputs if value.name), results, strict=True):
        if value in shapes:
            if view.shape != shapes[value] or (value.dtype and view.dtype != value.dtype.numpy()):
                raise refusal(name, f"it gives {view.dtype} {view.shape}, not {value.type} {value.shape}")
            planner.views[value] = view


def _named_sizes(node: ir.Node, variables: Sequence[View]) -> dict[str, Dim]:
    """Relax takes it on trust that two sizes agree, so only operators whose sizes have been compared may have two."""
    varying = [view for view in variables if is_open(*view.shape)]
    if len(varying) > 1 and node.op_type not in (*BROADCASTING, "Clip", "GatherND", "MatMul"):
        raise OpenSizeError
    sizes = dict.fromkeys(size for view in varying for size in view.shape if is_open(size))
    return {f"size{number}": size for number, size in enumerate(sizes)}


def _is_parameter(node: ir.Node, view: View) -> bool:
    """If TVM sees a factor of zero, it drops the other one, which may be NaN."""
    if not view.is_known or view.size > _LARGEST_PARAMETER:
        return False
    return node.op_type not in ("Div", "Mul") or view.dtype.kind != "f" or bool(view.array().all())


def _narrowed(node: ir.Node, position: int, view: View, integers: str) -> View:
    """A constant bound beyond a device's integers bounds nothing, and neither does the end of their range."""
    if not view.is_known or view.dtype != np.int64:
        return view
    limits = np.iinfo(integers)
    if node.op_type == "Max" or (node.op_type, position) == ("Clip", 1):
        return View.of(np.maximum(view.array(), limits.min))
    if node.op_type == "Min" or (node.op_type, position) == ("Clip", 2):
        return View.of(np.minimum(view.array(), limits.max))
    return view


def _may_trap(divisor: View | None) -> bool:
    """The lowest integer over -1 traps too."""
    if divisor is None or divisor.dtype.kind == "f":
        return False
    return not divisor.is_known or bool(np.isin(divisor.array(), (0, -1)).any())


def _indexed_sizes(node: ir.Node, inputs: Sequence[View | None]) -> Sequence[Dim]:
    """For an operator that takes indices, the size of the axis that each part of an index selects from."""
    data, indices, *_ = *inputs, None, None
    if data and node.op_type in ("Gather", "ScatterElements"):
        return [data.shape[attribute(node, "axis", 0)]]
    if data and indices and node.op_type in ("GatherND", "ScatterND"):
        return data.shape[attribute(node, "batch_dims", 0) :][: indices.shape[-1]]
    return ()


def _alone(node: ir.Node, inputs: Sequence[View | None], opset: int, sizes: Mapping[str, Dim]) -> bytes:
    """A model of just this node, without its names, so that equal nodes give equal bytes."""
    names = [f"input{position}" if view else "" for position, view in enumerate(inputs)]
    results = [f"output{position}" if value.name else "" for position, value in enumerate(node.outputs)]
    alone = onnx.helper.make_node(node.op_type, names, results)
    alone.attribute.extend(ir.serde.serialize_attribute(item) for item in node.attributes.values())
    graph = onnx.helper.make_graph([alone], "node", [], [onnx.ValueInfoProto(name=name) for name in results if name])
    for name, view in zip(names, inputs, strict=True):
        if view and _is_parameter(node, view):
            graph.initializer.append(onnx.numpy_helper.from_array(view.array(), name))
        elif view:
            kind = onnx.helper.np_dtype_to_tensor_dtype(view.dtype)
            shape = [{size: name for name, size in sizes.items()}.get(size, size) for size in view.shape]
            graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    return bytes(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)]).SerializeToString())


@lru_cache(maxsize=1024)
def _legalized(model: bytes) -> Any:
    passes = relax.transform
    # The importer warns that the model's outputs have no types, and prints the errors that it also raises.
    with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
        module = from_onnx(onnx.load_from_string(model))
    pipeline = [
        passes.DecomposeOpsForInference(),
        relax.backend.DispatchSortScan(),
        passes.LegalizeOps(),
        passes.AnnotateTIROpPattern(),
        passes.FoldConstant(),
        passes.FuseOps(),
        passes.FuseTIR(),
    ]
    with tvm.target.Target("llvm"):
        return tvm.transform.Sequential(pipeline)(module)


def _add_calls(planner: Planner, module: Any, variables: Sequence[View], sizes: Mapping[str, Dim]) -> list[View]:
    """Follows a Relax function that does nothing but call TIR functions. Every value is a list of tensors."""
    main = module["main"]
    values = {parameter: [view] for parameter, view in zip(main.params, variables, strict=True)}

    def evaluate(expression: Any) -> list[View]:
        if isinstance(expression, tvm.ir.Var):
            return values[expression]
        if isinstance(expression, tvm.ir.GenericConst):
            return [View.of(expression.value.numpy())]
        if isinstance(expression, relax.Tuple):
            return [view for field in expression.fields for view in evaluate(field)]
        if isinstance(expression, relax.TupleGetItem):
            return [evaluate(expression.tuple_value)[expression.index]]
        if not isinstance(expression, relax.Call) or expression.op.name != "relax.call_tir":
            raise refusal(origin_of(planner.nodes[0]), "it needs TVM's virtual machine")
        types = expression.ty.fields if isinstance(expression.ty, relax.TupleType) else [expression.ty]
        results = [
            View.new(tuple(size_of(each, sizes) for each in kind.shape.values), str(kind.dtype)) for kind in types
        ]
        function, inputs = module[expression.args[0]], evaluate(expression.args[1])
        own = _sizes_of_variables(function, [*inputs, *results])
        planner.add(_imported(planner.nodes[0].op_type, function, len(results), own), [*results, *inputs])
        return results

    for block in main.body.blocks:
        for binding in block.bindings:
            values[binding.var] = evaluate(binding.value)
    return evaluate(main.body.body)


def _sizes_of_variables(function: Any, views: Sequence[View]) -> dict[str, Dim]:
    if len(function.params) != len(views):
        raise OpenSizeError
    pairs = (
        pair
        for buffer, view in zip(function.params, views, strict=True)
        for pair in zip(buffer.shape, view.shape, strict=True)
    )
    return {str(extent.name): size for extent, size in pairs if isinstance(extent, tirx.Var)}


def _imported(op_type: str, function: Any, outputs: int, sizes: Mapping[str, Dim]) -> Imported:
    function = function.with_attr("global_symbol", "main")
    effort = 0.0
    # Made-up integers could be indices or divisors, and MetaSchedule takes only fixed shapes.
    if not sizes and all(buffer.dtype == "float32" for buffer in function.params):
        elements = sum(prod(map(int, buffer.shape)) for buffer in function.params)
        effort = _SLOWER * (elements + float(s_tir.analysis.estimate_tir_flops(tvm.IRModule({"main": function}))))
    digest = hashlib.sha256(function.script().encode()).hexdigest()[:24]
    if op_type in _TAKE_EXTREMES:
        function = function.with_body(tvm_ffi.structural_map(function.body, [(tirx.FloatImm, _unbounded)]))
    return Imported(op_type, digest, outputs, function, effort, tuple(sizes.items()))


def _unbounded(number: Any) -> Any:
    """TVM starts a maximum from the lowest finite number, which an infinite term would never replace."""
    kind = str(number.ty.dtype)
    return tirx.FloatImm(kind, number.value * inf) if abs(number.value) == np.finfo(kind).max.item() else number
