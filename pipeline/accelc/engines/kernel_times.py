"""What engines' profilers report, and how that is traced back to a graph's nodes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

WARM_UPS = 2


@dataclass(frozen=True)
class KernelTime:
    """One of an engine's kernels, with its median time, or its mean where the engine tells no more."""

    names: tuple[str, ...]
    """Of the nodes that it computes or of their results, as far as the engine tells."""
    seconds: float
    kind: str = ""
    """The engine's own word for it."""
    work: tuple[int, int] | None = None
    """Operations and bytes, where the engine counts them itself."""


class NamedNodes:
    """A graph's nodes, by the names that profilers give them."""

    _FUSED_BEHIND = frozenset({
        "Add", "BatchNormalization", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Relu", "Sigmoid", "Tanh",
    })  # fmt: skip

    def __init__(self, graph: "ir.Graph") -> None:
        self.positions = {node: position for position, node in enumerate(graph)}
        self.by_result = {value.name: node for node in graph for value in node.outputs}
        self.by_any_name = self.by_result | {node.name: node for node in graph}

    def back_to(self, kind: str, last: "ir.Node") -> "list[ir.Node]":
        """A fused kernel may bear the name of its last node. Gives the nodes from the one of its kind on, or none."""
        nodes = [last]
        while not self.is_kind(nodes[0], kind):
            if nodes[0].op_type not in self._FUSED_BEHIND or not (earlier := nodes[0].predecessors()):
                return []
            nodes.insert(0, earlier[0])
        return nodes

    @staticmethod
    def is_kind(node: "ir.Node", kind: str) -> bool:
        is_product = node.op_type in ("Gemm", "MatMul") and kind.endswith(("Gemm", "FullyConnected"))
        return node.op_type in kind or is_product
