"""Writes the table of docs/providers.md anew from the reports of `accelc doctor --full` in docs/reports."""

import re
from pathlib import Path

from accelc.conformance.report import read_report, what_has_run

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "providers.md"
_TABLE = re.compile(r"(?<=<!-- scripts/what_has_run.py writes this table. -->\n)(\|.*\n)*")


def page_from_reports() -> str:
    table = what_has_run(map(read_report, sorted((DOCS / "reports").iterdir())))
    page, found = _TABLE.subn(lambda _: f"{table}\n", PAGE.read_text(encoding="utf-8"))
    if found != 1:
        raise SystemExit(f"{PAGE} has lost the comment that marks the table's place.")
    return page


if __name__ == "__main__":
    PAGE.write_text(page_from_reports(), encoding="utf-8", newline="\n")
