"""Runs the cases of a bench on each machine, and saves their rows as they finish."""

import logging
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from accelc import __version__
from accelc.bench import generation
from accelc.bench.cases import Case
from accelc.bench.machines import BenchMachine
from accelc.bench.pending import candidates, framework_on_cpu, framework_on_gpu
from accelc.bench.result_file import ResultFile
from accelc.bench.results import MODES, Row, now
from accelc.bench.rows import measure_rows
from accelc.bench.subjects import Subject, open_subjects
from accelc.bench.suites import Room
from accelc.measure.trials import Trials, failure
from accelc.runtime.errors import AccelcError, InputError, UnavailableError
from accelc.runtime.generation.steps import has_cache
from accelc.runtime.memory import memory_bytes
from accelc.support.files import short_hash
from accelc.support.machine import Machine, this_machine
from accelc.targets.environments import python_for
from accelc.targets.survey import Survey
from accelc.targets.vendor_builds import FRAMEWORK_BUILDS
from accelc.tuning.builds import Builder
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.tuning.sites import Site, look_for

logger = logging.getLogger(__name__)

_FRAMEWORKS = ("torch", "keras", "tensorflow", "tensorflow-cpu", "transformers", "timm")
_OUT_OF_MEMORY = re.compile(r"memory|allocate|\bOOM\b", re.IGNORECASE)


