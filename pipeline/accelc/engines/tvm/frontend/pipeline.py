"""Lowers an ONNX graph: a few passes over the whole of it, and then a rule for each node."""

from collections.abc import Mapping
from functools import partial
from heapq import heappop, heappush
from math import inf, prod
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from accelc.graph.canonical import OPSET
from accelc.graph.derived import collapse
from accelc.graph.long_attention import attend_in_bands
from accelc.graph.opsets import raise_opset
from accelc.runtime.errors import EngineError
from accelc.runtime.runner import CACHE, NEXT

from ..sizes import OpenAxis, usual
from . import DeviceTraits
from .attention import fuse_attention
from .bands import convolve_in_bands
from .bf16 import round_products
from .group_norms import normalize_groups_by_channel
from .idioms import gather_idioms
from .network import LoweredNetwork, name_of, origin_of, refusal, refusing
from .overflow import guard_overflow
from .pairs import pair_products
from .planner import NoTemplateError, Planner
from .pooling import pool_before_convolving
from .prologues import fuse_prologues
from .quantised import restore_row_axes, take_integer_products
from .rest import cut_off_rest
from .rules import RULES, sequences
from .rules.arithmetic import lower_integer_product
from .rules.language import write_cache, writes_cache
from .rules.movement import VIEWS
from .rules.relax import import_node
from .slices import slice_batches
from .speller import spell
from .spellings import SPELLINGS
from .values import known_shape, set_shape, shape_of
from .views import View
from .warmth import mark_warm_weights

_OLDEST_OPSET = 18
_SMALL = 4096
_TYPES = frozenset({"bool", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"})
_WIDE_UNSIGNED = frozenset({"uint16", "uint32", "uint64"})


def lower(graph: Path, traits: DeviceTraits, axes: Mapping[tuple[str, int], OpenAxis] | None = None) -> LoweredNetwork:
    """`axes` has those that are open, by their input's name and their place in it."""
    model = ir.load(graph)
    collapse(model)
    rest = cut_off_rest(model, graph) if traits.leaves_rest else None
    if model.opset_imports.setdefault("", OPSET) < _OLDEST_OPSET:
        model = raise_opset(model, OPSET)
    opset = model.opset_imports[""]
    attend_in_bands(model, traits.largest_head)
    if any(value.shape is None or not value.shape.is_static() for node in model.graph for value in node.outputs):
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    _open_inputs(model.graph, axes or {})
    normalize_groups_by_channel(model)
    pool_before_convolving(model)
    conditions = spell(model, SPELLINGS)
    gather_idioms(model.graph)
    in_integers = take_integer_products(model, traits)
    if in_integers:
        restore_row_axes(model)
    else:
        slice_batches(model.graph, traits.room)
        convolve_in_bands(model.graph, traits.near_room)
    nodes = _small_first(model.graph)
    planner = Planner(nodes, traits)
    planner.network.conditions, planner.network.rest = conditions, rest
    for value in model.graph.inputs:
        if value.const_value is None:
            view = View.new(shape_of(value), _type_of(value, traits))
            planner.views[value] = planner.network.inputs[str(value.name)] = view
    for node in nodes:
        planner.nodes = [node]
        with refusing(node):
            if node in in_integers:
                lower_integer_product(planner, node, in_integers[node])
            elif writes_cache(node):
                write_cache(planner, node)
            elif node not in planner.fused:
                _lower_node(planner, node, opset)
    for value in (value for value in model.graph.outputs if not str(value.name).startswith(NEXT + CACHE)):
        planner.nodes = [value.producer() or ir.node("Identity", [], outputs=[ir.Value(name=value.name)])]
        planner.network.outputs[str(value.name)] = _alone_in_its_block(planner, planner.view(value))
    if not planner.network.launches:  # every output is empty, but a runner needs something to call
        planner.copy(View.of(np.zeros(1, np.float32)))
    fuse_attention(planner.network, traits.largest_head)
    if traits.bf16:
        round_products(planner)
    if traits.prologues:
        fuse_prologues(planner.network)
    if traits.pairs:
        pair_products(planner.network)
    if traits.near_room < inf:
        mark_warm_weights(planner.network)
    return planner.network


def _open_inputs(graph: ir.Graph, axes: Mapping[tuple[str, int], OpenAxis]) -> None:
    for value in graph.inputs:
        if value.shape is not None and not value.shape.is_static():
            places = ((size, axes.get((str(value.name), place))) for place, size in enumerate(value.shape))
            if None not in (shape := [size if isinstance(size, int) else axis and axis.size for size, axis in places]):
                set_shape(value, shape)


def _small_first(graph: ir.Graph) -> list[ir.Node]:
    """Nodes that cost next to nothing come as soon as they can, so that none of them holds up a fusion."""
    positions = {node: position for position, node in enumerate(graph)}
    awaited = {node: len(node.predecessors()) for node in graph}

    def urgency(node: ir.Node) -> tuple[bool, int]:
        is_small = all(
            (shape := known_shape(value)) is not None and usual(prod(shape)) <= _SMALL for value in node.outputs
        )
        return not is_small and node.op_type not in VIEWS, positions[node]

    ready = sorted((urgency(node), node) for node in graph if not awaited[node])
    nodes = []
    while ready:
        nodes.append(node := heappop(ready)[1])
        for user in node.successors():
            if user in awaited:
                awaited[user] -= 1
                if not awaited[user]:
                    heappush(ready, (urgency(user), user))
    return nodes


def _alone_in_its_block(planner: Planner, view: View) -> View:
    """The runner gives each input and output a place of its own in each call."""
    network = planner.network
    is_taken = any(view.block is other.block for other in (*network.inputs.values(), *network.outputs.values()))
    is_whole = view.is_dense and view.block.size == view.size * view.dtype.itemsize
    return view if is_whole and not is_taken and not view.is_constant else planner.copy(view)


def _lower_node(planner: Planner, node: ir.Node, opset: int) -> None:
    for value in node.outputs:
        if value.dtype is not None:
            _type_of(value, planner.traits)
    if node.op_type != "Concat" and any(value and 0 in shape_of(value) for value in node.inputs[:1]):
        raise refusal(origin_of(node), "its input is empty")
    guard_overflow(planner, node, partial(_lower_node, opset=opset))
    rules = RULES | (sequences.SERIAL_RULES if planner.traits.serial else sequences.PARALLEL_RULES)
    try:
        if name_of(node) not in rules:
            form = "this form of it" if name_of(node) in SPELLINGS else "this operator"
            raise NoTemplateError(f"it has no template for {form}")
        rules[name_of(node)](planner, node)
    except NoTemplateError as reason:
        planner.network.fallbacks[node] = str(reason)
        import_node(planner, node, opset)


def _type_of(value: ir.Value, traits: DeviceTraits) -> str:
    name = "unknown" if value.dtype is None else value.dtype.numpy().name
    is_extra = (traits.half and name == "float16") or (traits.integers == "int64" and name in _WIDE_UNSIGNED)
    if name not in _TYPES and not is_extra:
        producer, users = value.producer(), " and ".join(dict.fromkeys(map(origin_of, value.consumers())))
        what = f"The result of {origin_of(producer)}" if producer else f"Input {value.name!r} of {users or 'the model'}"
        raise EngineError(f"{what} has the type {name}, which the tvm engine does not take.")
    return name
