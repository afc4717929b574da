"""Result files from any machines, arranged as one report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accelc.bench.crossover import crossovers
from accelc.bench.results import Quotation, Results, Row
from accelc.reports import figures
from accelc.reports.figures import one_line


@dataclass(frozen=True)
class Run:
    """One machine's part of one file."""

    name: str
    results: Results
    rows: Sequence[Row]

    @property
    def hardware(self) -> str:
        machine = self.rows[0].machine if self.rows else self.results.machine
        devices = dict.fromkeys(row.device for row in self.rows if row.device and row.target != "cpu")
        return one_line("; ".join([f"{machine.cpu}, {machine.cores} cores", *devices]))


@dataclass(frozen=True)
class Entry:
    run: str
    """Empty where the report has only one."""
    row: Row

    @property
    def label(self) -> str:
        placement = f", {sum(self.row.cpu_nodes.values())} ops on the CPU" if self.row.cpu_nodes else ""
        who = f"{figures.place(self.row)}: {figures.competitor(self.row)}{placement}"
        return f"{self.run} · {who}" if self.run else who


@dataclass
class Table:
    headers: list[str]
    rows: list[list[str]]
    numeric: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        """Columns with nothing in them are left out."""
        kept = [index for index in range(len(self.headers)) if any(row[index] for row in self.rows)]
        self.headers = [self.headers[index] for index in kept]
        self.rows = [[one_line(row[index]) for index in kept] for row in self.rows]


@dataclass(frozen=True)
class Section:
    """One model, mode and batch size."""

    entries: list[Entry]

    @property
    def title(self) -> str:
        return one_line(figures.title(self.entries[0].row))

    @property
    def notes(self) -> list[str]:
        notes = {run: figures.caveats([entry.row for entry in self.entries if entry.run == run]) for run in self._runs}
        lines = dict.fromkeys(line for own in notes.values() for line in own)
        runs = {line: [run for run, own in notes.items() if line in own] for line in lines}
        return [
            one_line(line if len(runs[line]) == len(notes) else f"{', '.join(runs[line])}: {line}") for line in lines
        ]

    def table(self, columns: Sequence[figures.Column] = (*figures.SPEED, *figures.COST)) -> Table:
        columns = [*figures.WHO, *columns]
        return Table(
            ["Run", *(column.header for column in columns)],
            [[entry.run, *(column.text(entry.row) for column in columns)] for entry in self.entries],
            {column.header for column in columns if column.numeric},
        )

    @property
    def _runs(self) -> list[str]:
        return list(dict.fromkeys(entry.run for entry in self.entries))


class Report:
    """Nothing here is divided across runs: each ratio is one that its own race measured."""

    def __init__(self, files: Sequence[tuple[Path, Results]]) -> None:
        self.runs = list(_runs(files))
        several = len(self.runs) > 1
        self.entries = [Entry(run.name if several else "", row) for run in self.runs for row in run.rows]
        self.quotations: list[Quotation] = list(dict.fromkeys(item for _, found in files for item in found.quotations))

    @property
    def sections(self) -> list[Section]:
        jobs: dict[object, dict[int, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        for entry in self.entries:
            jobs[entry.row.job, entry.row.sample_shapes][entry.row.batch].append(entry)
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

    def fastest(self) -> Table:
        """For each model, batch size and precision, the best of each run."""
        best = []
        for section in self.sections:
            groups: dict[object, list[Entry]] = defaultdict(list)
            for entry in section.entries:
                if entry.row.status == "ok":
                    groups[entry.run, entry.row.precision].append(entry)
            best += [min(group, key=lambda entry: entry.row.median_ms or 0) for group in groups.values()]
        columns = [*figures.WHO, *(c for c in (*figures.SPEED, *figures.COST) if c.header in _IN_SUMMARY)]
        columns.append(figures.Column("With", _conditions, numeric=False))
        return Table(
            ["Workload", "Run", *(column.header for column in columns)],
            [[figures.title(entry.row), entry.run, *(column.text(entry.row) for column in columns)] for entry in best],
            {column.header for column in columns if column.numeric},
        )

    def failures(self) -> Table:
        """A cause that stopped several workloads stands once."""
        causes: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for entry in self.entries:
            if (row := entry.row).status != "ok":
                cause = (entry.run, figures.place(row), figures.competitor(row), row.status, row.reason or "")
                causes[cause].append(figures.title(row))
        rows = [[*cause, "; ".join(titles)] for cause, titles in causes.items()]
        return Table(["Run", "Target", "Engine", "Status", "Cause", "Workloads"], rows)

    def machines(self) -> Table:
        rows = []
        for run in self.runs:
            machine = run.rows[0].machine if run.rows else run.results.machine
            date = max((row.date[:10] for row in run.rows), default="")
            facts = [machine.cpu, str(machine.cores), machine.system, machine.python, run.results.accelc_version, date]
            rows.append([run.name, *facts])
        return Table(["Run", "CPU", "Cores", "System", "Python", "accelc", "Date"], rows, {"Cores"})

    def devices(self) -> Table:
        devices: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
        for entry in self.entries:
            if entry.row.device:
                devices[entry.run, entry.row.target, entry.row.device].append(entry.row)
        rows = [
            [
                *device,
                ", ".join(dict.fromkeys(row.driver for row in found if row.driver)),
                ", ".join(dict.fromkeys(" ".join(item) for row in found for item in row.versions.items())),
                *(
                    figures.number(max((getattr(row, name) or 0 for row in found), default=0) or None)
                    for name in _PEAKS
                ),
            ]
            for device, found in devices.items()
        ]
        return Table(["Run", "Target", "Device", "Driver", "Versions", *_PEAKS.values()], rows, {*_PEAKS.values()})


_IN_SUMMARY = ("ms", "Samples/s", "vs framework", "Of peak", "On the CPU")
_PEAKS = {"peak_gflops": "Peak GFLOPS", "peak_gigabytes_per_second": "GB/s", "published_gflops": "Published GFLOPS"}


def _conditions(row: Row) -> str:
    return ", ".join(figures.made_up(row) + ["a busy machine"] * row.busy)


def _runs(files: Sequence[tuple[Path, Results]]) -> Iterator[Run]:
    """Named after their files. The same results, given twice, count once."""
    distinct = [item for index, item in enumerate(files) if all(item[1] != other for _, other in files[:index])]
    stems = [path.stem for path, _ in distinct]
    for number, (path, results) in enumerate(distinct, 1):
        stem = path.stem if stems.count(path.stem) == 1 else f"{path.stem} {number}"
        machines = list(dict.fromkeys(row.machine for row in results.results)) or [results.machine]
        for machine in machines:
            name = " ".join(filter(None, [stem, machine.id[:6] if len(machines) > 1 else None]))
            yield Run(one_line(name), results, [row for row in results.results if row.machine == machine])
