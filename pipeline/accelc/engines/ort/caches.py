"""Puts ONNX Runtime's `GroupQueryAttention` in the place of a decoder's attention over its cache."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from accelc.graph.blocks import MICROSOFT
from accelc.graph.edits import become, constant, made_by, nodes_of, operand, set_inputs
from accelc.graph.tidy import sweep
from accelc.graph.writer import Writer
from accelc.runtime.generation.steps import POSITIONS
from accelc.runtime.runner import CACHE


@dataclass(frozen=True)
class _Attention:
    queries: ir.Value
    writes: tuple[ir.Node, ir.Node]
    """Of the keys and of the values."""
    scale: float
    weighing: ir.Node


def fuse_cached_attention(model: ir.Model) -> None:
    """Only where the mask is the plain causal one, which the operator applies by itself."""
    found = [attention for node in nodes_of(model, "MatMul") if (attention := _ending_in(node))]
    if not found:
        return
    model.opset_imports[MICROSOFT] = 1
    (positions,), write = (value for value in model.graph.inputs if value.name == POSITIONS), Writer(found[0].weighing)
    last = write("Cast", write("Gather", positions, np.array([-1])), to=ir.DataType.INT32)
    total = write("Squeeze", write("Add", last, np.array(1, np.int32)))
    for attention in found:
        _fuse(model.graph, attention, last, total)
    sweep(model)


def _fuse(graph: ir.Graph, attention: _Attention, last: ir.Value, total: ir.Value) -> None:
    write, caches = Writer(attention.weighing), [operand(node, 0) for node in attention.writes]
    (outer, inner, _, _), (_, groups, width) = (tuple(value.shape or ()) for value in (attention.queries, caches[0]))
    assert isinstance(outer, int)
    assert isinstance(inner, int)
    assert isinstance(groups, int)
    assert isinstance(width, int)
    queries = write("Transpose", attention.queries, perm=[2, 0, 1, 3])
    rows = zip((queries, *(node.inputs[2] for node in attention.writes)), (outer * inner, groups, groups), strict=True)
    inputs = [write("Reshape", value, np.array([1, -1, heads * width])) for value, heads in rows]
    settings = {"num_heads": outer * inner, "kv_num_heads": groups, "scale": attention.scale}
    fused = ir.node("GroupQueryAttention", [], settings, domain=MICROSOFT, num_outputs=3)
    graph.insert_before(attention.weighing, fused)
    set_inputs(fused, [*inputs, *caches, last, total])
    for node, cache, present in zip(attention.writes, caches, fused.outputs[1:], strict=True):
        old = node.outputs[0]
        cache.shape = present.shape = ir.Shape([1, groups, "capacity", width])
        present.type, present.name, old.name = old.type, old.name, f"{old.name}.unfused"
        graph.outputs[graph.outputs.index(old)] = present
    by_head = write("Reshape", fused.outputs[0], np.array([-1, outer, inner, width]))
    become(attention.weighing, "Transpose", [by_head], perm=[1, 2, 0, 3])


def _ending_in(weighing: ir.Node) -> _Attention | None:
    softmax = made_by(_before(weighing.inputs[0], "Reshape"), "Softmax")
    masking = made_by(softmax.inputs[0], "Add") if softmax else None
    choice = made_by(masking.inputs[1], "Where") if masking else None
    if not (masking and choice and made_by(_before(choice.inputs[0], "Expand"), "LessOrEqual")):
        return None
    scaling = made_by(masking.inputs[0], "Mul")
    scale = constant(scaling.inputs[1]) if scaling else np.ones(1)
    scoring = made_by(_before((scaling or masking).inputs[0], "Reshape"), "MatMul")
    if scoring is None or scale is None or scale.size != 1:
        return None
    keys, values = (
        made_by(_before(node.inputs[1], "Transpose", "Unsqueeze"), "ScatterND") for node in (scoring, weighing)
    )
    if not (
        keys and values and str(operand(keys, 0).name).startswith(CACHE) and _is_private(keys) and _is_private(values)
    ):
        return None
    queries = operand(scoring, 0)
    has_heads = all(isinstance(size, int) for size in list(queries.shape or [None])[:2])
    fits = has_heads and operand(keys, 0).shape == operand(values, 0).shape
    return _Attention(queries, (keys, values), float(scale.item()), weighing) if fits else None


def _is_private(write: ir.Node) -> bool:
    """Some models let several layers read one layer's keys."""
    node = write
    while len(users := node.successors()) == 1 and node.op_type != "MatMul":
        (node,) = users
    return node.op_type == "MatMul"


def _before(value: ir.Value | None, *op_types: str) -> ir.Value | None:
    while node := made_by(value, *op_types):
        value = node.inputs[0]
    return value
