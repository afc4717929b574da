"""Who takes part in a race."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

from accelc.bench.cases import Stored
from accelc.bench.machines import own_cpu
from accelc.bench.results import Role
from accelc.bench.subjects import Subject
from accelc.engines.base import Candidate
from accelc.measure.arena import Arena, Entrant, Entry
from accelc.runtime.devices import Device, cpu_device
from accelc.runtime.errors import AccelcError, UnavailableError
from accelc.runtime.manifest import Variant, verify_files
from accelc.support.files import files_in
from accelc.support.memory import forget_peak_memory, peak_memory
from accelc.support.timing import Timer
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
    """None for a framework."""
    device: Device | None = None
    """Where a framework turned out to run."""
    cpu_nodes: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False)
class Competitor:
    survey: Survey
    engine: str
    provider: str
    label: str
    role: Role
    start: Callable[[], Running]
    device: Device | None = None
    precision: str = "fp32"

    @property
    def target(self) -> str:
        return self.survey.target.name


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
    return Competitor(own_cpu(), info.framework, "cpu", "source", "framework", start, device)


def framework_on_gpu(subject: Subject, survey: Survey, stack: ExitStack) -> list[Competitor]:
    """PyTorch's own way to the device, where it has one."""
    from accelc.bench import torch_on_gpu as on_gpu

    provider, origin = on_gpu.PROVIDERS.get(survey.target.name), subject.origin
    if not (provider and origin and survey.backends and subject.model.framework == "PyTorch"):
        return []
    device = replace(survey.backends[0].device, versions={})

    def start() -> Running:
        native = stack.enter_context(closing(on_gpu.torch_on_gpu(survey, *origin, subject.export)))
        found = replace(device, name=native.device, versions=native.versions)
        return Running(native.timer, partial(native.worker.call, peak_memory), None, found, native.cpu_nodes)

    return [Competitor(survey, "PyTorch", provider, "source", "framework", start, device)]


def engines(subject: Subject, survey: Survey, trials: Trials, logs: Logs, options: TuningOptions) -> list[Competitor]:
    """The target's default, then an artifact's variants, or else each engine's default and its best in the logs."""

    def of(lane: Lane, candidate: Candidate, role: Role) -> Competitor:
        return Competitor(
            survey, candidate.engine, candidate.provider, lane.label(candidate), role,
            lambda: _running(trials.start(lane, candidate).entrant), lane.backend.device, candidate.precision,
        )  # fmt: skip

    lanes, stored = lanes_of(survey, subject.export), subject.case.stored
    found = [of(lane, lane.space.default, "default") for lane in lanes[:1]]
    if lanes and stored:
        found += _variants(stored, subject.case.precisions, survey, trials.arena, options)
        return found + _lacking_precisions(subject, found)
    for lane in lanes:
        if options.admits(lane.key.engine, lane.key.provider):
            if lane is not lanes[0]:
                found.append(of(lane, lane.space.default, "default"))
            best = max(logs.trials(lane.key), key=lambda record: record.speedup or 0.0, default=None)
            if best and best.speedup and best.candidate != lane.space.default:
                found.append(of(lane, best.candidate, "tuned"))
    found += _lacking_precisions(subject, found)
    for obstacle in survey.obstacles:
        if options.admits((route := obstacle.route).engine, route.provider):
            start = partial(_refuse, UnavailableError(obstacle.reason, obstacle.hint))
            found.append(Competitor(survey, route.engine, route.provider, "default", "default", start))
    return found


def _lacking_precisions(subject: Subject, found: list[Competitor]) -> list[Competitor]:
    """A precision that was asked for by name gets a row even where it cannot compete."""
    return [
        replace(default, label=name, precision=name, start=partial(_refuse, subject.why_not(name, default.target)))
        for default in found[:1]
        for name in subject.case.precisions
        if name != "auto" and all(competitor.precision != name for competitor in found)
    ]


def _variants(
    stored: Stored, precisions: tuple[str, ...], survey: Survey, arena: Arena, options: TuningOptions
) -> Iterator[Competitor]:
    manifest = stored.manifest
    for variant in manifest.variants:
        if (
            variant.target == survey.target.name
            and manifest.export_of(variant) is manifest.exports[stored.index]
            and options.admits(variant.engine, variant.provider)
            and (not precisions or {variant.precision, "auto"} & set(precisions))
        ):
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
        return _running(arena.admit(Entry(plan, files, backend.interpreter, backend.device, variant.precision)))

    device = backend.device if backend else None
    return Competitor(survey, *route, "artifact", "artifact", start, device, variant.precision)


def _running(entrant: Entrant) -> Running:
    return Running(entrant.time, lambda: entrant.arena.runner(entrant).worker.call(peak_memory), entrant)


def _refuse(error: AccelcError) -> NoReturn:
    raise error
