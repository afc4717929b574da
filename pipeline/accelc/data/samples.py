"""Reads real samples: .npz and .npy files, ONNX test-data folders, and images."""

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from accelc.data.files import refuse_placeholder
from accelc.data.images import IMAGE_SUFFIXES, read_images
from accelc.runtime.errors import InputError, message_of
from accelc.runtime.tensors import Array, TensorSpec, format_shape
from accelc.support.memory import require_memory

_FORMATS = "Give an .npz or .npy file, a folder of ONNX test data, an image, or a folder of images."


def read_inputs(path: Path, inputs: Sequence[TensorSpec], preprocessing: Mapping[str, Any]) -> dict[str, Array]:
    """Every row, in the inputs' types. Samples run along the first axis, which an input without axes gains."""
    if images := image_files(path):
        if len(inputs) != 1:
            raise InputError(f"Images feed a model with one input, and this has {len(inputs)}.", "Give an .npz file.")
        return {inputs[0].name: read_images(images, inputs[0], preprocessing)}
    arrays = read_arrays(path, [spec.name for spec in inputs])
    for spec in inputs:
        if spec.name not in arrays:
            raise InputError(f"{path} has no array for input {spec.name!r}.", _what_it_holds(path))
    return {spec.name: _fitted(arrays[spec.name], spec, path) for spec in inputs}


def image_files(path: Path) -> list[Path]:
    """In the order of the rows that they give. Empty if `path` holds arrays."""
    files = sorted(path.rglob("*"), key=_natural) if path.is_dir() else [path]
    if any(file.name == "input_0.pb" for file in files):
        return []
    return [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES and not file.name.startswith("._")]


def read_arrays(path: Path, names: Sequence[str]) -> dict[str, Array]:
    """Those of the named arrays that the file has. Arrays without names of their own are taken in order."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    try:
        return _test_data(path, names) if path.is_dir() else _numpy_file(path, names)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {message_of(error)}", _FORMATS) from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error


def _numpy_file(path: Path, names: Sequence[str]) -> dict[str, Array]:
    head = refuse_placeholder(path)
    if head.startswith(b"\x93NUMPY"):
        require_memory(f"Reading {path}", path.stat().st_size)
        return {names[0]: np.array(np.load(path, mmap_mode="r"))}  # mapping it checks its header against its size
    if not head.startswith(b"PK"):
        raise InputError(f"{path} holds no arrays that accelc can read.", _FORMATS)
    with np.load(path) as archive:
        require_memory(f"Reading {path}", sum(member.file_size for member in archive.zip.infolist()))
        keys = {name: name for name in names if name in archive}
        if not keys and (len(archive) == len(names) == 1 or all(re.fullmatch(r"arr_\d+", key) for key in archive)):
            keys = dict(zip(names, archive, strict=False))
        try:
            return {name: np.asarray(archive[key]) for name, key in keys.items()}
        except MemoryError as error:
            raise ValueError(f"it claims an array that cannot fit in memory ({error})") from error


def _test_data(folder: Path, names: Sequence[str]) -> dict[str, Array]:
    """One set of `input_N.pb` files, or a folder of such sets."""
    import onnx
    from google.protobuf.message import DecodeError

    sets = sorted((file.parent for file in folder.rglob("input_0.pb")), key=_natural)
    if not sets:
        raise InputError(f"{folder} holds neither images nor ONNX test data.", _FORMATS)
    found: dict[str, list[Array]] = {}
    for file in (file for each in sets for file in sorted(each.glob("input_*.pb"), key=_natural)):
        try:
            tensor = onnx.load_tensor(file)
            array = onnx.numpy_helper.to_array(tensor, str(file.parent))
        except (DecodeError, TypeError, KeyError) as error:
            raise ValueError(f"{file.name} is not an ONNX tensor") from error
        position = int(file.stem.rpartition("_")[2])
        if tensor.name in names or position < len(names):
            found.setdefault(tensor.name if tensor.name in names else names[position], []).append(np.atleast_1d(array))
    return {name: np.concatenate(arrays) for name, arrays in found.items()}


def _what_it_holds(path: Path) -> str:
    if path.is_dir() or not zipfile.is_zipfile(path):
        return "For a model with several inputs, give an .npz file with an array under each input's name."
    with np.load(path) as archive:
        return f"It has: {', '.join(archive) or 'nothing'}."


def _fitted(array: Array, spec: TensorSpec, path: Path) -> Array:
    row = spec.shape[1:]
    rows = array[None] if array.ndim == len(row) else array  # one sample, without its batch axis
    fits = rows.ndim == 1 + len(row)
    if not fits or any(isinstance(axis, int) and axis != size for axis, size in zip(row, rows.shape[1:], strict=True)):
        is_permuted = fits and sorted(map(str, row)) == sorted(map(str, rows.shape[1:]))
        raise InputError(
            f"{path}: input {spec.name!r} has the wrong shape: expected {format_shape(spec.shape)}, "
            f"given {format_shape(array.shape)}.",
            "The axes are in another order: are the channels first in one and last in the other?"
            if is_permuted
            else None,
        )
    if not len(rows):
        raise InputError(f"{path} has no samples for input {spec.name!r}.")
    wrong_type = InputError(
        f"{path}: input {spec.name!r} has the wrong type: expected {spec.dtype}, given {array.dtype}."
    )
    if array.dtype.kind not in "biuf":
        raise wrong_type
    with np.errstate(all="ignore"):
        converted = np.ascontiguousarray(rows, spec.dtype)
    if spec.dtype.kind != "f" and not np.array_equal(converted, rows):
        raise wrong_type
    return converted


def _natural(path: Path) -> list[int | str]:
    """So that 2 comes before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]
