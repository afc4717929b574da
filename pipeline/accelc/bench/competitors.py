"""Who takes part in a bench."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from accelc.bench.subjects import Subject
from accelc.engines.base import Candidate
from accelc.files import files_in
from accelc.measure.arena import Arena, Entrant, Entry
from accelc.runtime.errors import UnavailableError
from accelc.runtime.manifest import Manifest, Variant, verify_files
from accelc.targets.base import Obstacle, Survey
from accelc.tuning.lanes import Lane, lanes_of
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.tuning.trials import Trials


@dataclass(eq=False)
class Competitor:
    target: str
    device: str | None
    engine: str
    provider: str
    label: str
    start: Callable[[], Entrant]
    precision: str = "fp32"
    default: "Competitor | None" = None


def competitors(
    subject: Subject, survey: Survey, trials: Trials, logs: Logs, options: TuningOptions
) -> list[Competitor]:
    """For a model, each engine's default and its best from the logs; for an artifact, the default and its variants."""

    def of(lane: Lane, candidate: Candidate) -> Competitor:
        return Competitor(
            candidate.target, lane.backend.device.label, candidate.engine, candidate.provider, lane.label(candidate),
            lambda: trials.start(lane, candidate).entrant,
        )  # fmt: skip

    lanes = lanes_of(survey, subject.export)
    field = [of(lane, lane.space.default) for lane in lanes[:1]]
    if subject.manifest is not None and subject.folder is not None:
        for variant in subject.manifest.variants:
            if lanes and (variant.target, variant.shapes) == (survey.target.name, subject.export.signature.shapes):
                start = partial(_start_variant, subject.folder, subject.manifest, variant, survey, trials.arena)
                field.append(
                    Competitor(
                        variant.target,
                        variant.device,
                        variant.engine,
                        variant.provider,
                        "artifact",
                        start,
                        variant.precision,
                    )
                )
    else:
        for lane in lanes:
            if options.admits(lane.key.engine, lane.key.provider):
                best = max(logs.trials(lane.key), key=lambda record: record.speedup or 0.0, default=None)
                field += [of(lane, lane.space.default)] if lane is not lanes[0] else []
                field += (
                    [of(lane, best.candidate)] if best and best.speedup and best.candidate != lane.space.default else []
                )
    for competitor in field:
        competitor.default = field[0]
    return field + [
        Competitor(survey.target.name, None, route.engine, route.provider, "default", partial(_blocked, obstacle))
        for obstacle in survey.obstacles
        if options.admits((route := obstacle.route).engine, route.provider) and not (lanes and subject.manifest)
    ]


def _start_variant(folder: Path, manifest: Manifest, variant: Variant, survey: Survey, arena: Arena) -> Entrant:
    hint = "`accelc tune` tunes it here."
    if variant.tuned_on is None:
        raise UnavailableError("This variant is only prepared.", hint)
    for backend in survey.backends:
        if (backend.route.engine, backend.route.provider) == (variant.engine, variant.provider):
            if changes := backend.device.changes_since(variant.tuned_on):
                raise UnavailableError(f"Since this variant was tuned: {'; '.join(changes)}.", hint)
            plan = variant.plan(backend.device)
            verify_files(folder, manifest, plan.needs)
            return arena.admit(Entry(plan, files_in(folder, manifest, plan.needs), backend.interpreter, backend.device))
    raise UnavailableError(f"The {variant.engine} engine is not available here.", hint)


def _blocked(obstacle: Obstacle) -> Entrant:
    raise UnavailableError(obstacle.reason, obstacle.hint)
