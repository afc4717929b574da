"""Training data, read a batch at a time from arrays, a table or folders of images."""

import hashlib
import math
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from accelc.data.classes import class_numbers, classes_among, images_by_class
from accelc.data.columns import COLUMNS, label_columns
from accelc.data.samples import Reader
from accelc.data.tables import TABLE_SUFFIXES, read_table
from accelc.runtime.arrays import map_array, read_named, wrong_shape, wrong_type
from accelc.runtime.errors import InputError
from accelc.runtime.inputs.files import vet_arrays
from accelc.runtime.inputs.folders import count_skipped, files_under
from accelc.runtime.inputs.images import read_images, vet_image
from accelc.runtime.manifest import ModelInfo
from accelc.runtime.tensors import Array, Signature, TensorSpec
from accelc.runtime.training.recipe import LABELS, Training
from accelc.runtime.training.step import out_of_range

_FORMATS = "Give an .npz or .csv file, a folder with an .npy file for each input, or a folder of images for each class."
_ROWS_IN_A_FINGERPRINT = 16
_SCANNED_AT_ONCE = 1 << 22

Part = Callable[[], Array]
"""Gives some rows of an input. A file is mapped anew each time, so that the pages read do not pile up."""


class Dataset(ABC):
    path: Path
    rows: int
    classes: tuple[str, ...] = ()
    """The labels' names, where the data gives them."""
    columns: tuple[str, ...] = ()
    """The names of the table's columns that feed the model, in that order."""
    checksum: int = 0
    """Of what was read in full when the data was opened, the labels among it."""

    @abstractmethod
    def read(self, rows: Array) -> dict[str, Array]:
        """These rows of each input, in its type."""

    def batches(self, parts: Iterable[Array]) -> Iterator[dict[str, Array]]:
        """Reads each while the caller works on the one before."""
        with ThreadPoolExecutor(1) as reader:
            waiting = None
            for rows in parts:
                ready, waiting = waiting, reader.submit(self.read, rows)
                if ready:
                    yield ready.result()
            if waiting:
                yield waiting.result()

    def fingerprint(self) -> str:
        """Tells other data from this, wherever it lies, by its labels and a sample of its rows."""
        sampled = self.read(np.linspace(0, self.rows - 1, _ROWS_IN_A_FINGERPRINT, dtype=np.int64))
        content = b"".join(array.tobytes() for array in sampled.values())
        return f"{self.rows}-{self.checksum}-{hashlib.sha256(content).hexdigest()[:16]}"


