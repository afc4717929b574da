"""Reads a model's inputs from .npz and .npy files, for an artifact's `run.py` and for accelc alike."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from .errors import InputError, message_of
from .tensors import Array, Arrays, Shape, TensorSpec, format_shape


@contextmanager
def read_errors(path: Path, hint: str = "It may be cut off or damaged.") -> Iterator[None]:
    """A damaged header may also claim an array that no memory holds."""
    try:
        yield
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {message_of(error)}", hint) from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error


def map_array(path: Path) -> Array:
    """Maps an .npy file, which checks its header against its size."""
    with read_errors(path):
        return np.lib.format.open_memmap(path, "r")


def array_sizes(path: Path) -> dict[str, int]:
    """The bytes of each array in a file, by name. The one array of an .npy file has the name ""."""
    with read_errors(path), path.open("rb") as stream:
        head = stream.read(6)
        if head == b"\x93NUMPY":
            return {"": path.stat().st_size}
        if not head.startswith(b"PK"):
            raise InputError(f"{path} is not an .npz or .npy file.")
        with zipfile.ZipFile(stream) as archive:
            return {member.filename.removesuffix(".npy"): member.file_size for member in archive.infolist()}


def read_named(path: Path, names: Sequence[str]) -> dict[str, Array]:
    """Those of the named arrays that the file has. Arrays without names of their own are taken in order."""
    held = list(array_sizes(path))
    if held == [""]:
        return {name: np.array(map_array(path)) for name in names[:1]}
    keys = {name: name for name in names if name in held}
    if not keys and (len(held) == len(names) == 1 or all(re.fullmatch(r"arr_\d+", key) for key in held)):
        keys = dict(zip(names, held, strict=False))
    with read_errors(path), np.load(path) as archive:
        return {name: np.asarray(archive[key]) for name, key in keys.items()}


def as_inputs(path: Path, arrays: Arrays, specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """What was read from `path`, in the inputs' types.

    Each array has any number of samples along its input's first axis, or along a further one before that.
    """
    if missing := [spec.name for spec in specs if spec.name not in arrays]:
        hint = "For a model with several inputs, give an .npz file with an array under each input's name."
        if zipfile.is_zipfile(path):
            hint = f"It has: {', '.join(array_sizes(path)) or 'nothing'}."
        raise InputError(f"{path} has no array for input {missing[0]!r}.", hint)
    return {spec.name: _converted(path, _with_rows(path, arrays[spec.name], spec), spec) for spec in specs}


def wrong_shape(path: Path, name: str, expected: Shape, given: Shape, hint: str | None) -> InputError:
    shapes = f"expected {format_shape(expected)}, given {format_shape(given)}"
    return InputError(f"{path}: input {name!r} has the wrong shape: {shapes}.", hint)


def wrong_type(path: Path, spec: TensorSpec, array: Array) -> InputError:
    return InputError(f"{path}: input {spec.name!r} has the wrong type: expected {spec.dtype}, given {array.dtype}.")


def _with_rows(path: Path, array: Array, spec: TensorSpec) -> Array:
    if not spec.shape and not array.ndim:
        return array
    row = spec.shape[1:]
    rows = array[None] if array.ndim == len(row) else array  # one sample, without its batch axis
    if _fits(rows.shape[1:], row):
        return rows
    if spec.shape and _fits(array.shape[1:], spec.shape):  # whole samples, stacked
        return array[:, 0] if array.shape[1] == 1 else array
    is_permuted = sorted(map(str, row)) == sorted(map(str, rows.shape[1:]))
    hint = "The axes are in another order: are the channels first in one and last in the other?"
    raise wrong_shape(path, spec.name, spec.shape, array.shape, hint if is_permuted else None)


def _fits(sizes: tuple[int, ...], shape: Shape) -> bool:
    pairs = zip(shape, sizes, strict=False)
    return len(sizes) == len(shape) and all(isinstance(axis, str) or axis == size for axis, size in pairs)


def _converted(path: Path, array: Array, spec: TensorSpec) -> Array:
    """Floats may be rounded, but integers must keep their values. Only an input of strings takes text."""
    if array.dtype.kind not in "biuf" and not spec.dtype.hasobject:
        raise wrong_type(path, spec, array)
    with np.errstate(all="ignore"):
        converted = np.asarray(array, spec.dtype, order="C")
    if spec.dtype.kind not in "fO" and not np.array_equal(converted, array):
        raise wrong_type(path, spec, array)
    return converted
