"""Finds the nodes of a graph behind an engine's kernels, and counts their work."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from accelc.graph.edits import MODULE, static_shape
from accelc.measure.flops import node_work
from accelc.workers.profilers import Timing

_FUSED_BEHIND = frozenset({
    "Add", "BatchNormalization", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Relu", "Sigmoid", "Tanh",
})  # fmt: skip


@dataclass(frozen=True)
class Layer:
    """A node with those that its engine fused with it, or else a kernel of the engine's own."""

    name: str
    operators: tuple[str, ...]
    ms: float
    shape: tuple[int, ...] | None = None
    flops: int | None = None
    bytes: int | None = None
    """Those that its main node cannot avoid reading and writing."""


def layers_of(model: ir.Model, kernels: Iterable[Timing], engine: str) -> list[Layer]:
    """In the order in which they run. The kernels that make up one node count as one layer."""
    positions = {node: position for position, node in enumerate(model.graph)}
    named = {value.name: node for node in model.graph for value in node.outputs}
    if engine != "tvm":  # which gives only the names of results
        named |= {node.name: node for node in model.graph}
    layers: dict[object, Layer] = {}
    for number, kernel in enumerate(kernels):
        found = _nodes_of(kernel, named, engine)
        nodes = sorted(set(found), key=positions.__getitem__)
        if not nodes:
            flops, moved = kernel.work or (None, None)
            layers[number] = Layer(kernel.names[-1], (kernel.kind or "copy",), 1e3 * kernel.seconds, None, flops, moved)
            continue
        main = nodes[0] if engine == "openvino" else found[0]
        layer, earlier = _layer(main, nodes, 1e3 * kernel.seconds), layers.get(main)
        if earlier:
            layer = replace(max(layer, earlier, key=lambda item: len(item.operators)), ms=layer.ms + earlier.ms)
        layers[main] = layer
    return list(layers.values())


def _nodes_of(kernel: Timing, named: Mapping[str | None, ir.Node], engine: str) -> list[ir.Node]:
    if engine == "ort":  # which adds to the name of a node that it changes
        (name,) = kernel.names
        ends = [len(name), *reversed([match.start() for match in re.finditer("[/_]", name)])]
        return next((_back_to(kernel.kind, named[name[:end]]) for end in ends if name[:end] in named), [])
    nodes = [named[name] for name in kernel.names if name in named]
    if engine == "openvino" and nodes and not any(_is_kind(node, kernel.kind) for node in nodes):
        return _back_to(kernel.kind, nodes[0]) + nodes
    return [] if engine == "tinygrad" else nodes


def _back_to(kind: str, last: ir.Node) -> list[ir.Node]:
    """A fused kernel may bear the name of its last node. Gives the nodes from the one of its kind on, or none."""
    nodes = [last]
    while not _is_kind(nodes[0], kind):
        if nodes[0].op_type not in _FUSED_BEHIND or not (earlier := nodes[0].predecessors()):
            return []
        nodes.insert(0, earlier[0])
    return nodes


def _is_kind(node: ir.Node, kind: str) -> bool:
    return node.op_type in kind or (node.op_type in ("Gemm", "MatMul") and kind.endswith(("Gemm", "FullyConnected")))


def _layer(main: ir.Node, nodes: Sequence[ir.Node], ms: float) -> Layer:
    operators = (main.op_type, *(node.op_type for node in nodes if node is not main))
    name = main.metadata_props.get(MODULE) or main.name or main.outputs[0].name or ""
    layer = Layer(name, operators, ms, static_shape(nodes[-1].outputs[0]))
    if (work := node_work(main)) is None:
        return layer
    return replace(layer, flops=sum(each.flops for each in map(node_work, nodes) if each), bytes=work.bytes)
