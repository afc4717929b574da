"""How figures, names, commands and tables are written, in every report alike."""

import os
import re
import shlex
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from accelc.engines.base import engine_name
from accelc.runtime.manifest import Outcome, Ratio
from accelc.runtime.tensors import Shape, format_shape

BASELINE = Ratio(1, 1, 1)
"""What was timed against itself."""
BUSY = "Other programs were using the processor, so these times are less sure."

_UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")
_REORDERING = frozenset(map(chr, (*range(0x202A, 0x202F), *range(0x2066, 0x206A))))


def one_line(text: str) -> str:
    """Without whatever would move a terminal's cursor, end a table's row or reverse the text that follows."""
    printable = (" " if unicodedata.category(char) in _UNPRINTABLE or char in _REORDERING else char for char in text)
    return " ".join("".join(printable).split())


def lines(*texts: str, style: str = "") -> Group:
    return Group(*(Text(one_line(text), style) for text in texts))


def command(*words: str | Path) -> Text:
    """A line to paste into this system's shell, which is therefore never wrapped."""
    return Text(f"  {' '.join(map(_quoted, words))}", "bold", no_wrap=True, overflow="ignore")


def _quoted(word: str | Path) -> str:
    text = f".{os.sep}{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word)
    if os.name == "nt":
        return text if re.fullmatch(r"[\w./\\:-]+", text) else f'"{text}"'
    return shlex.quote(text)


def number(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 1e-4 else f"{value:.5f}"


def times(factor: float) -> str:
    return f"{factor:.{3 if factor < 0.1 else 2 if factor < 10 else 1}f}"


def ratio(value: Ratio | None) -> str:
    if value is None or value == BASELINE:
        return "" if value is None else "1"
    return f"{times(value.value)} ({times(value.low)}-{times(value.high)})"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}" if share >= 0.01 else "<1%"


def error(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}" if value else "0"


def counts(operators: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in operators.items())


def shapes(inputs: Mapping[str, Shape]) -> str:
    return ", ".join(f"{name} {format_shape(shape)}" for name, shape in inputs.items())


def made_up(random_weights: bool, generated_inputs: bool) -> list[str]:
    return ["random weights"] * random_weights + ["generated inputs"] * generated_inputs


def proves_little(weakness: str) -> str:
    return f"The check proves little: {weakness}."


def candidate(outcome: Outcome, precision: str = "fp32") -> str:
    """An engine with its settings, such as `ort/dml (fp16, graph_capture=true)`."""
    details = [precision] * (precision != "fp32" and precision not in outcome.label)
    details += [outcome.label] * (outcome.label not in ("", "source"))
    return engine_name(outcome.engine, outcome.provider) + f" ({', '.join(details)})" * bool(details)


@dataclass
class TextTable:
    """A table for any format. Rich draws it for a terminal."""

    headers: list[str]
    rows: list[list[str]]
    numeric: Collection[str] = ()
    best: int | None = None
    """The row to highlight."""

    def __post_init__(self) -> None:
        """Columns with nothing in them are left out."""
        kept = [index for index in range(len(self.headers)) if any(row[index] for row in self.rows)]
        self.headers = [self.headers[index] for index in kept]
        self.rows = [[one_line(row[index]) for index in kept] for row in self.rows]

    @property
    def width(self) -> int:
        return sum(2 + max(map(len, column)) for column in zip(self.headers, *self.rows, strict=True))

    def __rich__(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for header in self.headers:
            is_figure = header in self.numeric
            table.add_column(Text(header), justify="right" if is_figure else "left", no_wrap=is_figure, overflow="fold")
        for index, row in enumerate(self.rows):
            table.add_row(*map(Text, row), style="bold green" if index == self.best else None)
        return table
