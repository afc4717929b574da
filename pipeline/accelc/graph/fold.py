"""The "fold" rewrite: all that can be done to weights and layouts ahead of inference, in standard operators."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from accelc.graph.derived import scaled
from accelc.graph.edits import (
    attribute,
    become,
    bypass,
    constant,
    is_used_once,
    made_by,
    nodes_of,
    operand,
    optional_operand,
    rank,
    remove_if_unused,
    set_attribute,
    set_constant,
)
from accelc.graph.tidy import infer_shapes, sweep, tidy
from accelc.graph.transposes import fold_transposes, permutation
from accelc.runtime.tensors import Array

_OLDEST_OPSET = 18  # the passes expect axes and pads as inputs, where older operators had attributes
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)


@dataclass(frozen=True)
class _Affine:
    """`source * scale + shift`. Both are vectors: of one number, or of one for each place along axis 1."""

    source: ir.Value
    scale: Array
    shift: Array


def fold(model: ir.Model) -> None:
    tidy(model)
    if model.opset_imports.get("", 0) >= _OLDEST_OPSET:
        fold_transposes(model)
        _fold_pads(model)
        _fold_scales(model)
        sweep(model)
        infer_shapes(model)


def _reader(layer: ir.Node) -> ir.Node:
    """The node that reads a layer's input: the layer, or the transpose that a channels-last model has ahead of it."""
    transpose = made_by(layer.inputs[0], "Transpose")
    return transpose if transpose and is_used_once(transpose.outputs[0]) else layer


def _fold_pads(model: ir.Model) -> None:
    """Moves padding with zeros into the convolution or pooling that follows it."""
    for node in nodes_of(model, "Conv", "MaxPool", "AveragePool"):
        reader = _reader(node)
        pad = made_by(reader.inputs[0], "Pad")
        if pad is None or (widths := _zero_padding(pad)) is None:
            continue
        if reader is not node:
            widths = widths[:, permutation(reader)]
        if not widths[:, :2].any() and _can_take(node, pad, widths[:, 2:]):
            own = attribute(node, "pads", 0)
            set_attribute(node, "pads", (widths[:, 2:].ravel() + own).tolist())
            node.attributes.pop("auto_pad", None)
            if node.op_type == "AveragePool":
                set_attribute(node, "count_include_pad", 1)
            reader.replace_input_with(0, operand(pad, 0))
            if reader is not node:
                reader.outputs[0].shape = None
            remove_if_unused(pad)


def _zero_padding(pad: ir.Node) -> Array | None:
    """The widths before each axis, above those after it."""
    widths, given_fill = constant(pad.inputs[1]), optional_operand(pad, 2)
    fill = np.zeros(1) if given_fill is None else constant(given_fill)
    if widths is None or (widths < 0).any() or attribute(pad, "mode", "constant") != "constant":
        return None
    if optional_operand(pad, 3) is not None or fill is None or fill.any():
        return None
    return widths.reshape(2, -1)


def _can_take(node: ir.Node, pad: ir.Node, widths: Array) -> bool:
    if attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    if node.op_type == "Conv":
        return True
    if attribute(node, "ceil_mode", 0) or np.any(attribute(node, "pads", 0)) or len(node.outputs) > 1:
        return False
    if np.any(np.not_equal(attribute(node, "dilations", 1), 1)) or (widths >= attribute(node, "kernel_shape")).any():
        return False
    # Max pooling ignores its own padding, which is the same as zeros only if nothing is below zero.
    return node.op_type == "AveragePool" or made_by(pad.inputs[0], "Relu", "Sigmoid") is not None


def _fold_scales(model: ir.Model) -> None:
    """Moves batch norm, and constant scales and shifts, into the weights of convolutions and dense layers."""
    for node in nodes_of(model, "BatchNormalization", "Conv", *_ARITHMETIC):
        if node.op_type == "Conv":
            _absorb_input_scale(node)
        elif (affine := _as_affine(node)) and is_used_once(affine.source):
            if layer := made_by(affine.source, "Conv", "ConvTranspose", "Gemm", "MatMul"):
                if _absorb(layer, affine):
                    bypass(node, affine.source)
            elif node.op_type == "Add":
                _join_as_batch_norm(node, affine)


def _as_affine(node: ir.Node) -> _Affine | None:
    with np.errstate(all="ignore"):
        affine = _batch_norm(node) if node.op_type == "BatchNormalization" else _arithmetic(node)
    if affine is None or affine.source.dtype not in _WIDE_FLOATS:
        return None
    return affine if np.isfinite(affine.scale).all() and np.isfinite(affine.shift).all() else None


