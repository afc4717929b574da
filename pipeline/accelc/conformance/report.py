"""What the suite found on one machine, as JSON and as Markdown, and the table that several such reports make."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from accelc.reports.documents import markdown_table, markdown_text
from accelc.reports.text import BUSY, TextTable, number
from accelc.runtime.errors import InputError
from accelc.runtime.records import from_json, to_json

FORMAT_VERSION = 1
WINE = "Wine"
"""Starts the name of the system, where that only passes for Windows."""
_DATA = re.compile(r"^```json\s*^(\{.*\})\s*^```", re.MULTILINE | re.DOTALL)

Status = Literal["passed", "failed", "not run", "skipped"]


@dataclass(frozen=True)
class Result:
    status: Status
    """A check is skipped where the route has no such feature, and not run where time ran out."""
    reason: str = ""
    median_ms: float | None = None
    busy: bool = False


@dataclass(frozen=True)
class RouteResults:
    target: str
    engine: str
    device: str
    software: bool
    driver: str
    versions: dict[str, str]
    results: dict[str, Result]
    """By the name of the check, or of the benchmark's network."""

    @property
    def label(self) -> str:
        return f"{self.device} (software adapter)" if self.software else self.device

    @property
    def tally(self) -> str:
        counts = Counter(result.status for result in self.results.values())
        return ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "not run") if counts[status])

    def having(self, status: Status) -> list[str]:
        return [name for name, result in self.results.items() if result.status == status]


@dataclass(frozen=True)
class Absence:
    target: str
    engine: str
    """Empty where the machine has no such device at all."""
    reason: str


@dataclass(frozen=True)
class Report:
    accelc_version: str
    date: str
    system: str
    architecture: str
    cpu: str
    cores: int
    python: str
    seconds: int
    routes: tuple[RouteResults, ...]
    absent: tuple[Absence, ...]
    format_version: int = FORMAT_VERSION

    def count(self, status: Status) -> int:
        return sum(len(route.having(status)) for route in self.routes)

    @property
    def verdict(self) -> str:
        late = f", and {self.count('not run')} were not run, for lack of time" * bool(self.count("not run"))
        return f"{self.count('passed')} checks passed, {self.count('failed')} failed{late}."


def as_json(report: Report) -> str:
    return json.dumps(to_json(report), indent=2) + "\n"


def summary(report: Report) -> str:
    """In Markdown."""
    cores = f"{report.cores} core{'s' * (report.cores > 1)}"
    machine = f"{report.system} on {report.architecture}, {report.cpu}, {cores}, Python {report.python}"
    parts = [f"## accelc {markdown_text(report.accelc_version)}: doctor --full", f"{markdown_text(machine)}."]
    parts.append(f"{report.verdict} It took {report.seconds} s, on {markdown_text(report.date)}.")
    if report.system.startswith(WINE):
        parts.append("**This is Wine, not Windows.** A failure may be Wine's own, and the times mean nothing.")
    rows = [[route.target, route.engine, route.label, _software(route), route.tally] for route in report.routes]
    parts += [_table(["Target", "Engine", "Device", "Driver and packages", "Checks"], rows)] * bool(rows)
    return "\n\n".join([*parts, *_times(report), *_problems(report)]) + "\n"


def as_markdown(report: Report) -> str:
    """It ends with its own data, so that what was pasted somewhere can be read again."""
    data = json.dumps(to_json(report), separators=(",", ":")).replace("`", r"\u0060").replace("<", r"\u003c")
    return f"{summary(report)}\n<details><summary>Data</summary>\n\n```json\n{data}\n```\n\n</details>\n"


def read_report(path: Path) -> Report:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        report = from_json(Report, json.loads(found[1] if (found := _DATA.search(text)) else text))
    except ValueError as error:
        raise InputError(f"{path} is not a report of `accelc doctor --full`: {error}.") from error
    if report.format_version > FORMAT_VERSION:
        raise InputError(f"{path} comes from a newer accelc.", "Upgrade accelc.")
    return report


def what_has_run(reports: Iterable[Report]) -> str:
    """A table with a row for each route of each report, the real devices first."""
    found = [(route, report) for report in reports for route in report.routes]
    rows = [
        [
            route.target, route.engine, route.label, f"{report.system.split()[0]}, {report.architecture}", route.tally,
            ", ".join(route.having("failed")),
        ]
        for route, report in sorted(found, key=lambda item: (item[0].software, item[0].target, item[0].engine))
    ]  # fmt: skip
    return _table(["Target", "Engine", "Device", "System", "Checks", "Failed"], rows)


def _software(route: RouteResults) -> str:
    return ", ".join(filter(None, [route.driver, *(f"{name} {version}" for name, version in route.versions.items())]))


def _times(report: Report) -> Iterator[str]:
    timed = [route for route in report.routes if any(result.median_ms for result in route.results.values())]
    names = [*dict.fromkeys(name for route in timed for name, result in route.results.items() if result.median_ms)]
    if timed:
        yield "### Milliseconds for one call"
        yield "Medians, at batch 1 in fp32, with seeded weights. Every engine has its default settings, and no search."
        rows = [[own.target, own.engine, *(number(own.results[name].median_ms) for name in names)] for own in timed]
        yield _table(["Target", "Engine", *names], rows)
    if any(result.busy for route in timed for result in route.results.values()):
        yield BUSY


def _problems(report: Report) -> Iterator[str]:
    failed = [
        [own.target, own.engine, name, own.results[name].reason]
        for own in report.routes
        for name in own.having("failed")
    ]
    late = [[own.target, own.engine, ", ".join(own.having("not run"))] for own in report.routes]
    absent = [[item.target, item.engine, item.reason] for item in report.absent]
    for title, headers, rows in (
        ("Failed", ["Check", "Reason"], failed),
        ("Not run, for lack of time (`--target` gives one device all of it)", ["Checks"], [*filter(all, late)]),
        ("Unavailable", ["Reason"], absent),
    ):
        if rows:
            yield from (f"### {title}", _table(["Target", "Engine", *headers], rows))


def _table(headers: list[str], rows: list[list[str]]) -> str:
    return markdown_table(TextTable(headers, rows))
