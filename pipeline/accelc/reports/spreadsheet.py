"""Every field of every row, as CSV."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from accelc.bench.results import Row
from accelc.reports.figures import one_line
from accelc.reports.report import Entry, Report
from accelc.runtime.tensors import format_shape

_FIRST = ("model", "mode", "batch", "target", "device", "engine", "provider", "precision", "label", "status", "reason")
_UNSHOWN = ("case", "setup", "machine")
_FORMULA = re.compile(r"[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER_OR_DATE = re.compile(r"[\d.,:/ -]+(e[+-]?\d+)?%?", re.IGNORECASE)


def spreadsheet(report: Report) -> str:
    names = dict.fromkeys([*_FIRST, *(item.name for item in fields(Row) if item.name not in _UNSHOWN)])
    records = [dict(_cells(Entry(run.name, row), list(names))) for run in report.runs for row in run.rows]
    text = io.StringIO()
    # All text is quoted, since where the list separator is a semicolon, one in a name would start a cell.
    writer = csv.DictWriter(text, list(records[0] if records else names), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({name: _as_text(cell) for name, cell in record.items()} for record in records)
    return "\ufeff" + text.getvalue()  # without the mark, Excel reads UTF-8 in the system's code page


def _cells(entry: Entry, names: list[str]) -> Iterator[tuple[str, Any]]:
    for name in names:
        value = getattr(entry.row, name)
        if name.startswith("over_"):
            yield name, value and value.value
            yield f"{name}_low", value and value.low
            yield f"{name}_high", value and value.high
        elif isinstance(value, dict):
            parts = (f"{key} {format_shape(item) if isinstance(item, tuple) else item}" for key, item in value.items())
            yield name, ", ".join(parts)
        else:
            yield name, value
    yield "run", entry.run
    yield from ((f"machine_{name}", value) for name, value in vars(entry.row.machine).items())


def _as_text(cell: Any) -> Any:
    """An apostrophe keeps a name from being run as a formula, and a driver's version from becoming a date."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if not isinstance(cell, str):
        return cell
    text = one_line(cell)
    return f"'{text}" if _FORMULA.match(text) or _NUMBER_OR_DATE.fullmatch(text) else text
