"""A report for a forum post."""

import re
from collections.abc import Iterator

from accelc.reports.figures import LEGEND, one_line
from accelc.reports.report import Report, Table

# Markup of CommonMark and its dialects, and what forums turn into links, mentions, emoji and formulas.
_SPECIAL = re.compile(r"[\\`*_\[\]|~#$^{}@]|:(?=\S)|(?<=www)\.|^[-+=]|(?:(?<=^\d)|(?<=^\d\d))[.)](?=\s)", re.IGNORECASE)


def markdown(report: Report) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def escaped(text: str) -> str:
    # Entities, since some forums take no backslash before an angle bracket.
    text = one_line(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _SPECIAL.sub(lambda found: f"\\{found[0]}", text)


def _blocks(report: Report) -> Iterator[str]:
    yield "# accelc bench"
    yield from (f"The run {escaped(name)} was not finished." for name in report.unfinished)
    yield from map(_table, (report.machines(), report.devices()))
    for section in report.sections:
        yield f"## {escaped(section.title)}"
        yield _table(section.table())
        yield from map(escaped, section.notes)
    if report.crossovers:
        yield "## From which batch size a device pays"
        yield "\n".join(f"- {escaped(line)}" for line in report.crossovers)
    if (failures := report.failures()).rows:
        yield "## What failed, and why"
        yield _table(failures)
    if report.quotations:
        yield "## Quotations"
        yield "Published by others, on other hardware. accelc did not measure these."
        for item in report.quotations:
            yield f"> {escaped(f'{item.workload} ({item.definition}): {item.published} Source: {item.source}.')}"
    yield "## How to read this"
    yield "\n".join(f"- {term}: {meaning}" for term, meaning in LEGEND.items())


def _table(table: Table) -> str:
    rule = ["---:" if header in table.numeric else "---" for header in table.headers]
    lines = [table.headers, rule, *([escaped(cell) for cell in row] for row in table.rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if table.rows else ""