def _batch_norm(node: ir.Node) -> _Affine | None:
    arrays = [array.astype(np.float64) for value in node.inputs[1:] if (array := constant(value)) is not None]
    if len(arrays) != 4 or attribute(node, "training_mode", 0):
        return None
    gamma, beta, mean, variance = arrays
    scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return _Affine(operand(node, 0), scale, beta - mean * scale)


def _arithmetic(node: ir.Node) -> _Affine | None:
    index = 0 if node.op_type in ("Add", "Mul") and constant(node.inputs[0]) is not None else 1
    source, array = operand(node, 1 - index), constant(node.inputs[index])
    axes = rank(source)
    if array is None or source.shape is None or axes is None or axes < max(2, array.ndim):
        return None
    if array.size != 1:
        sizes = (1,) * (axes - array.ndim) + array.shape
        if sizes[1] != array.size or source.shape[1] != array.size:
            return None
    vector = array.astype(np.float64).ravel()
    if node.op_type in ("Add", "Sub"):
        return _Affine(source, np.ones(1), vector if node.op_type == "Add" else -vector)
    return _Affine(source, vector if node.op_type == "Mul" else 1 / vector, np.zeros(1))


def _absorb(layer: ir.Node, affine: _Affine) -> bool:
    weight, given_bias = constant(layer.inputs[1]), optional_operand(layer, 2)
    bias = np.zeros(1) if given_bias is None else constant(given_bias)
    if weight is None or bias is None:
        return False
    if layer.op_type == "MatMul":
        if weight.ndim != 2 or rank(operand(layer, 0)) != 2:
            return False
        layer.op_type = "Gemm"
    if layer.op_type == "Gemm":
        bias = bias * attribute(layer, "beta", 1.0)
        layer.attributes.pop("beta", None)
    groups = attribute(layer, "group", 1) if layer.op_type == "ConvTranspose" else 1
    rows_are_outputs = layer.op_type == "Conv" or attribute(layer, "transB", 0)
    channels = weight.shape[0] if rows_are_outputs else weight.shape[1] * groups
    scale = np.broadcast_to(affine.scale, channels)
    if (scale != 1).any():
        if rows_are_outputs:
            factors = scale.reshape(-1, 1)
        else:
            factors = np.repeat(scale.reshape(groups, -1), weight.shape[0] // groups, axis=0)
        _scale_weight(layer, weight, factors)
    bias = bias * scale + affine.shift
    if given_bias is not None or bias.any():
        set_constant(layer, 2, bias.astype(weight.dtype))
    return True


def _absorb_input_scale(conv: ir.Node) -> None:
    """A shift cannot follow the scale in, since the convolution pads with zeros after it."""
    reader = _reader(conv)
    node, weight = made_by(reader.inputs[0], "Mul", "Div"), constant(conv.inputs[1])
    if node is None or weight is None or not is_used_once(node.outputs[0]) or not (affine := _as_affine(node)):
        return
    if reader is not conv and affine.scale.size > 1:
        return
    groups = attribute(conv, "group", 1)
    scale = np.broadcast_to(affine.scale, weight.shape[1] * groups)
    _scale_weight(conv, weight, np.repeat(scale.reshape(groups, -1), weight.shape[0] // groups, axis=0))
    bypass(node, affine.source)


def _scale_weight(layer: ir.Node, weight: Array, factors: Array) -> None:
    """`factors` spans the first two axes of the weight."""
    tensor = operand(layer, 1).const_value
    assert tensor is not None
    factors = factors.astype(weight.dtype).reshape(factors.shape + (1,) * (weight.ndim - 2))
    set_constant(layer, 1, scaled(tensor, factors))


def _join_as_batch_norm(add: ir.Node, shifted: _Affine) -> None:
    """Keras spells batch norm as a Mul and an Add, which take engines out of their blocked image layouts."""
    mul = made_by(shifted.source, "Mul")
    if mul is None or rank(shifted.source) != 4 or not (gain := _as_affine(mul)):
        return
    if gain.scale.size == shifted.shift.size > 1 and gain.source.dtype == ir.DataType.FLOAT:
        epsilon = 2.0**-10  # adds to the variance below to give exactly one
        mean = np.zeros_like(gain.scale)
        vectors = np.array([gain.scale, shifted.shift, mean, mean + 1 - epsilon], np.float32)
        become(add, "BatchNormalization", [gain.source, *vectors], epsilon=epsilon)
        remove_if_unused(mul)
