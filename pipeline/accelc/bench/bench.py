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
from accelc.bench import competitors
from accelc.bench.cases import Case
from accelc.bench.machines import Stand
from accelc.bench.result_file import ResultFile
from accelc.bench.results import MODES, Row, now
from accelc.bench.rows import race
from accelc.bench.subjects import Subject, open_subject
from accelc.bench.suites import Room
from accelc.measure import outcomes
from accelc.runtime.errors import AccelcError, CheckError, InputError, UnavailableError
from accelc.support.files import short_hash
from accelc.support.machine import Machine, this_machine
from accelc.support.memory import memory_bytes
from accelc.targets.base import Survey
from accelc.tuning.builds import Builder
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.tuning.selection import look_for
from accelc.tuning.sites import Site
from accelc.tuning.steps import arena_for, other_graphs
from accelc.tuning.trials import Trials

logger = logging.getLogger(__name__)

_FRAMEWORKS = ("torch", "keras", "tensorflow", "tensorflow-cpu", "transformers", "timm")
_OUT_OF_MEMORY = re.compile(r"memory|allocate|\bOOM\b", re.IGNORECASE)


class Bench:
    def __init__(self, targets: Sequence[str], options: TuningOptions, site: Site) -> None:
        self._targets = tuple(targets)
        self._options = options
        self._site = site
        self._logs = Logs(options.logs, options.fresh)
        self._stands = {
            stand.machine: stand for stand in site.on_each_machine(lambda own, machine: Stand(own, machine, options))
        }
        self._is_local = this_machine() in self._stands
        self._home = self._stands.get(this_machine()) or Stand(Site(), this_machine(), options)
        self._opened: set[str] = set()
        if targets and self._home.site is not site:
            look_for(targets, options, site)  # refuses a target that no machine has

    def room(self) -> Room:
        surveys = [survey for stand in self._stands.values() for survey in stand.surveys(self._targets)]
        gpus = [backend.device for survey in surveys if survey.target.name != "cpu" for backend in survey.backends]
        return Room(memory_bytes(), this_machine().cores, any(not device.software for device in gpus))

    def run(self, case: Case, file: ResultFile) -> list[Row]:
        """The source framework's row comes first."""
        stands = [self._home, *(stand for stand in self._stands.values() if stand is not self._home)]
        blanks = {stand.machine: self._blank(case, stand) for stand in stands}
        rows = {machine: file.finished_rows(row.case, machine, row.setup) for machine, row in blanks.items()}
        if waiting := [stand for stand in stands if not rows[stand.machine]]:
            with ExitStack() as stack:
                try:
                    subject = open_subject(case, stack)
                except (AccelcError, MemoryError) as error:
                    rows |= {
                        stand.machine: self._unopened(case, error, stand, blanks[stand.machine]) for stand in waiting
                    }
                    file.add([row for stand in waiting for row in rows[stand.machine]])
                else:
                    self._opened.add(case.model)
                    rows |= self._race_all(subject, {stand.machine: blanks[stand.machine] for stand in waiting}, file)
        else:
            self._opened.add(case.model)
            what = f"{case.name}, {MODES[case.mode]}" + f", batch {case.batch}" * bool(case.batch)
            logger.info(f"{what}: taken from {file.path}. --again measures it anew.")
        return [row for own in rows.values() for row in own]

    def _race_all(self, subject: Subject, blanks: dict[Machine, Row], file: ResultFile) -> dict[Machine, list[Row]]:
        rows: dict[Machine, list[Row]] = {}
        with tempfile.TemporaryDirectory(prefix="accelc-") as workspace:
            surveys = [survey for stand in self._stands.values() for survey in self._surveys(subject.case, stand)]
            subject = subject.narrowed(surveys, Path(workspace), self._options.trial_timeout)
            export = subject.export
            builder = Builder(export.graph, Path(workspace), self._logs, self._options, other_graphs(export))

            def on_machine(stand: Stand) -> None:
                if stand.machine in blanks:
                    rows[stand.machine] = self._race(subject, builder, stand, blanks[stand.machine])
                    file.add(rows[stand.machine])

            if not self._is_local:
                on_machine(self._home)
            self._site.on_each_machine(lambda _, machine: on_machine(self._stands[machine]))
        return rows

    def _race(self, subject: Subject, builder: Builder, stand: Stand, blank: Row) -> list[Row]:
        """The framework takes part only on the machine where it is loaded."""
        model, surveys = subject.model, self._surveys(subject.case, stand)
        field = [competitors.framework_on_cpu(subject)] if stand.is_here else []
        blank = replace(
            blank, batch=subject.batch, shapes=subject.shapes, recipe=subject.recipe, date=now(),
            random_weights=model.random_weights, generated_inputs=model.generated_inputs,
        )  # fmt: skip
        with arena_for(subject.export, subject.tolerance, self._options.trial_timeout) as arena, ExitStack() as stack:
            for survey in surveys:
                field += competitors.framework_on_gpu(subject, survey, stack) if stand.is_here else []
                field += competitors.engines(subject, survey, Trials(builder, arena), self._logs, self._options)
            return race(subject, field, stand, blank)

    def _named(self, case: Case) -> tuple[str, ...]:
        own = [variant.target for variant in case.stored.manifest.variants] if case.stored else []
        return self._targets or tuple(dict.fromkeys(own))

    def _surveys(self, case: Case, stand: Stand) -> list[Survey]:
        return stand.surveys(self._named(case)) if stand.machine in self._stands else []

    def _blank(self, case: Case, stand: Stand) -> Row:
        devices = [backend.device for survey in self._surveys(case, stand) for backend in survey.backends]
        files = [_stamp(path) for path in (*case.files(), *([] if case.stored else [self._options.logs]))]
        asked = self._targets, self._options, case.precisions
        setup = short_hash(repr((__version__, stand.machine, devices, files, asked, _framework_versions())))
        return Row(
            "", "", "failed", model=case.name, mode=case.mode, batch=case.batch or 0, target="cpu", precision="fp32",
            machine=stand.machine, workload=case.workload, scaled=case.scaled, date=now(),
            case=case.identity, setup=setup,
            every_device=not (self._named(case) or self._options.engine or self._options.provider),
        )  # fmt: skip

    def _unopened(self, case: Case, cause: AccelcError | MemoryError, stand: Stand, blank: Row) -> list[Row]:
        """Running out of memory is a finding. A model of the user's that never opens is their mistake."""
        error = cause if isinstance(cause, AccelcError) else InputError(f"Out of memory. {cause}")
        has_opened = case.in_suite or (case.model in self._opened and not case.stored)
        if isinstance(error, InputError | UnavailableError) and not (
            has_opened or _OUT_OF_MEMORY.search(error.message)
        ):
            raise error
        outcome = outcomes.stopped("framework", "cpu", "source", error)
        row = replace(blank, **vars(outcome))
        row = replace(row, status="wrong") if isinstance(error, CheckError) else row
        rows = [replace(row, role="framework", device=stand.machine.cpu)] if stand.is_here else []
        for survey in self._surveys(case, stand):
            default, device = survey.target.untuned, next((item.device.label for item in survey.backends), None)
            own = replace(row, target=default.target, device=device, label="default")
            rows.append(replace(own, engine=default.engine, provider=default.provider))
        return rows


def _stamp(path: Path) -> list[tuple[int, int]]:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file() and file.name != ".lock"]


def _framework_versions() -> list[str]:
    versions = []
    for package in _FRAMEWORKS:
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(package))
    return versions
