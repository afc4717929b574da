"""Reads a graph's QuantizeLinear and DequantizeLinear nodes, to find the products that can be done in integers."""

from collections.abc import Collection
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir

from accelc.graph.edits import (
    OPTIONAL_ROUNDING,
    attribute,
    bypass,
    constant,
    made_by,
    nodes_of,
    operand,
    optional_operand,
    rank,
    remove_if_unused,
    set_constant,
)
from accelc.runtime.kernels.recipes import Recipe
from accelc.runtime.tensors import Array

from ..ops import TERMS, WIDENED, Bytes
from ..shapes import Dims
from ..sizes import usual
from . import DeviceTraits
from .stored import RECIPE, recipe_of
from .values import known_shape, set_shape
from .views import View

CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_FEWEST_WINOGRAD_CHANNELS = 16


@dataclass(frozen=True)
class IntegerProduct:
    """A node whose one remaining input holds bytes. Its result is sum · scale + bias, for each filter or column."""

    integers: Bytes
    words: View
    """The weights, with the axes (depth, column), or a convolution's (group, y, x, channel, filter)."""
    scales: Array
    biases: Array


def grid_of(node: ir.Node) -> tuple[float, int] | None:
    """The scale and zero point of a QuantizeLinear or DequantizeLinear, if it has one of each, for unsigned bytes."""
    scale, zero = (constant(optional_operand(node, position)) for position in (1, 2))
    if scale is None or zero is None or scale.size != 1 or scale.dtype != np.float32 or zero.dtype != np.uint8:
        return None
    return (scale.item(), zero.item()) if scale.item() > 0 else None


def is_optional(node: ir.Node) -> bool:
    return OPTIONAL_ROUNDING in node.metadata_props


def take_integer_products(model: ir.Model, traits: DeviceTraits) -> dict[ir.Node, IntegerProduct]:
    """Rewires the graph, which is no longer valid ONNX then."""
    products = {}
    for node in nodes_of(model, "Conv", "Gemm", "MatMul"):
        source = made_by(node.inputs[0], "DequantizeLinear")
        if source and node.graph is model.graph and (product := _as_integer_product(node, grid_of(source), traits)):
            products[node] = product
            node.replace_input_with(0, source.inputs[0])
            node.resize_inputs(1)
        else:
            _read_float_weights(node)
    for node in list(nodes_of(model, "DequantizeLinear")):
        _skip_rounding(node, products)
        if first_user := next((user for user in model.graph if node.outputs[0] in user.inputs), None):
            first_user.prepend(node)  # so that the kernel which takes in that user can take this in too
    for node in reversed(list(nodes_of(model, *CONVERSIONS))):
        remove_if_unused(node)
    return products


