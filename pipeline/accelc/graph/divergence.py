"""Finds the first node at which two ways of running a graph part."""

import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from accelc.graph.edits import MODULE, SOURCE_OPERATOR
from accelc.graph.store import Graph, save_graph
from accelc.runtime.compare import compare
from accelc.runtime.tensors import Arrays

RunGraph = Callable[[Graph, Arrays], Arrays]


def first_divergence(
    graph: Graph, feeds: Arrays, reference: RunGraph, suspect: RunGraph, tolerance: float
) -> str | None:
    """Describes the node, or gives None if the two agree on the whole graph.

    The graph is cut short at a node found by bisection, so each side runs about log2(nodes) graphs. Making every value
    an output would take one, but would switch off the very fusions that are most often at fault.
    """
    model = graph.load()
    nodes = list(model.graph)

    def diverges_by(last: int) -> bool:
        if not (names := _still_needed(nodes, last)):
            return False
        with tempfile.TemporaryDirectory(prefix="accelc-", ignore_cleanup_errors=True) as folder:
            head = with_outputs(graph, names, Path(folder))
            return compare([suspect(head, feeds)], [reference(head, feeds)], tolerance).problem is not None

    first = bisect_left(range(len(nodes)), True, key=diverges_by)
    return describe_node(nodes[first]) if first < len(nodes) else None


def with_outputs(graph: Graph, names: Sequence[str], folder: Path) -> Graph:
    """The part of a graph that computes the named values."""
    model = graph.load()
    values = {value.name: value for node in model.graph for value in node.outputs}
    model.graph.outputs[:] = [values[name] for name in names]
    RemoveUnusedNodesPass()(model)
    return save_graph(model, folder)


def describe_node(node: ir.Node) -> str:
    module, operator = node.metadata_props.get(MODULE), node.metadata_props.get(SOURCE_OPERATOR)
    place = repr(module) if module else "the model's top level"
    return f"{node.name} ({node.op_type}), from {place}" + (f", as part of {operator}" if operator else "")


def _still_needed(nodes: Sequence[ir.Node], last: int) -> list[str]:
    """The tensors made up to that node which later nodes, or the caller, read."""
    done = set(nodes[: last + 1])
    return [
        str(value.name)
        for node in nodes[: last + 1]
        for value in node.outputs
        if isinstance(value.type, ir.TensorType)
        and (value.is_graph_output() or any(user not in done for user in value.consumers()))
    ]
