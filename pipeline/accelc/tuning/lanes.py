"""The engines that compete for one device, each with what it may try."""

from dataclasses import dataclass, replace

from accelc.engines.base import Candidate, Space
from accelc.precision.reduction import gains_from
from accelc.sources.export import Export
from accelc.targets.base import Backend, Survey
from accelc.tuning.logs import TrialKey
from accelc.tuning.steps import space_for


@dataclass(frozen=True)
class Lane:
    backend: Backend
    space: Space
    key: TrialKey

    def label(self, candidate: Candidate) -> str:
        """How a candidate differs from this lane's default."""
        default = self.space.default
        changes = [name for name in candidate.rewrites if name not in default.rewrites or name == default.precision]
        changes += [
            f"{key}={str(value).lower() if isinstance(value, bool) else value}"
            for key, value in candidate.settings.items()
            if default.settings.get(key) != value
        ]
        return ", ".join(changes) or ("tuned kernels" if self.space.compiler else "default")

    def name(self, candidate: Candidate) -> str:
        return f"{engine_name(candidate.engine, candidate.provider)} ({self.label(candidate)})"


def lanes_of(survey: Survey, export: Export) -> list[Lane]:
    """The target's default comes first, and narrower precisions last."""
    lanes = []
    for backend in survey.backends:
        space = space_for(export, backend.route.space(backend.device, export.graph.operators))
        default, graph, shapes = space.default, export.graph, export.signature.shapes
        key = TrialKey(
            default.target, default.engine, default.provider, default.precision, graph.structure, shapes,
            backend.device, space.compiler.kind_of(backend.device) if space.compiler else "",
        )  # fmt: skip
        lanes.append(Lane(backend, space, key))
    return lanes + [
        Lane(
            lane.backend,
            replace(lane.space, default=in_precision(lane.space.default, name), remedy=None),
            replace(lane.key, precision=name, structure=reduction.graph.structure),
        )
        for name, reduction in export.reductions.items()
        for lane in lanes
        if gains_from(name, lane.space.default, lane.backend.device)
    ]


def in_precision(candidate: Candidate, precision: str) -> Candidate:
    if precision == candidate.precision:
        return candidate
    return replace(candidate, precision=precision, rewrites=(precision, *candidate.rewrites))


def engine_name(engine: str, provider: str) -> str:
    return engine if provider in (engine, "cpu", "llvm") else f"{engine}/{provider}"
