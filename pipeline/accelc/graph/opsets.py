"""Moves a graph to another opset without changing what it computes.

ONNX's own converter does the raising. Lowering, as far as opset 17, is done here. Most new versions of an operator only
add types, attributes or inputs, so a node that uses none of them is already valid in the older version. The versions
that did more have an adapter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from accelc.graph.edits import (
    MODULE,
    attribute,
    become,
    constant,
    nodes_of,
    operand,
    optional_operand,
    rank,
    set_attribute,
)
from accelc.graph.schemas import bound_types, default_of, definition_of, inline, schema_of
from accelc.graph.spellings import spell_out
from accelc.graph.tidy import tidy
from accelc.runtime.errors import EngineError, engine_errors

_NEWEST_REVIEWED = 29
_MOST_NESTED_DEFINITIONS = 4
_LARGEST_SHOWN_BYTES = 1024
# They matter only for types that the older versions lack.
_IDLE_ATTRIBUTES = ("saturate", "round_mode")
_NEW_VALUES = {
    ("Pad", 19): ("mode", "wrap"),
    ("Resize", 19): ("coordinate_transformation_mode", "half_pixel_symmetric"),
    ("ScatterElements", 18): ("reduction", "max", "min"),
    ("ScatterElements", 29): ("reduction", "mean"),
    ("ScatterND", 18): ("reduction", "max", "min"),
    ("ScatterND", 29): ("reduction", "mean"),
}


@dataclass
class _Form:
    """What a node is to become. An array among its inputs becomes a new constant."""

    op_type: str
    inputs: list[Any]
    attributes: dict[str, Any]


class _NoOlderFormError(Exception):
    pass


def lower_opset(model: ir.Model, opset: int) -> None:
    """Raises `EngineError`, naming the operator, where that is not safe. The model is then still valid, at the
    lowest opset that could be reached. Floating-point weights keep their names and layouts.
    """
    start = model.opset_imports.get("", opset)
    if start > (newest := min(_NEWEST_REVIEWED, onnx.defs.onnx_opset_version())):
        raise EngineError(f"Opset {start} cannot be lowered to {opset}: accelc knows opsets up to {newest}.")
    weights = [
        name for name, value in model.graph.initializers.items() if value.dtype and value.dtype.is_floating_point()
    ]
    for version in range(start, opset, -1):
        forms, problems = _older_forms(model, version)
        for _ in range(_MOST_NESTED_DEFINITIONS):
            if not problems:
                break
            unspelled = [node for node in problems if not spell_out(node)]
            inline(model, {node: found for node in unspelled if (found := definition_of(node, version))})
            tidy(model, weights)
            forms, problems = _older_forms(model, version)
        for node, problem in problems.items():
            raise EngineError(f"Opset {start} cannot be lowered to {opset}: {node.op_type} {problem}.")
        for node, form in forms.items():
            _apply(node, form)
        model.opset_imports[""] = version - 1
        for node in nodes_of(model):
            node.version = None


def _older_forms(model: ir.Model, version: int) -> tuple[dict[ir.Node, _Form], dict[ir.Node, str]]:
    """For the operators that changed at `version`: their forms in the one before, or why they have none."""
    forms, problems = {}, {}
    for node in nodes_of(model):
        if (schema := schema_of(node.op_type, version)) and schema.since_version == version:
            try:
                forms[node] = _older_form(node, schema)
            except _NoOlderFormError as problem:
                problems[node] = f"{problem} before opset {version}"
    return forms, problems


def _older_form(node: ir.Node, schema: OpSchema) -> _Form:
    key = (node.op_type, schema.since_version)
    older = schema_of(node.op_type, schema.since_version - 1)
    if older is None or key == ("GroupNormalization", 21):  # whose scales were once for each group
        raise _NoOlderFormError("does not exist")
    form = _Form(node.op_type, list(node.inputs), {name: item.value for name, item in node.attributes.items()})
    if key in _NEW_VALUES and (value := attribute(node, _NEW_VALUES[key][0])) in _NEW_VALUES[key][1:]:
        raise _NoOlderFormError(f"has no {_NEW_VALUES[key][0]} {value!r}")
    if key in _ADAPTERS:
        _ADAPTERS[key](node, form)
    for name in form.attributes.keys() - older.attributes.keys():
        default = default_of(schema, name) if name in schema.attributes else None
        if name not in _IDLE_ATTRIBUTES and (default is None or default.value != form.attributes[name]):
            raise _NoOlderFormError(f"has no attribute {name!r}")
        del form.attributes[name]
    while form.inputs and form.inputs[-1] is None:
        form.inputs.pop()
    if not older.min_input <= len(form.inputs) <= older.max_input or len(node.outputs) > older.max_output:
        raise _NoOlderFormError("takes other inputs or outputs")
    _check_types(node, form, older)
    return form


def _check_types(node: ir.Node, form: _Form, older: OpSchema) -> None:
    allowed = {item.type_param_str: item.allowed_type_strs for item in older.type_constraints}
    kept = [value if isinstance(value, ir.Value) else None for value in form.inputs]
    for name, types in bound_types(older, kept, node.outputs).items():
        if len(types) > 1 or f"tensor({min(types)})" not in allowed.get(name, [name]):
            raise _NoOlderFormError(f"cannot take {' with '.join(sorted(types))}")


def _apply(node: ir.Node, form: _Form) -> None:
    same = {name: item for name, item in node.attributes.items() if form.attributes.get(name) is item.value}
    become(node, form.op_type, form.inputs, **(form.attributes | same))


def _take_constant(form: _Form, index: int, name: str) -> Any:
    """Removes an optional last input, and gives its value."""
    value = form.inputs.pop(index) if index < len(form.inputs) else None
    if value is None:
        return None
    if (array := constant(value)) is None:
        raise _NoOlderFormError(f"needs constant {name}")
    return array.tolist()


def _reduce(node: ir.Node, form: _Form) -> None:
    axes, is_idle = _take_constant(form, 1, "axes"), form.attributes.pop("noop_with_empty_axes", 0)
    if axes:
        form.attributes["axes"] = axes
    elif is_idle:
        if node.op_type not in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd"):
            raise _NoOlderFormError("cannot reduce over no axes")
        form.op_type, form.attributes = "Identity", {}


def _split(node: ir.Node, form: _Form) -> None:
    if (parts := form.attributes.pop("num_outputs", None)) is None:
        return
    shape = operand(node, 0).shape
    size = None if shape is None else shape[attribute(node, "axis", 0)]
    if not isinstance(size, int):
        raise _NoOlderFormError("cannot divide an axis of unknown size")
    each = -(-size // parts)
    form.inputs[1:] = [np.array([*[each] * (parts - 1), size - each * (parts - 1)], np.int64)]


def _pad(node: ir.Node, form: _Form) -> None:
    if (axes := _take_constant(form, 3, "axes")) is None:
        return
    pads, count = constant(optional_operand(node, 1)), rank(operand(node, 0))
    if pads is None or count is None:
        raise _NoOlderFormError("has no axes")
    full = np.zeros((2, count), np.int64)
    full[:, axes] = pads.reshape(2, -1)
    form.inputs[1] = full.ravel()


def _pool(node: ir.Node, form: _Form) -> None:
    if set(form.attributes.get("dilations", ())) == {1}:
        del form.attributes["dilations"]


def _grid_sample(node: ir.Node, form: _Form) -> None:
    if rank(operand(node, 0)) != 4:
        raise _NoOlderFormError("takes only images")
    mode = form.attributes.get("mode", "linear")
    form.attributes["mode"] = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)


def _dft(node: ir.Node, form: _Form) -> None:
    axis = _take_constant(form, 2, "axis")
    form.attributes["axis"] = -2 if axis is None else axis


def _gemm(node: ir.Node, form: _Form) -> None:
    if {rank(operand(node, 0)), rank(operand(node, 1))} != {2}:
        raise _NoOlderFormError("takes only matrices")


def _mod(node: ir.Node, form: _Form) -> None:
    dtype = operand(node, 0).dtype
    if not attribute(node, "fmod", 0) and not (dtype and dtype.is_integer()):
        raise _NoOlderFormError("takes floats only with fmod")


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_ADAPTERS: dict[tuple[str, int], Callable[[ir.Node, _Form], None]] = {
    **{(f"Reduce{kind}", 18): _reduce for kind in _REDUCTIONS},
    ("AveragePool", 19): _pool,
    ("DFT", 20): _dft,
    ("Gemm", 29): _gemm,
    ("GridSample", 20): _grid_sample,
    ("LpPool", 18): _pool,
    ("Mod", 28): _mod,
    ("Pad", 18): _pad,
    ("Split", 18): _split,
}


def raise_opset(model: ir.Model, opset: int) -> ir.Model:
    """Gives a new model, which shares the old one's weights. Raises `EngineError` if an operator has no newer form."""
    old = model.opset_imports[""]
    if old < 9 and next(nodes_of(model, "Scan"), None):  # the converter would drop an axis of its inputs
        raise EngineError(f"Opset {old} cannot be raised to {opset}: Scan lost its batch axis in opset 9.")
    # ONNX's converter takes a serialised model, which cannot pass 2 GB, so it sees large weights as inputs.
    outline = model.clone()
    hidden = {}
    for name, value in tuple(outline.graph.initializers.items()):
        if value.const_value is not None and value.const_value.nbytes > _LARGEST_SHOWN_BYTES:
            hidden[name] = value.const_value
            value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
            outline.graph.initializers.pop(name)
            outline.graph.inputs.append(value)
    outline.ir_version = max(outline.ir_version, 4)  # before that, every initializer had to be an input too
    with engine_errors(f"Opset {old} cannot be raised to {opset}"):
        raised = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(outline), opset))
    for value in tuple(raised.graph.inputs):
        if value.name in hidden:
            raised.graph.inputs.remove(value)
            value.const_value = hidden[value.name]
            raised.graph.register_initializer(value)
    modules = {node.outputs[0].name: node.metadata_props.get(MODULE) for node in model.graph.all_nodes()}
    for node in raised.graph.all_nodes():
        if module := modules.get(node.outputs[0].name):
            node.metadata_props[MODULE] = module
    if old < 11:
        _keep_old_resizing(raised)
    return raised


def _keep_old_resizing(model: ir.Model) -> None:
    """Opset 11 moved the default sampling positions, and the converter does not make up for it."""
    for node in nodes_of(model, "Resize"):
        set_attribute(node, "coordinate_transformation_mode", "asymmetric")
        if attribute(node, "mode", "nearest") == "nearest":
            set_attribute(node, "nearest_mode", "floor")