class Bench:
    def __init__(self, targets: Sequence[str], options: TuningOptions, site: Site) -> None:
        self._targets = tuple(targets)
        self._options = options
        self._site = site
        self._logs = Logs(options.logs, options.fresh)
        self._machines = {
            place.machine: place
            for place in site.on_each_machine(lambda own, machine: BenchMachine(own, machine, options))
        }
        self._is_local = this_machine() in self._machines
        self._home = self._machines.get(this_machine()) or BenchMachine(Site(), this_machine(), options)
        self._opened: set[str] = set()
        if targets and self._home.site is not site:
            look_for(targets, options, site)  # refuses a target that no machine has

    def room(self) -> Room:
        surveys = [survey for place in self._machines.values() for survey in place.surveys(self._targets)]
        gpus = [survey for survey in surveys if survey.target.name != "cpu"]
        return Room(memory_bytes(), this_machine().cores, any(gpu.is_real for gpu in gpus))

    def run(self, case: Case, file: ResultFile) -> list[Row]:
        """The source framework's row comes first."""
        machines = [self._home, *(place for place in self._machines.values() if place is not self._home)]
        blanks = {place.machine: self._blank(case, place) for place in machines}
        rows = {machine: file.finished_rows(row.case, machine, row.setup) for machine, row in blanks.items()}
        if waiting := [place for place in machines if not rows[place.machine]]:
            with ExitStack() as stack:
                try:
                    subjects = open_subjects(case, stack)
                except (AccelcError, MemoryError) as error:
                    rows |= {
                        place.machine: self._unopened(case, error, place, blanks[place.machine]) for place in waiting
                    }
                    file.add([row for place in waiting for row in rows[place.machine]])
                else:
                    self._opened.add(case.model)
                    left = {place.machine: blanks[place.machine] for place in waiting}
                    for subject in subjects:
                        self._measure_all(subject, left, rows, file if subject is subjects[-1] else None)
        else:
            self._opened.add(case.model)
            what = f"{case.name}, {MODES[case.mode]}" + f", batch {case.batch}" * bool(case.batch)
            logger.info(f"{what}: taken from {file.path}. --again measures it anew.")
        return [row for own in rows.values() for row in own]

    def _measure_all(
        self, subject: Subject, blanks: dict[Machine, Row], rows: dict[Machine, list[Row]], file: ResultFile | None
    ) -> None:
        """Adds to `rows`. With a `file`, a machine's are then complete."""
        with tempfile.TemporaryDirectory(prefix="accelc-") as workspace:
            surveys = [survey for place in self._machines.values() for survey in self._surveys(subject.case, place)]
            subject = subject.narrowed(surveys, Path(workspace), self._options.trial_timeout)
            builder = Builder(subject.export, Path(workspace), self._logs, self._options)

            def on_machine(place: BenchMachine) -> None:
                if place.machine in blanks:
                    rows[place.machine] += self._measure(subject, builder, place, blanks[place.machine])
                    if file:
                        file.add(rows[place.machine])

            if not self._is_local:
                on_machine(self._home)
            self._site.on_each_machine(lambda _, machine: on_machine(self._machines[machine]))

    def _measure(self, subject: Subject, builder: Builder, place: BenchMachine, blank: Row) -> list[Row]:
        if not has_cache((export := subject.export).signature):
            return self._time(subject, builder, place, blank)
        exports = (generation.timing_prompt(export), generation.timing_token(export))
        prompts, tokens = (self._time(replace(subject, export=each), builder, place, blank) for each in exports)
        return generation.joined(export, prompts, tokens)

    def _time(self, subject: Subject, builder: Builder, place: BenchMachine, blank: Row) -> list[Row]:
        """The framework takes part only on the machine where it is loaded."""
        model, surveys = subject.model, self._surveys(subject.case, place)
        blank = replace(
            blank, batch=subject.batch, shapes=subject.shapes, recipe=subject.recipe, date=now(),
            random_weights=model.random_weights, generated_inputs=model.generated_inputs,
            weaknesses=subject.export.main().findings.weaknesses,
        )  # fmt: skip
        with Trials(subject.export, subject.tolerance, self._options.trial_timeout) as trials, ExitStack() as stack:
            pending = framework_on_cpu(subject, stack) if place.is_here else []
            for survey in surveys:
                pending += framework_on_gpu(subject, survey, stack) if place.is_here else []
                pending += candidates(subject, survey, builder, trials, self._logs, self._options)
            return measure_rows(subject, pending, place, blank)

    def _named(self, case: Case) -> tuple[str, ...]:
        own = [variant.target for variant in case.stored.manifest.variants] if case.stored else []
        return self._targets or tuple(dict.fromkeys(own))

    def _surveys(self, case: Case, place: BenchMachine) -> list[Survey]:
        return place.surveys(self._named(case)) if place.machine in self._machines else []

    def _blank(self, case: Case, place: BenchMachine) -> Row:
        devices = [route.device for survey in self._surveys(case, place) for route in survey.working]
        files = [_stamp(path) for path in (*case.files(), *([] if case.stored else [self._options.logs]))]
        asked = self._targets, self._options, case.precisions
        setup = short_hash(repr((__version__, place.machine, devices, files, asked, _framework_versions())))
        return Row(
            "", "", "failed", model=case.name, mode=case.mode, batch=case.batch or 0, target="cpu", precision="fp32",
            machine=place.machine, workload=case.workload, scaled=case.scaled, date=now(),
            case=case.identity, setup=setup,
            every_device=not (self._named(case) or self._options.engine or self._options.provider),
        )  # fmt: skip

    def _unopened(self, case: Case, cause: AccelcError | MemoryError, place: BenchMachine, blank: Row) -> list[Row]:
        """Running out of memory is a finding. A model of the user's that never opens is their mistake."""
        error = cause if isinstance(cause, AccelcError) else InputError(f"Out of memory. {cause}")
        has_opened = case.in_suite or (case.model in self._opened and not case.stored)
        if isinstance(error, InputError | UnavailableError) and not (
            has_opened or _OUT_OF_MEMORY.search(error.message)
        ):
            raise error
        row = replace(blank, **vars(failure("framework", "cpu", "source", error)))
        rows = [replace(row, role="framework", device=place.machine.cpu)] if place.is_here else []
        for survey in self._surveys(case, place):
            default, device = survey.target.routes[0], survey.device.label if survey.device else None
            own = replace(row, target=default.target, device=device, label="default")
            rows.append(replace(own, engine=default.engine, provider=default.provider))
        return rows


def _stamp(path: Path) -> list[tuple[int, int]]:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file() and file.name != ".lock"]


def _framework_versions() -> list[str]:
    """Those that accelc sets up are known by their Pythons, since each set-up makes a new one."""
    versions = [str(python) for name, package in FRAMEWORK_BUILDS.items() if (python := python_for(name, package))]
    for package in _FRAMEWORKS:
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(package))
    return versions
