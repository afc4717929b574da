"""What an artifact offers where accelc is not installed: its `run.py`, and the `load` of its wheel."""

import argparse
import io
import sys
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from . import loading
from .errors import AccelcError, InputError, file_errors, message_of
from .files import atomic_write, write_arrays
from .session import Session, run_all
from .tensors import Array, TensorSpec, format_shape
from .training import loading as training
from .training.trainer import Trainer

ALIASES = {"directml": "dml", "hip": "rocm", "cl": "opencl"}


def load(folder: Path, target: str | None = None, precision: str | None = None) -> Session:
    name, index = _split(target)
    return loading.load(folder, name, precision and precision.lower(), device_index=index)


def load_trainer(folder: Path, target: str | None = None, batch: int | None = None) -> Trainer:
    name, index = _split(target)
    return training.load_trainer(folder, name, batch, device_index=index)


def _split(target: str | None) -> tuple[str | None, int | None]:
    name, colon, index = (target or "").lower().partition(":")
    if colon and not index.isdecimal():
        raise InputError(f"The device index in {target!r} is not a whole number.")
    return ALIASES.get(name, name) or None, int(index) if colon else None


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(description="Runs this model on arrays from a file.")
    parser.add_argument("--inputs", type=Path, required=True, help="an .npz file, with samples along the first axis")
    parser.add_argument("-o", "--out", type=Path, required=True, help="an .npz file for the outputs")
    parser.add_argument("-t", "--target", help="exactly this target, such as cpu or dml:1")
    parser.add_argument("--precision", help="exactly this precision")
    asked = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        with file_errors():
            _run(folder, asked.inputs, asked.out, asked.target, asked.precision)
    except AccelcError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    return 0


def _run(folder: Path, inputs: Path, out: Path, target: str | None, precision: str | None) -> None:
    if out.exists() and out.samefile(inputs):
        raise InputError(f"The outputs would overwrite the inputs in {inputs}.", "Choose another file with -o.")
    with load(folder, target, precision) as session:
        outputs = run_all(session, _read_inputs(inputs, session.inputs))
    with atomic_write(out) as partial:
        write_arrays(partial, outputs)
    written = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in outputs.items())
    print(f"{session.engine} on {session.target} ({session.device}) wrote {written} to {out}")


def _read_inputs(path: Path, specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """The one array of a file feeds the one input of a model, whatever their names."""
    try:
        content = np.load(path)
        arrays = {"": content} if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not an .npz file of numbers: {message_of(error)}") from error
    if len(arrays) == len(specs) == 1:
        arrays = {specs[0].name: arrays.popitem()[1]}
    if missing := [spec.name for spec in specs if spec.name not in arrays]:
        raise InputError(f"{path} has no array for input {missing[0]!r}.", f"It has: {', '.join(arrays) or 'nothing'}.")
    return {spec.name: _fitted(arrays[spec.name], spec) for spec in specs}


def _fitted(array: Array, spec: TensorSpec) -> Array:
    """As `accelc run` takes it. What cannot be converted is left for the session to refuse."""
    rows = array[None] if array.ndim == len(spec.shape) - 1 else array
    if rows.dtype.kind not in "biuf":
        return rows.astype(object) if spec.dtype.hasobject else rows
    with np.errstate(all="ignore"):
        converted = rows.astype(spec.dtype, copy=False)
    return converted if spec.dtype.kind == "f" or np.array_equal(converted, rows) else rows