def open_data(
    path: Path, specs: Sequence[TensorSpec], training: Training, model: ModelInfo, artifact: Path | None = None,
    trained_on: Dataset | None = None,
) -> Dataset:  # fmt: skip
    """Raises `InputError` for all that can be known to be wrong without reading every sample.

    Held-out data gets the numbers of its classes, and the order of its columns, from that which is `trained_on`.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.", _FORMATS)
    classes, columns = (trained_on.classes, trained_on.columns) if trained_on else ((), ())
    if path.is_dir():
        if any(next(path.glob(pattern), None) for pattern in ("*.npy", "*/*.npy")):
            return _ArrayDataset(path, _in_folder(path, specs), specs, training)
        return _ImageDataset(path, specs, training, model.preprocessing, classes)
    if path.suffix.lower() not in (*TABLE_SUFFIXES, ".txt"):
        return _ArrayDataset(path, _in_archive(path, specs), specs, training)
    inputs = Signature(tuple(spec for spec in specs if spec.name != LABELS), ())
    reader = Reader(inputs, model.preprocessing | ({COLUMNS: columns} if columns else {}), artifact)
    return _from_table(path, reader, specs, training, classes, model.classes)


class _ArrayDataset(Dataset):
    """Its arrays may be larger than memory."""

    def __init__(
        self, path: Path, found: Mapping[str, Sequence[Part]], specs: Sequence[TensorSpec], training: Training
    ) -> None:
        self.path = path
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
            hint = "Labels are the numbers of classes, not one-hot rows." if is_one_hot else None
            raise wrong_shape(self._path, name, ("rows", *self._row), array.shape, hint)
        if array.dtype.kind not in "biuf":
            raise wrong_type(self._path, self.spec, array)
        return len(array)


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _in_folder(folder: Path, specs: Sequence[TensorSpec]) -> dict[str, list[Part]]:
    """It has `NAME.npy` or `NAME/*.npy` for each input."""

    def numbers(file: Path) -> tuple[list[int], str]:
        return [int(number) for number in re.findall("[0-9]+", file.name)], file.name

    found: dict[str, list[Path]] = {}
    for file in sorted(folder.glob("*/[!.]*.npy"), key=numbers):
        found.setdefault(file.parent.name, []).append(file)
    found |= {file.stem: [file] for file in sorted(folder.glob("[!.]*.npy"))}
    if all(spec.name in found for spec in specs):
        count_skipped(folder, files_under(folder), (file for spec in specs for file in found[spec.name]), "its inputs")
    return {name: [partial(map_array, file) for file in files] for name, files in found.items()}


def _in_archive(path: Path, specs: Sequence[TensorSpec]) -> dict[str, list[Part]]:
    names = vet_arrays(path, _FORMATS, "A folder of .npy files is read a batch at a time.")
    if names == [""]:
        raise InputError(f"{path} is not an .npz file.", _FORMATS)
    arrays = read_named(path, [spec.name for spec in specs if spec.name in names])
    return {name: [arrays[name].view] if name in arrays else [] for name in names}


def _from_table(
    path: Path, reader: Reader, specs: Sequence[TensorSpec], training: Training, classes: Sequence[str],
    of_the_model: Sequence[str],
) -> Dataset:  # fmt: skip
    if (spec := next((spec for spec in specs if spec.name == LABELS), None)) is None:
        samples, arrays = reader.read(path), {}
    else:
        table, row = read_table(path), tuple(map(int, spec.shape[1:]))
        columns = label_columns(table, math.prod(row))
        if _most_classes(training) and len(columns) == 1 and not table.has_numbers(columns[0]):
            names = table.words(columns[0])
            classes = classes or classes_among(names, of_the_model)
            _require_room_for(path, classes, training)
            labels = np.array(class_numbers(path, names, classes))
        else:
            labels = table.numbers(columns, spec.dtype)
        samples, arrays = reader.tables(path, [table], columns), {LABELS: labels.reshape(-1, *row)}
    found = {name: [array.view] for name, array in (samples.arrays | arrays).items()}
    dataset = _ArrayDataset(path, found, specs, training)
    dataset.classes, dataset.columns = tuple(classes), samples.columns or ()
    return dataset


def _most_classes(training: Training) -> int | None:
    return 2 if training.recipe.loss == "bce" else known.count if (known := training.classes_of(LABELS)) else None


def _require_room_for(path: Path, classes: Sequence[str], training: Training) -> None:
    if (most := _most_classes(training)) and len(classes) > most:
        raise InputError(f"The labels are out of range: {path} has {len(classes)} classes, and the model has {most}.")


class _ImageDataset(Dataset):
    """A folder with a folder of images for each class. Classes are numbered by name, as in torchvision."""

    def __init__(
        self, path: Path, specs: Sequence[TensorSpec], training: Training, preprocessing: Mapping[str, Any],
        classes: Sequence[str],
    ) -> None:  # fmt: skip
        if not (found := images_by_class(path)):
            raise InputError(f"{path} holds neither .npy files nor folders of images.", _FORMATS)
        by_name = {spec.name: spec for spec in specs}
        if len(specs) != 2 or LABELS not in by_name or math.prod(map(int, by_name[LABELS].shape[1:])) != 1:
            raise InputError(
                f"Each image in {path} has one label, and this model trains on {'; '.join(map(str, specs))}.",
                "Give an .npz file, or a folder of .npy files.",
            )
        self.path, self.classes, self._preprocessing = path, tuple(classes or found), preprocessing
        _require_room_for(path, self.classes, training)
        labels = by_name.pop(LABELS)
        (self._input,) = by_name.values()
        self._files = [file for files in found.values() for file in files]
        self.rows = len(self._files)
        numbers = np.repeat(class_numbers(path, list(found), self.classes), [*map(len, found.values())])
        self._labels = numbers.astype(labels.dtype).reshape(-1, *map(int, labels.shape[1:]))
        self.checksum = zlib.crc32(self._labels.data)
        self.read(np.array([0]))  # refuses a model that takes no images
        for file in self._files:
            vet_image(file)

    def read(self, rows: Array) -> dict[str, Array]:
        images = read_images([self._files[row] for row in rows], self._input, self._preprocessing)
        return {self._input.name: images, LABELS: self._labels[rows]}
