"""A report as a web page, a forum post or a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from accelc.bench.results import Row
from accelc.reports.report import Report, RunRow
from accelc.reports.text import TextTable, one_line
from accelc.runtime.tensors import format_shape
from accelc.support.packages import require

# Markup of CommonMark and its dialects, and what forums turn into links, mentions, emoji and formulas.
_SPECIAL = re.compile(r"[\\`*_\[\]|~#$^{}@]|:(?=\S)|(?<=www)\.|^[-+=]|(?:(?<=^\d)|(?<=^\d\d))[.)](?=\s)", re.IGNORECASE)
_FIRST = ("model", "mode", "batch", "target", "device", "engine", "provider", "precision", "label", "status", "reason")
_UNSHOWN = ("case", "setup", "machine")
_FORMULA = re.compile(r"[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER_OR_DATE = re.compile(r"[\d.,:/ -]+(e[+-]?\d+)?%?", re.IGNORECASE)


def page(report: Report) -> str:
    """It holds no script, and fetches nothing."""
    require("A report in HTML", "matplotlib")
    from accelc.reports import charts  # matplotlib is slow to import

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["one_line"] = one_line
    return environment.get_template("report.html").render(
        report=report,
        sections=[(section, charts.speedup_bars(section)) for section in report.sections],
        curves=list(charts.batch_curves(report)),
        rooflines=list(charts.rooflines(report)),
        legend=report.legend(report.fastest()),
    )


def markdown(report: Report) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def markdown_text(text: str) -> str:
    # Entities, since some forums take no backslash before an angle bracket.
    text = one_line(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _SPECIAL.sub(lambda found: f"\\{found[0]}", text)


def _blocks(report: Report) -> Iterator[str]:
    yield "# accelc bench"
    yield from (f"The run {markdown_text(name)} was not finished." for name in report.unfinished)
    yield from map(markdown_table, (report.machines(), report.devices()))
    for section in report.sections:
        yield f"## {markdown_text(section.title)}"
        yield markdown_table(section.table())
        yield from map(markdown_text, section.notes)
    if report.crossovers:
        yield "## From which batch size a device pays"
        yield "\n".join(f"- {markdown_text(line)}" for line in report.crossovers)
    if (failures := report.failures()).rows:
        yield "## What failed, and why"
        yield markdown_table(failures)
    if report.quotations:
        yield "## Quotations"
        yield "Published by others, on other hardware. accelc did not measure these."
        for item in report.quotations:
            yield f"> {markdown_text(f'{item.workload} ({item.definition}): {item.published} Source: {item.source}.')}"
    yield "## What the columns mean"
    brief = {header: meaning.partition(". ")[0].removesuffix(".") for header, meaning in report.legend().items()}
    yield "\n".join(f"- {header}: {meaning}." for header, meaning in brief.items())


def markdown_table(table: TextTable) -> str:
    rule = ["---:" if header in table.numeric else "---" for header in table.headers]
    lines = [table.headers, rule, *([markdown_text(cell) for cell in row] for row in table.rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if table.rows else ""


def spreadsheet(report: Report) -> str:
    """Every field of every row, as CSV."""
    names = dict.fromkeys([*_FIRST, *(item.name for item in fields(Row) if item.name not in _UNSHOWN)])
    records = [dict(_cells(RunRow(run.name, row), list(names))) for run in report.runs for row in run.rows]
    text = io.StringIO()
    # All text is quoted, since where the list separator is a semicolon, one in a name would start a cell.
    writer = csv.DictWriter(text, list(records[0] if records else names), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({name: _as_text(cell) for name, cell in record.items()} for record in records)
    return "\ufeff" + text.getvalue()  # without the mark, Excel reads UTF-8 in the system's code page


def _cells(item: RunRow, names: list[str]) -> Iterator[tuple[str, Any]]:
    for name in names:
        value = getattr(item.row, name)
        if name.startswith("over_"):
            yield name, value and value.value
            yield f"{name}_low", value and value.low
            yield f"{name}_high", value and value.high
        elif isinstance(value, dict):
            parts = (f"{key} {format_shape(part) if isinstance(part, tuple) else part}" for key, part in value.items())
            yield name, ", ".join(parts)
        else:
            yield name, "; ".join(value) if isinstance(value, tuple) else value
    yield "run", item.run
    yield from ((f"machine_{name}", value) for name, value in vars(item.row.machine).items())


def _as_text(cell: Any) -> Any:
    """An apostrophe keeps a name from being run as a formula, and a driver's version from becoming a date."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if not isinstance(cell, str):
        return cell
    text = one_line(cell)
    return f"'{text}" if _FORMULA.match(text) or _NUMBER_OR_DATE.fullmatch(text) else text


WRITERS = {".html": page, ".htm": page, ".md": markdown, ".csv": spreadsheet}
