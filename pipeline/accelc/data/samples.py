"""Reads real samples: .npz and .npy files, ONNX test-data folders, and images."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from accelc.data.files import vet_arrays
from accelc.data.images import IMAGE_SUFFIXES, read_images
from accelc.runtime.arrays import as_inputs, read_errors, read_named
from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array, TensorSpec

_FORMATS = "Give an .npz or .npy file, a folder of ONNX test data, an image, or a folder of images."


def read_inputs(path: Path, inputs: Sequence[TensorSpec], preprocessing: Mapping[str, Any]) -> dict[str, Array]:
    """Every row, in the inputs' types. Samples run along the first axis, which an input without axes gains."""
    if images := image_files(path):
        if len(inputs) != 1:
            raise InputError(f"Images feed a model with one input, and this has {len(inputs)}.", "Give an .npz file.")
        return {inputs[0].name: read_images(images, inputs[0], preprocessing)}
    arrays = as_inputs(path, read_arrays(path, [spec.name for spec in inputs]), inputs)
    if empty := [name for name, rows in arrays.items() if rows.shape[:1] == (0,)]:
        raise InputError(f"{path} has no samples for input {empty[0]!r}.")
    return {name: np.atleast_1d(rows) for name, rows in arrays.items()}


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
    with read_errors(path, _FORMATS):
        if path.is_dir():
            return _test_data(path, names)
        vet_arrays(path, _FORMATS)
        return read_named(path, names)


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


def _natural(path: Path) -> list[int | str]:
    """So that 2 comes before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path.as_posix()))]
