"""Says where in the graph a candidate goes wrong."""

from pathlib import Path

from accelc.graph.divergence import first_divergence
from accelc.graph.store import Graph
from accelc.runtime.errors import AccelcError
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Arrays
from accelc.sources.export import Export
from accelc.support import progress
from accelc.tuning.builds import Builder
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.tuning.search import Result
from accelc.workers.runner import RemoteRunner


def where_wrong(result: Result, export: Export, workspace: Path, logs: Logs, options: TuningOptions) -> str:
    """A sentence. It costs a build for each halving of the graph, so it is for when nothing else has worked."""
    backend, name = result.lane.backend, result.lane.name(result.candidate)
    progress.step(f"Looking for the first node at which {name} diverges")

    def reference(graph: Graph, feeds: Arrays) -> Arrays:
        plan = Plan("ort", "cpu", graph.name, settings={"optimisation": "none"})
        with RemoteRunner(plan, graph.files, timeout=options.trial_timeout) as runner:
            return runner.run(feeds)

    def suspect(graph: Graph, feeds: Arrays) -> Arrays:
        build = Builder(graph, workspace, logs, options).build(result.lane, result.candidate)
        plan, files = build.layout(device_index=backend.device.index)
        with RemoteRunner(plan, files, backend.interpreter, options.trial_timeout) as runner:
            return runner.run(feeds)

    try:
        node = first_divergence(export.graph, export.samples[0].inputs, reference, suspect, options.tolerance)
    except AccelcError as error:
        return f"The node at which {name} diverges could not be found: {error.message}"
    if node is None:
        return f"{name} is right on its first call, so no node can be blamed."
    return f"The first node at which {name} diverges is {node}."
