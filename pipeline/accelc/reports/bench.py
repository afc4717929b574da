"""A bench, and a comparison of two, for a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Group, RenderableType

from accelc.bench.differences import Differences, Move
from accelc.bench.results import Results, Row
from accelc.reports import figures
from accelc.reports.report import Report, Section
from accelc.reports.text import TextTable, command, lines, number, percent, proves_little, times


def case_report(rows: Sequence[Row], width: int) -> RenderableType:
    """Of one model, mode and batch size."""
    return Group(
        *(_section_report(section, width) for section in _report(Results(rows[0].machine, tuple(rows))).sections)
    )


def _section_report(section: Section, width: int) -> RenderableType:
    """A table that is too wide is shown in two halves."""
    rows = [item.row for item in section.rows]
    tables = [section.table()]
    if tables[0].width > width and any(column.text(row) for column in figures.COST for row in rows):
        timed = Section([item for item in section.rows if item.row.status == "ok"])
        tables = [section.table(figures.SPEED), timed.table(figures.COST)]
    causes = [f"{row.target}, {figures.engine_and_settings(row)}: {row.reason}" for row in rows if row.status != "ok"]
    by_speed = sorted((row for row in rows if figures.limit(row)), key=lambda row: row.gflops or 0)
    fastest = {(row.machine, row.target, row.device): row for row in by_speed}.values()
    limits = [f"{row.target}, {figures.engine_and_settings(row)}: {figures.limit(row)}" for row in fastest]
    return Group(lines(section.title, style="bold"), *tables, lines(*causes, *limits, *section.notes, ""))


def closing_report(results: Results, saved: Path) -> RenderableType:
    report = _report(results)
    parts: list[RenderableType] = [report.machines()] if len(report.runs) > 1 else []
    parts += [report.devices(), lines("", *report.crossovers)]
    if results.quotations:
        parts.append(lines("Quotations: published by others, on other hardware, and not measured here", style="bold"))
        parts.append(lines(*(f"{item.workload}: {item.published} ({item.source})" for item in results.quotations), ""))
    advice = f"Saved in {saved}. Next, make a page of it, which has charts and explains each column:"
    return Group(*parts, lines(advice), command("accelc", "report", saved))


def differences_report(differences: Differences) -> RenderableType:
    changes = [[change.what, change.old or "none", change.new or "none"] for change in differences.changes]
    parts = [TextTable(["Changed", "Old", "New"], changes) if changes else lines("The machine has not changed.")]
    if moved := [move for move in differences.moves if move.verdict != "same"]:
        headers = ["Verdict", "Workload", "Target", "Engine", "Old ms", "New ms", "Speed", "Noise"]
        parts += [lines(""), TextTable(headers, [_cells(move) for move in moved], headers[4:])]
    return Group(*parts, lines("", *_conclusions(differences)))


def _cells(move: Move) -> list[str]:
    medians = [
        "" if row is None else number(row.median_ms) if row.status == "ok" else row.status
        for row in (move.old, move.new)
    ]
    row = move.old if move.verdict == "broken" and move.old else move.row
    speed = "" if move.speedup is None else f"{times(move.speedup)}x"
    who = [figures.title(row), figures.place(row), figures.engine_and_settings(row)]
    return [move.verdict, *who, *medians, speed, percent(move.noise)]


def _conclusions(differences: Differences) -> Iterator[str]:
    broken = [move.row for move in differences.moves if move.verdict == "broken"]
    yield from dict.fromkeys(f"{row.model} on {row.target}, {figures.engine(row)}: {row.reason}" for row in broken)
    if any(row and row.busy for move in differences.pairs for row in (move.old, move.new)):
        yield "Some of these rows were timed on a busy machine."
    weak = (row for move in differences.pairs for row in (move.old, move.new) if row)
    yield from dict.fromkeys(f"{row.model}: {proves_little(text)}" for row in weak for text in row.weaknesses)
    if not differences.finished:
        yield "The new run was not finished, so it may lack rows that have moved."
    counts = Counter(move.verdict for move in differences.moves)
    regressions = differences.regressions
    verdict = f"{regressions} regression{'s' * (regressions > 1)}" if regressions else "No regression"
    yield f"{verdict}. Rows: {', '.join(f'{count} {name}' for name, count in counts.most_common())}."


def _report(results: Results) -> Report:
    return Report([(Path(), results)])
