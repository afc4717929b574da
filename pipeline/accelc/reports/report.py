"""Result files from any machines, arranged as one report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from accelc.bench.results import Results, Row, crossovers
from accelc.reports import figures
from accelc.reports.text import TextTable, number, one_line
from accelc.support.machine import Machine


@dataclass(frozen=True)
class Run:
    """One machine's part of one file."""

    name: str
    results: Results
    machine: Machine
    rows: Sequence[Row]

    @property
    def hardware(self) -> str:
        devices = dict.fromkeys(row.device for row in self.rows if row.device and row.target != "cpu")
        return one_line("; ".join([f"{self.machine.cpu}, {self.machine.cores} cores", *devices]))


@dataclass(frozen=True)
class RunRow:
    """A row, and the name of its run."""

    run: str
    """Empty where the report has only one."""
    row: Row

    @property
    def label(self) -> str:
        placement = f", {sum(self.row.cpu_nodes.values())} ops on the CPU" if self.row.cpu_nodes else ""
        who = f"{figures.place(self.row)}: {figures.engine_and_settings(self.row)}{placement}"
        return f"{self.run} · {who}" if self.run else who


@dataclass(frozen=True)
class Section:
    """One model, mode and batch size."""

    rows: list[RunRow]

    @property
    def title(self) -> str:
        return one_line(figures.title(self.rows[0].row))

    @property
    def notes(self) -> list[str]:
        notes = {run: figures.caveats([item.row for item in self.rows if item.run == run]) for run in self._runs}
        lines = dict.fromkeys(line for own in notes.values() for line in own)
        runs = {line: [run for run, own in notes.items() if line in own] for line in lines}
        return [
            one_line(line if len(runs[line]) == len(notes) else f"{', '.join(runs[line])}: {line}") for line in lines
        ]

    def table(self, columns: Sequence[figures.Column] = (*figures.SPEED, *figures.COST)) -> TextTable:
        return _table(self.rows, (*figures.WHO, *columns))

    @property
    def _runs(self) -> list[str]:
        return list(dict.fromkeys(item.run for item in self.rows))


class Report:
    """Nothing here is divided across runs: each ratio is one of rows that were timed together."""

    def __init__(self, files: Sequence[tuple[Path, Results]]) -> None:
        self.runs = list(_runs(files))
        several = len(self.runs) > 1
        self.rows = [RunRow(run.name if several else "", row) for run in self.runs for row in run.rows]
        self.quotations = list(dict.fromkeys(item for _, found in files for item in found.quotations))

    @property
    def sections(self) -> list[Section]:
        jobs: dict[object, dict[int, list[RunRow]]] = defaultdict(lambda: defaultdict(list))
        for item in self.rows:
            jobs[item.row.job, item.row.sample_shapes][item.row.batch].append(item)
        return [Section(batches[size]) for batches in jobs.values() for size in sorted(batches)]

    @property
    def crossovers(self) -> list[str]:
        prefix = len(self.runs) > 1
        return [
            one_line(f"{run.name}: " * prefix + figures.crossover_line(found))
            for run in self.runs
            for found in crossovers(run.rows)
        ]

    @property
    def unfinished(self) -> list[str]:
        return [run.name for run in self.runs if not run.results.finished]

    def legend(self, *more: TextTable) -> dict[str, str]:
        """The meaning of each column of the tables that every format has, and of these."""
        tables = [*more, self.failures(), self.devices(), *(section.table() for section in self.sections)]
        headers = {header for table in tables for header in table.headers}
        return {header: meaning for header, meaning in figures.LEGEND.items() if header in headers}

    def fastest(self) -> TextTable:
        """For each model, batch size and precision, the best of each run."""
        best = []
        for section in self.sections:
            groups: dict[object, list[RunRow]] = defaultdict(list)
            for item in section.rows:
                if item.row.status == "ok":
                    groups[item.run, item.row.precision].append(item)
            best += [min(group, key=lambda item: item.row.median_ms or 0) for group in groups.values()]
        return _table(best, figures.SUMMARY)

    def failures(self) -> TextTable:
        """A cause that stopped several workloads is listed once."""
        causes: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for item in self.rows:
            if (row := item.row).status != "ok":
                cause = (item.run, figures.place(row), figures.engine_and_settings(row), row.status, row.reason or "")
                causes[cause].append(figures.title(row))
        rows = [[*cause, "; ".join(titles)] for cause, titles in causes.items()]
        return TextTable(["Run", "Target", "Engine", "Status", "Cause", "Workloads"], rows)

    def machines(self) -> TextTable:
        rows = []
        for run in self.runs:
            machine, date = run.machine, max((row.date[:10] for row in run.rows), default="")
            facts = [machine.cpu, str(machine.cores), machine.system, machine.python, run.results.accelc_version, date]
            rows.append([run.name, *facts])
        return TextTable(["Run", "CPU", "Cores", "System", "Python", "accelc", "Date"], rows, {"Cores"})

    def devices(self) -> TextTable:
        devices: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
        for item in self.rows:
            if item.row.device:
                devices[item.run, item.row.target, item.row.device].append(item.row)
        rows = [
            [
                *device,
                ", ".join(dict.fromkeys(row.driver for row in found if row.driver)),
                ", ".join(dict.fromkeys(" ".join(item) for row in found for item in row.versions.items())),
                *(number(max((getattr(row, name) or 0 for row in found), default=0) or None) for name in _PEAKS),
            ]
            for device, found in devices.items()
        ]
        return TextTable(["Run", "Target", "Device", "Driver", "Versions", *_PEAKS.values()], rows, {*_PEAKS.values()})


_PEAKS = {"peak_gflops": "Peak GFLOPS", "peak_gigabytes_per_second": "GB/s", "published_gflops": "Published GFLOPS"}


def _table(items: Sequence[RunRow], columns: Sequence[figures.Column]) -> TextTable:
    if all(item.row.precision == "fp32" for item in items):
        columns = [column for column in columns if column.header != "Precision"]
    rows = [[item.run, *(column.text(item.row) for column in columns)] for item in items]
    numeric = {column.header for column in columns if column.numeric}
    return TextTable(["Run", *(column.header for column in columns)], rows, numeric)


def _runs(files: Sequence[tuple[Path, Results]]) -> Iterator[Run]:
    """Named after their files. The same results, given twice, count once."""
    distinct = [item for index, item in enumerate(files) if all(item[1] != other for _, other in files[:index])]
    stems = [path.stem for path, _ in distinct]
    for place, (path, results) in enumerate(distinct, 1):
        stem = path.stem if stems.count(path.stem) == 1 else f"{path.stem} {place}"
        machines = list(dict.fromkeys(row.machine for row in results.results)) or [results.machine]
        for machine in machines:
            name = " ".join(filter(None, [stem, machine.id[:6] if len(machines) > 1 else None]))
            yield Run(one_line(name), results, machine, [row for row in results.results if row.machine == machine])
