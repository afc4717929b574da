"""Puts a lowered network's marked products in bf16.

A left factor is read from a twin of its block, which holds the same elements rounded. The kernels that write the block
write the twin too, or only the twin if nothing needs the floats.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from accelc.graph.bf16 import is_in_bf16
from accelc.runtime.kernels.recipes import Recipe

from ..ops import TO_BF16, Access, Bf16, Convolution, Epilogue, MatrixProduct, Operation
from ..shapes import Axes, Dims
from ..sizes import usual
from . import DeviceTraits
from .network import Launch
from .planner import Planner
from .views import Block, View

_BITS = np.dtype(np.uint16)
_SMALL_GROUP = 8
"""Groups up to this size leave most of a vector idle in a product, and have a template of their own in fp32."""


def round_products(planner: Planner) -> None:
    network, amx = planner.network, planner.traits.amx
    products = {launch for launch in network.launches if _can_round(launch, planner.traits)}
    ends = {view.block for view in (*network.inputs.values(), *network.outputs.values())}
    twins = {block: Block(block.size // 2) for block in {_left(launch).block for launch in products}}
    stored, opaque, read = set[Block](), set[Block](), set(ends)
    for launch in network.launches:
        written = _written(launch)
        for position, view in enumerate(launch.tensors):
            if position in written:
                stored.add(view.block)
            elif not written:  # it may write this, and cannot round
                opaque.add(view.block)
            elif not (launch in products and position == _epilogue(launch).arity):
                read.add(view.block)
    fused = {block: twin for block, twin in twins.items() if block in stored and block not in opaque}
    launches, network.launches, copied, words = network.launches, [], set[View](), dict[View, View]()
    for launch in launches:
        if launch in products:
            left = _left(launch)
            rounded = replace(left, block=twins[left.block], dtype=_BITS)
            if left.block not in fused and left not in copied:
                copied.add(left)
                planner.nodes = list(launch.nodes[:1])
                planner.map(left, [rounded], Epilogue((), (), (Operation(TO_BF16, (0,)),)))
            launch = _in_words(launch, rounded, words, amx)
        network.launches.append(_writing_twins(launch, fused, read))


def _epilogue(launch: Launch) -> Epilogue:
    op: Any = launch.op
    epilogue: Epilogue = op.epilogue
    return epilogue


def _left(launch: Launch) -> View:
    return launch.tensors[_epilogue(launch).arity]


def _written(launch: Launch) -> Sequence[int]:
    """The positions of the tensors that its epilogue stores."""
    if not hasattr(launch.op, "epilogue"):
        return ()
    epilogue = _epilogue(launch)
    return 0, *range(epilogue.arity - len(epilogue.further), epilogue.arity)


def _can_round(launch: Launch, traits: DeviceTraits) -> bool:
    """The terms of a sum must lie in pairs, each in a word of its own."""
    op = launch.op
    if not (isinstance(op, MatrixProduct | Convolution) and is_in_bf16(launch.nodes[0])) or op.arithmetic:
        return False
    left = _left(launch)
    *apart, step = left.broadcast(left.shape).strides
    terms = left.shape[-1] // (op.groups if isinstance(op, Convolution) else 1)
    has_many_pixels = usual(prod(op.epilogue.shape[:-1])) >= traits.winograd_pixels
    if isinstance(op, Convolution) and op.suits_winograd and has_many_pixels and not traits.amx:
        return False
    if isinstance(op, Convolution) and op.groups > 1 and op.filters <= _SMALL_GROUP:
        return False
    return step == 1 and not any(count % 2 for count in (terms, left.offset, *apart))


def _in_words(launch: Launch, left: View, words: dict[View, View], amx: bool) -> Launch:
    op, weights = launch.op, launch.weights
    if isinstance(op, MatrixProduct):
        batch, rows = (Axes(axes.shape, _halved(axes.strides)) for axes in (op.batch, op.rows))
        depth, right, apart = Axes((op.depth.size // 2,), (1,)), op.right, 0
        if right:
            (apart,) = right.depth.strides
            right = replace(right, depth=Axes(depth.shape, (2 * apart,)))
        op = replace(op, batch=batch, rows=rows, depth=depth, right=right, arithmetic=Bf16(apart, amx))
    else:
        assert isinstance(op, Convolution)
        image, strides = op.window.image, op.window.strides
        window = replace(op.window, image=(*image[:3], image[3] // 2), strides=(*_halved(strides[:3]), 1))
        apart = op.weights[3] if op.weights else 0
        walk = op.weights and (*op.weights[:3], 2 * apart, op.weights[4])
        op = replace(op, window=window, weights=walk, arithmetic=Bf16(apart, amx))
    if weights and weights not in words:
        words[weights] = _paired(weights)
    tensors = list(launch.tensors)
    tensors[op.epilogue.arity] = View(
        left.block, np.dtype(np.float32), (*left.shape[:-1], left.shape[-1] // 2),
        (*_halved(left.strides[:-1]), 1), left.offset // 2,
    )  # fmt: skip
    return replace(launch, op=op, tensors=tuple(tensors), weights=weights and words[weights])


def _halved(strides: Dims) -> Dims:
    return tuple(stride // 2 for stride in strides)


def _paired(weights: View) -> View:
    """From floats with the axes (..., depth, column) to words."""
    *outer, _, columns = weights.shape

    def paired(floats: Recipe) -> Recipe:
        terms = floats.rounded().reshape(-1, 2, columns).transpose(0, 2, 1)
        return terms.view(np.int32).reshape(*outer, -1, columns)

    recipe, stored = paired(Recipe(weights.shape, weights.dtype)), weights.block.recipe
    stored = stored and paired(stored.strided(weights.shape, weights.strides, weights.offset))
    return View.of(recipe.apply(weights.array()).reshape(recipe.shape), stored)


def _writing_twins(launch: Launch, twins: dict[Block, Block], read: set[Block]) -> Launch:
    written = _written(launch)
    if not any(launch.tensors[position].block in twins for position in written):
        return launch
    epilogue = _epilogue(launch)
    operations = list(epilogue.operations)

    def stores() -> Iterator[tuple[int, View, Access]]:
        for position, number in zip(written, (len(operations), *epilogue.further), strict=True):
            view, access = launch.tensors[position], epilogue.tensors[position]
            if view.block in read or view.block not in twins:
                yield number, view, access
            if view.block in twins:
                operations.append(Operation(TO_BF16, (number,)))
                twin = replace(view, block=twins[view.block], dtype=_BITS)
                yield len(operations), twin, Access(access.strides, _BITS.name)

    *further, (_, output, access) = sorted(stores(), key=lambda store: store[0])  # the last result is the output
    operands = slice(1, epilogue.arity - len(epilogue.further))
    accesses = (access, *epilogue.tensors[operands], *(each for *_, each in further))
    rounding = Epilogue(epilogue.shape, accesses, tuple(operations), tuple(number for number, *_ in further))
    tensors = (output, *launch.tensors[operands], *(view for _, view, _ in further), *launch.tensors[epilogue.arity :])
    op: Any = launch.op
    return replace(launch, op=replace(op, epilogue=rounding), tensors=tensors)
