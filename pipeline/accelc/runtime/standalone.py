"""What an artifact offers where accelc is not installed: its `run.py`, and the `load` of its wheel."""

import argparse
import io
import sys
import warnings
from pathlib import Path

from . import loading
from .arrays import as_inputs, read_named
from .errors import AccelcError, InputError, file_errors
from .files import atomic_write, write_arrays
from .session import Session, run_all
from .tensors import format_shape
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
        arrays = read_named(inputs, [spec.name for spec in session.inputs])
        outputs = run_all(session, as_inputs(inputs, arrays, session.inputs))
    with atomic_write(out) as partial:
        write_arrays(partial, outputs)
    written = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in outputs.items())
    print(f"{session.engine} on {session.target} ({session.device}) wrote {written} to {out}")
