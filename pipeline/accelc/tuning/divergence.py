"""Says where in the graph a candidate goes wrong."""

from dataclasses import replace
from pathlib import Path

from accelc.engines.base import Candidate, Space
from accelc.graph.divergence import first_divergence
from accelc.graph.store import Graph
from accelc.runtime.errors import AccelcError
from accelc.runtime.functions import MAIN
from accelc.runtime.tensors import Arrays
from accelc.sources.export import Export, Function
from accelc.sources.reference import Reference
from accelc.support import progress
from accelc.tuning.builds import Builder
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.workers.runner import RemoteRunner


def where_wrong(
    space: Space, candidate: Candidate, export: Export, feeds: Arrays, workspace: Path, logs: Logs,
    options: TuningOptions,
) -> str:  # fmt: skip
    """A sentence. It costs a build for each halving of the graph, so it is for when nothing else has worked."""
    route, name = space.route, space.name(candidate)
    progress.step(f"Looking for the first node at which {name} diverges")

    def reference(graph: Graph, feeds: Arrays) -> Arrays:
        with Reference(graph, options.trial_timeout) as runner:
            return runner.run(feeds)

    def suspect(graph: Graph, feeds: Arrays) -> Arrays:
        part = Export({MAIN: Function(graph, ())}, export.signature)
        plan, files = Builder(part, workspace, logs, options).plan(space, candidate)
        plan = replace(plan, device_index=route.device.index)
        with RemoteRunner(plan, files, route.interpreter, options.trial_timeout) as runner:
            return runner.run(feeds)

    try:
        node = first_divergence(export.graph, feeds, reference, suspect, options.tolerance)
    except AccelcError as error:
        return f"The node at which {name} diverges could not be found: {error.message}"
    if node is None:
        return f"{name} is right on its first call, so no node can be blamed."
    return f"The first node at which {name} diverges is {node}."
