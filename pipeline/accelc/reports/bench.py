"""A bench, and a comparison of two, for a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from accelc.bench.comparison import Comparison, Move
from accelc.bench.results import Results, Row
from accelc.reports import figures
from accelc.reports.figures import one_line
from accelc.reports.report import Report, Section, Table
from accelc.reports.terminal import table


def grid(data: Table) -> RenderableType:
    drawn = table(*data.headers, numeric=data.numeric)
    for row in data.rows:
        drawn.add_row(*map(Text, row))
    return drawn


def race_report(rows: Sequence[Row], width: int) -> RenderableType:
    """Of one model, mode and batch size. A table that is too wide is shown in two halves."""
    (section,) = _report(Results(rows[0].machine, tuple(rows))).sections
    tables = [section.table()]
    if _width(tables[0]) > width and figures.filled(figures.COST, rows):
        timed = Section([entry for entry in section.entries if entry.row.status == "ok"])
        tables = [section.table(figures.SPEED), timed.table(figures.COST)]
    causes = [f"{row.target}, {figures.competitor(row)}: {row.reason}" for row in rows if row.status != "ok"]
    by_speed = sorted((row for row in rows if figures.limit(row)), key=lambda row: row.gflops or 0)
    fastest = {(row.machine, row.target, row.device): row for row in by_speed}.values()
    limits = [f"{row.target}, {figures.competitor(row)}: {figures.limit(row)}" for row in fastest]
    return Group(Text(section.title, "bold"), *map(grid, tables), *_lines(*causes, *limits, *section.notes, ""))


def closing_report(results: Results, saved: Path) -> RenderableType:
    report = _report(results)
    parts = [grid(report.machines())] * (len(report.runs) > 1) + [grid(report.devices()), *_lines("")]
    parts += _lines(*report.crossovers)
    if results.quotations:
        parts.append(Text("Quotations: published by others, on other hardware, and not measured here", "bold"))
        parts += _lines(*(f"{item.workload}: {item.published} ({item.source})" for item in results.quotations), "")
    return Group(*parts, *_lines(f"Saved in {saved}. `accelc report` makes a page of it."))


def comparison_report(comparison: Comparison) -> RenderableType:
    changes = [[change.what, change.old or "none", change.new or "none"] for change in comparison.changes]
    parts = [grid(Table(["Changed", "Old", "New"], changes))] if changes else _lines("The machine has not changed.")
    if moved := [move for move in comparison.moves if move.verdict != "same"]:
        headers = ["Verdict", "Workload", "Target", "Engine", "Old ms", "New ms", "Speed", "Noise"]
        parts += [Text(""), grid(Table(headers, [_cells(move) for move in moved], set(headers[4:])))]
    return Group(*parts, *_lines("", *_conclusions(comparison)))


def _cells(move: Move) -> list[str]:
    times = [
        "" if row is None else figures.number(row.median_ms) if row.status == "ok" else row.status
        for row in (move.old, move.new)
    ]
    row = move.old if move.verdict == "broken" and move.old else move.row
    speed = "" if move.speedup is None else f"{move.speedup:.2f}x"
    who = [figures.title(row), figures.place(row), figures.competitor(row)]
    return [move.verdict, *who, *times, speed, figures.percent(move.noise)]


def _conclusions(comparison: Comparison) -> Iterator[str]:
    broken = [move.row for move in comparison.moves if move.verdict == "broken"]
    yield from dict.fromkeys(f"{row.model} on {row.target}, {figures.engine(row)}: {row.reason}" for row in broken)
    if any(row and row.busy for move in comparison.pairs for row in (move.old, move.new)):
        yield "Some of these rows were timed on a busy machine."
    if not comparison.finished:
        yield "The new run was not finished, so it may lack rows that have moved."
    counts = Counter(move.verdict for move in comparison.moves)
    regressions = sum(move.is_regression for move in comparison.moves)
    verdict = f"{regressions} regression{'s' * (regressions > 1)}" if regressions else "No regression"
    yield f"{verdict}. Rows: {', '.join(f'{count} {name}' for name, count in counts.most_common())}."


def _report(results: Results) -> Report:
    return Report([(Path(), results)])


def _width(data: Table) -> int:
    return sum(2 + max(map(len, column)) for column in zip(data.headers, *data.rows, strict=True))


def _lines(*lines: str) -> list[RenderableType]:
    return [Text(one_line(line)) for line in lines]
