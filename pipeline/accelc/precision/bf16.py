"""bf16, for the factors of products. It has fp32's range, so every layer fits."""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from accelc.graph.bf16 import PRODUCTS, is_in_bf16, put_in_bf16
from accelc.graph.edits import attribute, nodes_of, operand, sizes_of
from accelc.graph.store import Graph
from accelc.graph.writer import Writer
from accelc.precision.half import FLOAT, MOST_LAYERS
from accelc.precision.probe import Probe, in_runs
from accelc.runtime.tensors import Array, Arrays


class Bf16:
    def __init__(self, graph: Graph, probe: Probe) -> None:
        self._graph, self._probe = graph, probe
        products = [str(node.name) for node in graph.load().graph if is_product(node) and not _is_depthwise(node)]
        self._nodes_in = in_runs(products, MOST_LAYERS)
        self.layers, self.unfit = list(self._nodes_in), list[str]()

    def nodes_in(self, layers: Iterable[str]) -> list[str]:
        return [name for layer in layers for name in self._nodes_in[layer]]

    def narrowed(self, layers: Collection[str]) -> ir.Model:
        model, names = self._graph.load(), set(self.nodes_in(layers))
        narrow(model, [node for node in model.graph if node.name in names])
        return model

    def run(self, layers: Collection[str], batches: Iterable[Arrays]) -> list[dict[str, Array]]:
        emulate(model := self.narrowed(layers))
        return list(self._probe.run(model, batches, fuse=False))


def is_product(node: ir.Node) -> bool:
    return not node.domain and node.op_type in PRODUCTS and node.outputs[0].dtype == FLOAT


def _is_depthwise(node: ir.Node) -> bool:
    return attribute(node, "group", 1) > 1 and sizes_of(operand(node, 1))[1:2] == (1,)


def narrow(model: ir.Model, nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        put_in_bf16(node)


def emulate(model: ir.Model) -> None:
    """Spells the rounding out, for an engine that would ignore the marks."""
    for node in filter(is_in_bf16, list(nodes_of(model))):
        write = Writer(node)
        for index in (0, 1):
            rounded = write("Cast", node.inputs[index], to=ir.DataType.BFLOAT16)
            node.replace_input_with(index, write("Cast", rounded, to=FLOAT))
