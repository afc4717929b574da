"""The cells of a CSV file, and the numbers in them."""

import csv
import re
import statistics
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from accelc.runtime.errors import AccelcWarning, InputError, needing_packages
from accelc.runtime.inputs.files import open_text
from accelc.runtime.memory import require_memory
from accelc.runtime.tensors import Array

TABLE_SUFFIXES = (".csv", ".tsv")
LABEL_NAMES = ("labels", "label", "target", "class")

_MOST_MEGABYTES = 256
_SNIFFED_CHARACTERS, _SNIFFED_ROWS = 1 << 14, 25
_ROWS_AT_ONCE = 4096
_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)|true|false", re.IGNORECASE)  # noqa: RUF001
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_SPELLINGS = {"−": "-", "true": "1", "false": "0"}  # noqa: RUF001

Row = tuple[int, list[str]]
"""The number of a line, and its cells."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: tuple[str, ...] | None
    cells: Array
    lines: Sequence[int]
    """Where each row ends in the file."""

    @property
    def columns(self) -> range:
        return range(self.cells.shape[1])

    def title(self, column: int) -> str:
        return repr(self.header[column][:40]) if self.header and self.header[column] else f"column {column + 1}"

    def has_numbers(self, column: int) -> bool:
        return any(map(is_number, self.cells[:_ROWS_AT_ONCE, column]))

    def words(self, column: int) -> list[str]:
        if (empty := np.flatnonzero(self.cells[:, column] == "")).size:
            raise self._bad_cell(empty[0], column, "is empty", "Fill it in, or delete the row.")
        return list(self.cells[:, column].tolist())

    def numbers(self, columns: Sequence[int], dtype: np.dtype[Any]) -> Array:
        cells = self.cells[:, columns]
        try:
            values = cells.astype(np.float64)
        except ValueError:
            values = self._respelt(cells, columns)
        with np.errstate(all="ignore"):
            converted = values.astype(dtype)
        if dtype.kind == "f":
            lost = np.isfinite(values) & ~np.isfinite(converted)
        else:
            lost = (converted != values) | (np.abs(values) >= 2**53)
        for row, index in np.argwhere(lost)[:1]:
            raise self._bad_cell(row, columns[index], f"cannot be read exactly as the {dtype} that the model takes")
        return converted

    def _respelt(self, cells: Array, columns: Sequence[int]) -> Array:
        """A comma is a decimal mark only where it cannot be one between thousands."""
        cells = np.strings.lower(cells)
        for written, plain in _SPELLINGS.items():
            cells = np.strings.replace(cells, written, plain)
        commas = np.strings.find(cells, ",") >= 0
        could_be_thousands = (np.strings.find(cells, ".") >= 0).any() or all(map(_THOUSANDS.fullmatch, cells[commas]))
        for row, index in np.argwhere(commas)[:1] if could_be_thousands else ():
            hint = "Write every number with the same decimal mark, and with no mark between thousands."
            raise self._bad_cell(row, columns[index], "has a comma that may be a decimal mark or not", hint)
        values = np.empty(cells.shape)
        for row, numbers in enumerate(np.strings.replace(cells, ",", ".")):
            try:
                values[row] = numbers.astype(np.float64)
            except ValueError:
                index = next(index for index, cell in enumerate(numbers) if not _is_float(cell))
                problem = "is not a number" if numbers[index] else "is empty"
                hint = "Below one row of names, each cell needs a number. For a missing one, write nan."
                raise self._bad_cell(row, columns[index], problem, hint) from None
        return values

    def _bad_cell(self, row: int, column: int, problem: str, hint: str | None = None) -> InputError:
        cell = f" {self.cells[row, column][:40]!r}" if self.cells[row, column] else " the cell"
        return InputError(f"{self.path}, line {self.lines[row]}, {self.title(column)}:{cell} {problem}.", hint)


def read_table(path: Path) -> Table:
    """Empty rows are no part of it, and neither is a title above it."""
    with needing_packages():
        import clevercsv

    with open_text(path, _MOST_MEGABYTES) as stream:
        require_memory(f"Reading {path}", 24 * path.stat().st_size, "Give a part of it, or arrays in .npy files.")
        try:
            dialect = clevercsv.Detector().detect(stream.read(_SNIFFED_CHARACTERS), delimiters=",;\t|")
        except clevercsv.Error as error:
            raise InputError(f"{path} cannot be read: {error}.") from error
        if dialect is None:
            hint = "Start it with the columns' names."
            raise InputError(f"It is unclear what separates the columns of {path}.", hint)
        stream.seek(0)
        reader = csv.reader(stream, delimiter=dialect.delimiter or ",", skipinitialspace=True, strict=True)
        try:
            return _table(path, ((reader.line_num, row) for row in reader if any(map(str.strip, row))))
        except csv.Error as error:
            hint = "A cell that has a quote must stand in quotes, with its own quotes doubled."
            raise InputError(f"{path}, line {reader.line_num}, cannot be read: {error}.", hint) from error


def key_of(name: str) -> str:
    """What is left of a column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def _is_float(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _table(path: Path, rows: Iterator[Row]) -> Table:
    top = _below_title(path, list(islice(rows, _SNIFFED_ROWS)))
    first = [cell.strip() for cell in top[0][1]] if top else []
    while first and not first[-1]:
        first.pop()
    header = tuple(first) if _is_header(first, top[1][1] if len(top) > 1 else []) else None
    width, body = len(first), chain(top[header is not None :], rows)
    parts, lines = [], []
    while some := list(islice(body, _ROWS_AT_ONCE)):
        for line, row in some:
            if len(row) < width or any(map(str.strip, row[width:])):
                raise InputError(
                    f"{path}, line {line}, has {len(row)} cells, and line {top[0][0]} has {width}.",
                    "A cell that has the separator in it must stand in quotes.",
                )
            lines.append(line)
        parts.append(np.strings.strip(np.array([row[:width] for _, row in some], np.dtypes.StringDType())))
    if not parts:
        raise InputError(f"{path} has no rows of data.")
    return Table(path, header, np.concatenate(parts), lines)


def _below_title(path: Path, top: list[Row]) -> list[Row]:
    """A title has few cells, and none of them is a number or a name that a column is known by."""
    filled = [[cell for cell in row if cell.strip()] for _, row in top]
    usual, count = statistics.median_high(map(len, filled)) if top else 0, 0
    while count < len(top) and 2 * len(filled[count]) <= usual:
        if any(is_number(cell) or key_of(cell) == "text" for cell in filled[count]):
            break
        count += 1
    if count:
        message = f"{path}: the table starts at line {top[count][0]}, and what is above it is skipped as a title."
        warnings.warn(message, AccelcWarning, 2)
    return top[count:]


def _is_header(first: Sequence[str], second: Sequence[str]) -> bool:
    """pandas numbers the columns that have no names."""
    numbers = [cell for cell in first if is_number(cell)]
    if len(numbers) < len(first) and second and key_of(first[-1]) in LABEL_NAMES and is_number(second[-1]):
        return True
    is_counting = numbers == [*map(str, range(len(numbers)))] and (len(numbers) > 1 or "" in first)
    return not numbers or (is_counting and (not first[0] or (len(numbers) > 2 and "." in "".join(second))))
