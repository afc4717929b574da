"""What language models add: a cache that is written in place, rotary embeddings, and weights in blocks."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from accelc.graph.blocks import BLOCK, PRODUCT
from accelc.graph.edits import attribute, operand
from accelc.runtime.kernels.recipes import Recipe
from accelc.runtime.runner import CACHE, NEXT

from ...ops import (
    LOAD,
    ROUNDED_BLOCK,
    BlockProduct,
    Epilogue,
    Operation,
    Put,
    RootMeanSquare,
    RoundBlocks,
    grouped_columns,
)
from ...shapes import Axes, Run
from ..fusion import Fusion
from ..idioms import ROOT_MEAN_SQUARE, ROTATE
from ..planner import Planner, Rule, require
from ..views import View
from .movement import safe_indices

_ROTATION = (
    *(Operation(LOAD, (), (position,)) for position in (1, 2, 3, 4)),
    Operation("Mul", (0, 1)),
    Operation("Mul", (2, 3)),
    Operation("Mul", (6, 4)),
    Operation("Add", (5, 7)),
)


def writes_cache(node: ir.Node) -> bool:
    name = str(node.inputs[0].name) if node.op_type == "ScatterND" and node.inputs[0] else ""
    return name.startswith(CACHE) and node.outputs[0].name == NEXT + name


def write_cache(planner: Planner, node: ir.Node) -> None:
    cache, rows = planner.view(node.inputs[0]), planner.view(node.inputs[2])
    indices = safe_indices(planner, node, cache.shape[:1])
    planner.add(Put(rows.shape, rows.strides), [cache, indices, rows])
    planner.views[node.outputs[0]] = cache


def _root_mean_square(planner: Planner, node: ir.Node) -> None:
    source = planner.view(node.inputs[0])
    epilogue, tensors = Fusion(planner, node.outputs[0]).finish()
    planner.add(RootMeanSquare(source.strides, epilogue, attribute(node, "epsilon")), [*tensors, source])


def _rotate(planner: Planner, node: ir.Node) -> None:
    """With the halves on an axis of their own, swapping them is only a view."""
    *outer, width = shape = planner.view(node.inputs[0]).shape
    result = planner.place(node.outputs[0], planner.view(node.inputs[0]).order)
    halves = (*outer, 2, width // 2)
    target, x, cosines, sines = (
        view.reshaped((*view.shape[:-1], *halves[-2:])).broadcast(halves)
        for view in (result, *map(planner.view, node.inputs))
    )
    swapped, signs = x.sliced(len(shape) - 1, Run(1, 2, -1)), View.of(np.array([[-1], [1]], np.float32))
    planner.map(x, [target, cosines, swapped, sines, signs.broadcast(halves)], Epilogue((), (), _ROTATION))


def _block_product(planner: Planner, node: ir.Node) -> None:
    columns, depth, bits = (attribute(node, name) for name in ("N", "K", "bits"))
    is_plain = bits in (4, 8) and attribute(node, "block_size") == BLOCK and depth % BLOCK == 0
    require(is_plain and not any(node.inputs[3:]), f"blocks of {BLOCK} weights of 4 or 8 bits, without zero points")
    require(node.outputs[0].dtype == ir.DataType.FLOAT and all(map(planner.is_constant, node.inputs[1:3])), "float32")
    words = depth * bits // 32
    steps = replace(planner.view(node.inputs[1]), dtype=np.dtype(np.int32), shape=(columns, words), strides=(words, 1))
    left, scales = _left_factor(planner, operand(node, 0), bits), _scales(planner, operand(node, 2), columns)
    epilogue, tensors = Fusion(planner, node.outputs[0]).finish()
    rows = Axes.of(left.shape[:-1], left.strides[:-1])
    op = BlockProduct(rows, depth, columns, bits, scales.dtype.name, planner.traits.dot_for_blocks, epilogue)
    planner.add(op, [*tensors, left, scales], steps)


def _left_factor(planner: Planner, value: ir.Value, bits: int) -> View:
    """Where the device multiplies bytes it is rounded, once for all the products that read it."""
    left = planner.view(value)
    if planner.traits.dot_for_blocks and (value, bits) in planner.shared:
        return planner.shared[value, bits]
    left = left if left.strides[-1] == 1 else planner.copy(left)
    if not planner.traits.dot_for_blocks:
        return left
    *rows, depth = left.shape
    planner.shared[value, bits] = rounded = View.new((*rows, depth // BLOCK * ROUNDED_BLOCK))
    planner.add(RoundBlocks(Axes.of(tuple(rows), left.strides[:-1]), depth, bits), [rounded, left])
    return rounded


def _scales(planner: Planner, value: ir.Value, columns: int) -> View:
    """As `BlockProduct` reads them."""
    given = planner.view(value)
    floats = np.ascontiguousarray(given.array())
    stored = given.block.recipe if given.is_dense and given.size * 4 == given.block.size else None
    recipe = (stored or Recipe(floats.shape, floats.dtype)).reshape(columns, -1)
    earlier = len(recipe.steps)
    if planner.traits.short_scales and not floats.view(np.uint16).ravel()[::2].any():
        recipe = recipe.view(np.uint16).strided(recipe.shape, (2 * recipe.shape[1], 2), 1)
    recipe = grouped_columns(recipe)
    content = replace(recipe, steps=recipe.steps[earlier:]).apply(floats).reshape(recipe.shape)
    return View.of(content, recipe if stored else None)


RULES: dict[str, Rule] = {ROOT_MEAN_SQUARE: _root_mean_square, ROTATE: _rotate, PRODUCT: _block_product}
