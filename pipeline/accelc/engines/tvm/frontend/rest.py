"""Cuts a graph that has an operator which the engine lacks: the layers before it, and a rest for ONNX Runtime."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from accelc.graph.analysis import SIZED_BY_DATA
from accelc.graph.bf16 import PRODUCTS
from accelc.graph.derived import collapse
from accelc.graph.edits import sizes_of
from accelc.graph.ranges import subgraphs_of
from accelc.graph.schemas import definition_of
from accelc.runtime.runner import NEXT

from .fusion import ELEMENTWISE
from .network import has_graphs, name_of
from .rules import RULES
from .rules.relax import can_import
from .speller import by_definition
from .spellings import SPELLINGS

PASSED = "passed/"
_LEAST_WORK = 1e6
"""Multiplications. Fewer do not repay a second engine, and the graph is refused."""


@dataclass(frozen=True)
class Rest:
    graph: Path
    causes: tuple[str, ...]
    """The operators that the engine lacks."""
    passed: tuple[str, ...]
    """The values that the rest takes from the engine's own layers."""

    @property
    def notice(self) -> str:
        return f"The tvm engine lacks {' and '.join(self.causes)}, and leaves that and what follows to ONNX Runtime."

    def save(self, path: Path) -> None:
        """With its weights inside it."""
        collapse(model := ir.load(self.graph))
        graph, named = model.graph, {value.name: value for node in model.graph for value in node.outputs}
        for name in self.passed:
            made, given = named[name], ir.Value(name=f"{PASSED}{name}", type=named[name].type)
            if made.is_graph_output():
                graph.append(kept := ir.node("Identity", [given], outputs=[ir.Value(name=name, type=made.type)]))
                graph.outputs[list(graph.outputs).index(made)] = kept.outputs[0]
            made.replace_all_uses_with(given)
            graph.inputs.append(given)
        RemoveUnusedNodesPass()(model)
        for value in graph.initializers.values():
            value.const_value = value.const_value and ir.tensor(value.const_value.numpy(), name=value.name)
        ir.save(model, path)


def cut_off_rest(model: ir.Model, graph: Path) -> Rest | None:
    """Leaves the products that need no lacking operator, with what leads to them and their activations."""
    nodes, opset = list(model.graph), model.opset_imports.get("", 0)
    lacking = [node for node in nodes if _is_lacking(node, opset)]
    if not lacking or any(str(value.name).startswith(NEXT) for value in model.graph.outputs):
        return None
    later = set(lacking)
    for node in nodes:
        if not later.isdisjoint(node.predecessors()):
            later.add(node)
    own = {node for node in nodes if node.op_type in PRODUCTS and node not in later}
    if sum(map(_work, own)) < _LEAST_WORK:
        return None
    for node in reversed(nodes):
        own.update(node.predecessors() if node in own else ())
    for node in nodes:
        if node.op_type in ELEMENTWISE and node not in later and own.issuperset(node.predecessors() or [node]):
            own.add(node)
    passed = [value for node in nodes if node in own for value in node.outputs if _leaves(value, own)]
    rest = Rest(graph, tuple(dict.fromkeys(map(name_of, lacking))), tuple(str(value.name) for value in passed))
    copies = [ir.node("Identity", [value], outputs=[_passed(value)]) for value in passed]
    model.graph.extend(copies)
    model.graph.outputs[:] = [copy.outputs[0] for copy in copies]
    for node in (node for node in reversed(nodes) if node not in own):
        for inner in (node, *(each for graph in subgraphs_of(node) for each in graph.all_nodes())):
            inner.resize_inputs(0)
        model.graph.remove(node)
    return rest


def _is_lacking(node: ir.Node, opset: int) -> bool:
    if has_graphs(node) or node.op_type in SIZED_BY_DATA:
        return True
    spelling = SPELLINGS.get(name_of(node))
    is_spelled = spelling is not None and (spelling is not by_definition or definition_of(node, opset) is not None)
    return not (is_spelled or name_of(node) in RULES or can_import(node))


def _work(product: ir.Node) -> float:
    """Roughly. An axis that is open counts as one."""
    weights, shape = product.inputs[1], product.outputs[0].shape or ()
    sizes = sizes_of(weights) if weights else ()
    return prod(size for size in shape if isinstance(size, int)) * prod(sizes) / max(sizes, default=1)


def _leaves(value: ir.Value, own: Iterable[ir.Node]) -> bool:
    return value.is_graph_output() or bool({*value.consumers()}.difference(own))


def _passed(value: ir.Value) -> ir.Value:
    return ir.Value(name=f"{PASSED}{value.name}", type=value.type, shape=value.shape)