def _as_integer_product(node: ir.Node, grid: tuple[float, int] | None, traits: DeviceTraits) -> IntegerProduct | None:
    if not traits.dot or not grid or (traits.dot == "pairs" and _winograd_pixels(node) >= traits.winograd_pixels):
        return None
    weights, bias = _weights_of(node), optional_operand(node, 2)
    biases = np.float32(0) if bias is None else _dequantised(bias)
    if weights is None or biases is None or (rank(operand(node, 0)) or 0) < 2:
        return None
    (steps, scales), (input_scale, zero) = weights, grid
    if biases.shape not in ((), scales.shape):
        return None
    stored = _stored_steps(operand(node, 1))
    recipe = recipe_of(stored) or Recipe(tuple(stored.shape.numpy()), steps.dtype)
    groups, dot, scales = attribute(node, "group", 1), traits.dot, scales.astype(np.float64) * input_scale
    if node.op_type == "Conv":
        grouped = recipe.reshape(groups, len(steps) // groups, steps.shape[1], -1, steps.shape[-1])
        recipe = grouped.transpose(0, 3, 4, 2, 1)
    elif attribute(node, "transB"):
        recipe = recipe.transpose(1, 0)
    if groups > 1 and recipe.shape[-2:] == (1, 1):
        recipe, dot = recipe.astype(np.float32), WIDENED
    elif groups > 1 and steps.shape[1] % TERMS:  # a word would span two groups
        return None
    else:
        recipe = _in_words(recipe)
        biases = biases - (zero - 128 * (dot == "signed")) * scales * steps.reshape(len(steps), -1).sum(axis=1)
    words = View.of(recipe.apply(stored.numpy()).reshape(recipe.shape), recipe if recipe.source else None)
    if dot != WIDENED and _largest_pair(words.array()) > traits.largest_pair:
        return None
    return IntegerProduct(Bytes(dot, zero), words, scales.astype(np.float32), np.asarray(biases, np.float32))


def _winograd_pixels(node: ir.Node) -> int:
    """How many it makes, if it is a convolution that suits the method."""
    filters, images = _sizes_of(operand(node, 1)), usual(_sizes_of(node.outputs[0]))
    is_plain = {attribute(node, "group", 1), *attribute(node, "strides", ()), *attribute(node, "dilations", ())} == {1}
    suits = node.op_type == "Conv" and is_plain and filters[2:] == (3, 3) and filters[1] >= _FEWEST_WINOGRAD_CHANNELS
    return int(prod(images) // filters[0]) if suits else 0


def _largest_pair(words: Array) -> int:
    return int(np.abs(words.view(np.int8).reshape(-1, 2).sum(axis=1, dtype=np.int16)).max())


def _in_words(weights: Recipe) -> Recipe:
    """From bytes with the axes (..., depth, column) to words. Zeros fill up the last."""
    *outer, _, columns = weights.shape
    terms = weights.padded(-2, TERMS).reshape(-1, TERMS, columns).transpose(0, 2, 1)
    return terms.view(np.int32).reshape(*outer, -1, columns)


def _stored_steps(dequantised: ir.Value) -> ir.TensorProtocol:
    maker = dequantised.producer()
    assert maker is not None
    steps = operand(maker, 0).const_value
    assert steps is not None
    return steps


def _weights_of(node: ir.Node) -> tuple[Array, Array] | None:
    """Signed bytes with the outputs as their first axis, and each output's scale."""
    maker = made_by(node.inputs[1], "DequantizeLinear")
    is_plain = not attribute(node, "transA") and attribute(node, "alpha", 1.0) == attribute(node, "beta", 1.0) == 1
    if maker is None or not is_plain or (parts := _constant_operands(maker)) is None:
        return None
    steps, scales, zeros = parts
    if steps.dtype != np.int8 or zeros.any() or steps.ndim not in ((3, 4) if node.op_type == "Conv" else (2,)):
        return None
    if node.op_type != "Conv" and not attribute(node, "transB"):
        steps, scales = steps.T, scales.T
    return (steps, np.broadcast_to(scales.ravel(), len(steps))) if scales.size == len(scales) else None


def _constant_operands(dequantiser: ir.Node) -> tuple[Array, Array, Array] | None:
    """The steps, scales and zero points, each with as many axes as the first."""
    steps, scales = (constant(value) for value in dequantiser.inputs[:2])
    given = optional_operand(dequantiser, 2)
    zeros = np.zeros(1, np.int8) if given is None else constant(given)
    if steps is None or scales is None or zeros is None or attribute(dequantiser, "block_size"):
        return None
    if scales.dtype != np.float32 or steps.dtype not in (np.int8, np.uint8, np.int32):
        return None
    shape = [1] * steps.ndim
    if scales.size > 1:
        shape[attribute(dequantiser, "axis", 1)] = -1
    return steps, scales.reshape(shape), zeros.reshape(shape)


def _dequantised(value: ir.Value) -> Array | None:
    """The floats of a constant, which may be stored as integers."""
    maker = made_by(value, "DequantizeLinear")
    if maker is None or (parts := _constant_operands(maker)) is None:
        return constant(value)
    steps, scales, zeros = parts
    return np.asarray((steps.astype(np.float32) - zeros.astype(np.float32)) * scales)


def _read_float_weights(node: ir.Node) -> None:
    """So that they can be packed ahead."""
    for position, value in enumerate(node.inputs):
        if value and made_by(value, "DequantizeLinear") and (floats := _dequantised(value)) is not None:
            tensor, maker = ir.Tensor(floats), value.producer()
            assert maker is not None
            if (
                (parts := _constant_operands(maker))
                and not parts[2].any()
                and (stored := recipe_of(_stored_steps(value)))
            ):
                tensor.meta[RECIPE] = stored.astype(np.float32).scaled(parts[1])
            set_constant(node, position, tensor)


def _skip_rounding(dequantiser: ir.Node, products: Collection[ir.Node]) -> None:
    """Results are floats before they are rounded, so readers of floats can have them as they were.

    Only an addition, such as a residual's, keeps to bytes that are stored anyway: it would wait for memory otherwise.
    """
    quantiser = made_by(dequantiser.inputs[0], "QuantizeLinear")
    if quantiser is None or not is_optional(quantiser):
        return
    is_stored = any(user in products for user in quantiser.outputs[0].consumers())
    for user, position in tuple(dequantiser.outputs[0].uses()):
        if not (is_stored and user.op_type == "Add"):
            user.replace_input_with(position, quantiser.inputs[0])


def restore_row_axes(model: ir.Model) -> None:
    """Gives flattened values back their axes. The graph is no longer valid ONNX then.

    A Gemm takes only a matrix, so Reshapes surround it, and nothing fuses across those. Kernels take any rows.
    """
    for flattening in nodes_of(model, "Reshape"):
        flat = _sizes_of(flattening.outputs[0])
        if len(flat) != 2 or not (region := _flat_region(flattening.outputs[0])):
            continue
        values, ends = region
        shapes = map(_sizes_of, (*(end.outputs[0] for end in ends), operand(flattening, 0)))
        rows = next((shape[:-1] for shape in shapes if len(shape) > 2 and prod(shape[:-1]) == flat[0]), flat[:1])
        for value in values:
            set_shape(value, (*rows, _sizes_of(value)[-1]))
        for reshape in (flattening, *ends):
            if _sizes_of(reshape.outputs[0]) == _sizes_of(operand(reshape, 0)) != ():
                bypass(reshape, operand(reshape, 0))


def _sizes_of(value: ir.Value) -> Dims:
    return known_shape(value) or ()


def _flat_region(matrix: ir.Value) -> tuple[list[ir.Value], list[ir.Node]] | None:
    """The values that are made from a matrix row by row, and the Reshapes in which all of that ends, if it does."""
    values, ends = [matrix], []
    for value in values:  # which grows as more are found
        if value.is_graph_output() or _sizes_of(value)[:-1] != _sizes_of(matrix)[:1]:
            return None
        for user, position in value.uses():
            if user.op_type == "Reshape":
                ends.append(user)
            elif position == 0 and _works_row_by_row(user):
                values.append(user.outputs[0])
            else:
                return None
    return values, ends


def _works_row_by_row(node: ir.Node) -> bool:
    if node.domain:
        return False
    if node.op_type in CONVERSIONS:
        return grid_of(node) is not None
    ranks = [getattr(constant(value), "ndim", None) for value in node.inputs[1:]]
    if node.op_type in ("Gemm", "MatMul"):  # one in integers has no other inputs left
        return not attribute(node, "transA") and ranks in ([], [2], [2, 0], [2, 1])
    return node.op_type in ("Add", "Mul") and ranks in ([0], [1])
