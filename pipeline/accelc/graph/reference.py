"""Runs a graph on ONNX Runtime's CPU provider, for results that others are judged by or derived from."""

from contextlib import closing

from accelc.graph.store import Graph
from accelc.runtime.functions import Resident
from accelc.runtime.runner import Plan, Settings, runner_class
from accelc.support.files import copy_files
from accelc.workers.runner import RemoteRunner

UNOPTIMISED: Settings = {"optimisation": "none", "spinning": False}
"""For a graph that is checked and not timed, so that no fault of an optimisation is blamed on it."""


def in_worker(graph: Graph, timeout: float) -> RemoteRunner:
    return RemoteRunner(Plan("ort", "cpu", graph.name, settings=UNOPTIMISED), graph.files, timeout=timeout)


def in_this_process(graph: Graph, settings: Settings = UNOPTIMISED) -> closing[Resident]:
    """Weights that lie in other folders are copied beside the graph."""
    folder = graph.file.path.parent
    copy_files({name: file for name, file in graph.weights.items() if not (folder / name).exists()}, folder)
    return closing(Resident(runner_class("ort", "cpu")(folder, Plan("ort", "cpu", graph.name, settings=settings))))
