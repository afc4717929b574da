"""An `.npz` file, or a folder with `NAME.npy` or `NAME/*.npy` for each input, which may be larger than memory."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from accelc.data.files import refuse_placeholder
from accelc.runtime.errors import InputError, message_of
from accelc.runtime.tensors import Array, TensorSpec, format_shape
from accelc.runtime.training.recipe import LABELS, Training
from accelc.runtime.training.step import out_of_range
from accelc.support.memory import require_memory
from accelc.training.data.base import Data

FORMATS = "Give an .npz file, a folder with an .npy file for each input, or a folder of images for each class."

_SCANNED_AT_ONCE = 1 << 22

Part = Callable[[], Array]
"""Gives some rows of an input. A file is mapped anew each time, so that the pages read do not pile up."""


def holds_arrays(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in ("*.npy", "*/*.npy"))


class ArrayData(Data):
    def __init__(self, path: Path, specs: Sequence[TensorSpec], training: Training) -> None:
        self.path = path
        found = _in_folder(path) if path.is_dir() else _in_archive(path, specs)
        if missing := [spec.name for spec in specs if spec.name not in found]:
            raise InputError(
                f"{path} has no array named {' or '.join(map(repr, missing))}.",
                f"It has {', '.join(found) or 'nothing'}, and training needs {'; '.join(map(str, specs))}.",
            )
        self._columns = [_Column(path, spec, found[spec.name]) for spec in specs]
        self.rows = self._columns[0].rows
        if any(column.rows != self.rows for column in self._columns):
            lengths = ", ".join(f"{column.spec.name!r} has {column.rows} rows" for column in self._columns)
            raise InputError(f"The arrays in {path} have unequal lengths: {lengths}.")
        if not self.rows:
            raise InputError(f"{path} has no rows.")
        for column in self._columns:
            if column.spec.name == LABELS or column.spec.dtype.kind != "f":
                self.checksum = column.scan(training, self.checksum)

    def read(self, rows: Array) -> dict[str, Array]:
        return {column.spec.name: column.read(rows) for column in self._columns}


class _Column:
    def __init__(self, path: Path, spec: TensorSpec, parts: Sequence[Part]) -> None:
        self.spec, self._path, self._parts = spec, path, parts
        self._row = tuple(map(int, spec.shape[1:]))
        self._starts = np.cumsum([0, *(self._length(part()) for part in parts)])
        self.rows = int(self._starts[-1])

    def read(self, rows: Array) -> Array:
        batch = np.empty((len(rows), *self._row), self.spec.dtype)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for owner in np.unique(owners):
            own = owners == owner
            batch[own] = self._parts[owner]()[rows[own] - self._starts[owner]].reshape(-1, *self._row)
        return batch

    def scan(self, training: Training, checksum: int) -> int:
        """Refuses any value that is not valid, and adds the others to the checksum."""
        name, at_once = self.spec.name, max(1, _SCANNED_AT_ONCE // max(1, int(np.prod(self._row))))
        for part, first, end in zip(self._parts, self._starts, self._starts[1:], strict=False):
            for start in range(0, end - first, at_once):
                given = np.array(part()[start : start + at_once])
                with np.errstate(all="ignore"):
                    converted = given.astype(self.spec.dtype, order="C")
                if (lost := ~np.isfinite(converted) if converted.dtype.kind == "f" else converted != given).any():
                    found = f"has {given[lost][0]} in row {first + start + np.nonzero(lost)[0][0]}"
                    raise InputError(f"{self._path}: {name!r} must be {self.spec.dtype} and finite, and {found}.")
                if problem := out_of_range(name, given, training, first + start):
                    raise InputError(f"{self._path}: {problem}.")
                checksum = zlib.crc32(converted.data, checksum)
        return checksum

    def _length(self, array: Array) -> int:
        """Axes of size one may be left out or added, as in labels of shape [rows] or [rows, 1]."""
        name = self.spec.name
        if not array.ndim or _without_ones(array.shape[1:]) != _without_ones(self._row):
            is_one_hot = name == LABELS and self.spec.dtype.kind == "i" and array.ndim == len(self.spec.shape) + 1
            raise InputError(
                f"{self._path}: {name!r} has the wrong shape: expected {format_shape(['rows', *self._row])}, "
                f"given {format_shape(array.shape)}.",
                "Labels are the numbers of classes, not one-hot rows." if is_one_hot else None,
            )
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"{self._path}: {name!r} has the wrong type: expected {self.spec.dtype}, given {array.dtype}."
            )
        return len(array)


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _in_folder(folder: Path) -> dict[str, list[Part]]:
    def numbers(file: Path) -> tuple[list[int], str]:
        return [int(number) for number in re.findall("[0-9]+", file.name)], file.name

    found: dict[str, list[Part]] = {}
    for file in sorted(folder.glob("*/[!.]*.npy"), key=numbers):
        found.setdefault(file.parent.name, []).append(partial(_mapped, file))
    return found | {file.stem: [partial(_mapped, file)] for file in sorted(folder.glob("[!.]*.npy"))}


def _in_archive(path: Path, specs: Sequence[TensorSpec]) -> dict[str, list[Part]]:
    if not refuse_placeholder(path).startswith(b"PK"):
        raise InputError(f"{path} is not an .npz file.", FORMATS)
    with _reading(path), np.load(path) as archive:
        hint = "A folder of .npy files is read a batch at a time."
        require_memory(f"Reading {path}", sum(member.file_size for member in archive.zip.infolist()), hint)
        wanted = {spec.name for spec in specs}
        return {name: [np.asarray(archive[name]).view] if name in wanted else [] for name in archive}


def _mapped(file: Path) -> Array:
    with _reading(file):
        return np.lib.format.open_memmap(file, "r")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {message_of(error)}", "It may be cut off or damaged.") from error
