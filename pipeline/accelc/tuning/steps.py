"""All that the tuner does differently for a training step, and for narrower precisions."""

from dataclasses import replace
from functools import partial

from accelc.engines.base import Space, Tweak
from accelc.graph.store import Graph
from accelc.measure.arena import Arena
from accelc.precision.reduction import Reduction
from accelc.runtime.compare import Verdict
from accelc.sources.export import Export
from accelc.training.exports import StepExport
from accelc.workers.runner import RemoteRunner
from accelc.workers.steps import RemoteStep

# Both concern buffers that the runner binds for itself, and a step binds its own.
_NOT_FOR_STEPS = {"graph_capture", "io_binding"}


def arena_for(export: Export, tolerance: float, timeout: float) -> Arena:
    if not isinstance(export, StepExport):
        judges = {name: partial(_judge, reduction) for name, reduction in export.reductions.items()}
        return Arena(export.samples, tolerance, timeout, judges=judges)
    start = partial(RemoteStep, export.training, export.weights)
    return Arena(export.samples, tolerance, timeout, start, export.working_bytes)


def other_graphs(export: Export) -> dict[str, Graph]:
    if isinstance(export, StepExport):
        return export.graphs
    return {name: reduction.graph for name, reduction in export.reductions.items()}


def _judge(reduction: Reduction, runner: RemoteRunner) -> Verdict:
    return reduction.bound.judge([runner.run(sample.inputs) for sample in reduction.samples], reduction.samples)


def space_for(export: Export, space: Space) -> Space:
    """A compiler is given one form, since its search goes kernel by kernel."""
    if not isinstance(export, StepExport):
        return space
    forms = [] if space.compiler else [Tweak(rewrites=(form,)) for form in export.forms]
    return replace(space, tweaks=(*forms, *(item for item in space.tweaks if _NOT_FOR_STEPS.isdisjoint(item.settings))))
