"""Runs a graph of training in this process, on ONNX Runtime without optimisations, whose faults it is then free of."""

from contextlib import closing

from accelc.graph.store import Graph
from accelc.runtime.functions import Resident
from accelc.runtime.runner import Plan, runner_class


def on_cpu(graph: Graph) -> closing[Resident]:
    """Its files must lie in one folder."""
    plan = Plan("ort", "cpu", graph.name, settings={"optimisation": "none"})
    return closing(Resident(runner_class("ort")(graph.file.path.parent, plan)))
