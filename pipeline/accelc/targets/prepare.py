"""What can be known of a target's graph without its device."""

from collections import Counter

from accelc.engines.ort.kernels import kernel_table
from accelc.graph.analysis import shape_arithmetic
from accelc.graph.store import Graph
from accelc.targets.base import Target


def expected_cpu_nodes(target: Target, graph: Graph) -> dict[str, int]:
    """How many operators of each type the target's first provider should leave on the CPU.

    The device's own count may differ a little, since ONNX Runtime fuses some operators before it places them.
    """
    table = kernel_table(target.untuned.provider)
    if table is None:  # the CPU itself, or an engine that writes its own kernels
        return {}
    model = graph.load()
    return dict(sorted(Counter(node.op_type for node in {*table.lacking(model), *shape_arithmetic(model)}).items()))
