"""Who takes part in a race."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from accelc.bench.cases import Stored
from accelc.bench.results import Role
from accelc.bench.stands import own_cpu
from accelc.bench.subjects import Subject
from accelc.engines.base import Candidate
from accelc.files import files_in
from accelc.measure.arena import Arena, Entrant, Entry
from accelc.measure.resources import forget_peak_memory, peak_memory
from accelc.measure.timing import Timer
from accelc.runtime.devices import Device, cpu_device
from accelc.runtime.errors import AccelcError, UnavailableError
from accelc.runtime.manifest import Variant, verify_files
from accelc.targets.base import Survey
from accelc.tuning.lanes import Lane, lanes_of
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.tuning.trials import Trials


@dataclass(frozen=True)
class Running:
    """A competitor that is ready to be timed."""

    timer: Timer
    peak_memory: Callable[[], int | None]
    entrant: Entrant | None = None
    """None for a framework, which is the reference."""


@dataclass(eq=False)
class Competitor:
    target: str
    engine: str
    provider: str
    label: str
    role: Role
    start: Callable[[], Running]
    device: Device | None
    survey: Survey
    precision: str = "fp32"


def framework_on_cpu(subject: Subject) -> Competitor:
    def start() -> Running:
        if isinstance(source := subject.source, AccelcError):
            raise source
        worker, timer = source.worker, source.timer(subject.feeds)
        if worker is None or not worker.call(forget_peak_memory):  # the peak would be that of the export
            return Running(timer, lambda: None)
        return Running(timer, partial(worker.call, peak_memory))

    info = subject.model if isinstance(subject.source, AccelcError) else subject.source.info
    device = replace(cpu_device(), versions={info.framework: info.framework_version})
    return Competitor("cpu", info.framework, "cpu", "source", "framework", start, device, own_cpu())


def engines(subject: Subject, survey: Survey, trials: Trials, logs: Logs, options: TuningOptions) -> list[Competitor]:
    """The target's default, then an artifact's variants, or else each engine's default and its best in the logs."""

    def of(lane: Lane, candidate: Candidate, role: Role) -> Competitor:
        return Competitor(
            candidate.target, candidate.engine, candidate.provider, lane.label(candidate), role,
            lambda: _running(trials.start(lane, candidate).entrant), lane.backend.device, survey,
        )  # fmt: skip

    lanes, stored = lanes_of(survey, subject.export), subject.case.stored
    found = [of(lane, lane.space.default, "default") for lane in lanes[:1]]
    if lanes and stored:
        return [*found, *_variants(stored, survey, trials.arena, options)]
    for lane in lanes:
        if options.admits(lane.key.engine, lane.key.provider):
            if lane is not lanes[0]:
                found.append(of(lane, lane.space.default, "default"))
            best = max(logs.trials(lane.key), key=lambda record: record.speedup or 0.0, default=None)
            if best and best.speedup and best.candidate != lane.space.default:
                found.append(of(lane, best.candidate, "tuned"))
    for obstacle in survey.obstacles:
        if options.admits((route := obstacle.route).engine, route.provider):
            start = partial(_refuse, UnavailableError(obstacle.reason, obstacle.hint))
            names = survey.target.name, route.engine, route.provider
            found.append(Competitor(*names, "default", "default", start, None, survey))
    return found


def _variants(stored: Stored, survey: Survey, arena: Arena, options: TuningOptions) -> Iterator[Competitor]:
    manifest = stored.manifest
    for variant in manifest.variants:
        is_wanted = variant.target == survey.target.name and options.admits(variant.engine, variant.provider)
        if is_wanted and manifest.export_of(variant) is manifest.exports[stored.index]:
            yield _variant(stored, variant, survey, arena)


def _variant(stored: Stored, variant: Variant, survey: Survey, arena: Arena) -> Competitor:
    route = (variant.engine, variant.provider)
    backend = next((item for item in survey.backends if (item.route.engine, item.route.provider) == route), None)

    def start() -> Running:
        hint = "`accelc tune` tunes it here."
        if variant.tuned_on is None:
            raise UnavailableError("This variant is only prepared.", hint)
        if backend is None:
            raise UnavailableError(f"The {variant.engine} engine is not available here.", hint)
        if changes := backend.device.changes_since(variant.tuned_on):
            raise UnavailableError(f"Since this variant was tuned: {'; '.join(changes)}.", hint)
        plan = variant.plan(backend.device)
        verify_files(stored.folder, stored.manifest, plan.needs)
        files = files_in(stored.folder, stored.manifest, plan.needs)
        return _running(arena.admit(Entry(plan, files, backend.interpreter, backend.device)))

    device = backend and backend.device
    return Competitor(variant.target, *route, "artifact", "artifact", start, device, survey, variant.precision)


def _running(entrant: Entrant) -> Running:
    return Running(entrant.time, lambda: entrant.arena.runner(entrant).worker.call(peak_memory), entrant)


def _refuse(error: AccelcError) -> NoReturn:
    raise error
