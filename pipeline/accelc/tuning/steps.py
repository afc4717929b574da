"""All that the tuner does differently for a training step."""

from dataclasses import replace
from functools import partial

from accelc.engines.base import Space, Tweak
from accelc.graph.store import Graph
from accelc.measure.arena import Arena
from accelc.sources.base import Export
from accelc.training.exports import StepExport
from accelc.workers.steps import RemoteStep

# Both concern buffers that the runner binds for itself, and a step binds its own.
_NOT_FOR_STEPS = {"graph_capture", "io_binding"}


def arena_for(export: Export, tolerance: float, timeout: float) -> Arena:
    if not isinstance(export, StepExport):
        return Arena(export.samples, tolerance, timeout)
    start = partial(RemoteStep, export.training, export.weights)
    return Arena(export.samples, tolerance, timeout, start, export.working_bytes)


def other_graphs(export: Export) -> dict[str, Graph]:
    return export.graphs if isinstance(export, StepExport) else {}


def space_for(export: Export, space: Space) -> Space:
    """A compiler is given one form, since its search goes kernel by kernel."""
    if not isinstance(export, StepExport):
        return space
    forms = [] if space.compiler else [Tweak(rewrites=(form,)) for form in export.forms]
    return replace(space, tweaks=(*forms, *(item for item in space.tweaks if _NOT_FOR_STEPS.isdisjoint(item.settings))))
