"""Who is timed in one case of a bench: a pending row for the framework, and for each candidate."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from accelc.bench.cases import Stored
from accelc.bench.machines import own_cpu
from accelc.bench.peers import Framework, Peer, peers_on
from accelc.bench.results import Role
from accelc.bench.subjects import Subject
from accelc.engines.base import Candidate, Space
from accelc.measure.trials import Trial, Trials
from accelc.runtime.devices import Device, cpu_device
from accelc.runtime.errors import AccelcError, UnavailableError
from accelc.runtime.manifest import Variant, verify_files
from accelc.runtime.memory import forget_peak_memory, peak_memory
from accelc.support.files import files_in
from accelc.targets.survey import Survey
from accelc.tuning.builds import Builder
from accelc.tuning.logs import Logs, TrialKey, standing
from accelc.tuning.options import TuningOptions
from accelc.tuning.spaces import spaces_of


@dataclass(eq=False)
class PendingRow:
    survey: Survey
    engine: str
    provider: str
    label: str
    role: Role
    start: Callable[[], Trial | Framework]
    device: Device | None = None
    precision: str = "fp32"

    @property
    def target(self) -> str:
        return self.survey.target.name


def framework_on_cpu(subject: Subject, stack: ExitStack) -> list[PendingRow]:
    info = subject.model if isinstance(subject.source, AccelcError) else subject.source.info
    survey, device = own_cpu(), replace(cpu_device(), versions={info.framework: info.framework_version})

    def start() -> Framework:
        if isinstance(source := subject.source, AccelcError):
            raise source
        worker, timer = source.worker, source.timer(subject.feeds)
        # Unless it can be forgotten, the peak would be that of the export.
        return Framework(timer, worker if worker and worker.call(forget_peak_memory) else None, device, {})

    itself = PendingRow(survey, info.framework, "cpu", "source", "framework", start, device)
    return [itself, *(_of_peer(peer, subject, survey, device, stack) for peer in peers_on(None, subject))]


def framework_on_gpu(subject: Subject, survey: Survey, stack: ExitStack) -> list[PendingRow]:
    """The framework's own ways to the device, where it has any."""
    if survey.device is None:
        return []
    device = replace(survey.device, versions={})
    return [_of_peer(peer, subject, survey, device, stack) for peer in peers_on(survey.target.name, subject)]


def _of_peer(peer: Peer, subject: Subject, survey: Survey, device: Device, stack: ExitStack) -> PendingRow:
    start = partial(peer.start, subject, device, stack)
    return PendingRow(survey, subject.model.framework, peer.provider, peer.label, "framework", start, device)


def candidates(
    subject: Subject, survey: Survey, builder: Builder, trials: Trials, logs: Logs, options: TuningOptions
) -> list[PendingRow]:
    """The target's default, then an artifact's variants, or else each engine's default and its best in the logs."""

    def of(space: Space, candidate: Candidate, role: Role) -> PendingRow:
        start, label = partial(builder.start, trials, space, candidate), space.label(candidate)
        return PendingRow(survey, *space.route.key, label, role, start, space.route.device, candidate.precision)

    spaces, stored = spaces_of(survey, subject.export, options), subject.case.stored
    found = [of(space, space.default, "default") for space in spaces[:1]]
    if spaces and stored:
        found += _variants(stored, subject.case.precisions, survey, trials, options)
        return found + _lacking_precisions(subject, found)
    for space in spaces:
        if options.admits(*space.route.key):
            if space is not spaces[0]:
                found.append(of(space, space.default, "default"))
            if (best := _logged_best(logs, TrialKey.of(space, subject.export))) and best != space.default:
                found.append(of(space, best, "tuned"))
    found += _lacking_precisions(subject, found)
    for route in survey.failing:
        if options.admits(*route.key):
            start = partial(_refuse, UnavailableError(str(route.reason), route.hint))
            found.append(PendingRow(survey, *route.key, "default", "default", start))
    return found


def peak_memory_of(started: Trial | Framework) -> int | None:
    worker = started.runner.worker if isinstance(started, Trial) else started.worker
    return worker.call(peak_memory) if worker else None


def _logged_best(logs: Logs, key: TrialKey) -> Candidate | None:
    logged = [result for result in logs.trials(key) if result.status != "unfinished"]
    latest = (standing([other for other in logged if other.candidate == result.candidate]) for result in logged)
    best = max(latest, key=lambda result: result.speedup or 0.0, default=None)
    return best.candidate if best and best.speedup else None


def _lacking_precisions(subject: Subject, found: list[PendingRow]) -> list[PendingRow]:
    """A precision that was asked for by name gets a row even where it cannot compete."""
    return [
        replace(default, label=name, precision=name, start=partial(_refuse, subject.why_not(name, default.target)))
        for default in found[:1]
        for name in subject.case.precisions
        if name != "auto" and all(row.precision != name for row in found)
    ]


def _variants(
    stored: Stored, precisions: tuple[str, ...], survey: Survey, trials: Trials, options: TuningOptions
) -> Iterator[PendingRow]:
    folder, manifest = stored.folder, stored.manifest

    def start(variant: Variant) -> Trial:
        route, plan = survey.route_of(variant), variant.plan()
        verify_files(folder, manifest, plan.needs)
        candidate = Candidate(variant.target, *route.key, variant.precision, settings=variant.settings)
        return trials.start(route, candidate, "artifact", plan, files_in(folder, manifest, plan.needs))

    for variant in manifest.variants:
        key = variant.engine, variant.provider
        if (
            variant.target == survey.target.name
            and manifest.export_of(variant) is manifest.exports[stored.index]
            and options.admits(*key)
            and (not precisions or {variant.precision, "auto"} & set(precisions))
        ):
            device = next((route.device for route in survey.working if route.key == key), None)
            yield PendingRow(survey, *key, "artifact", "artifact", partial(start, variant), device, variant.precision)


def _refuse(error: AccelcError) -> NoReturn:
    raise error
