"""A trainer's state in one `.npz` file."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UPGRADE, InputError, file_errors, message_of
from ..files import write_arrays, write_output
from ..records import from_json, to_json
from ..tensors import Array, Arrays, TensorSpec
from .scaling import LossScale

_HEADER = "checkpoint"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    optimizer: str
    steps: int
    notes: dict[str, Any]
    format_version: int = _FORMAT_VERSION
    loss_scale: float = LossScale.value


def write_checkpoint(path: Path, checkpoint: Checkpoint, state: Arrays) -> None:
    header = np.array(json.dumps(to_json(checkpoint)))
    with file_errors(), write_output(path) as partial:
        write_arrays(partial, {_HEADER: header, **state})


def read_checkpoint(path: Path, optimizer: str, specs: Mapping[str, TensorSpec]) -> tuple[Checkpoint, dict[str, Array]]:
    """Raises `InputError` unless the file holds exactly the state that `specs` describes."""
    with _opened(path) as (checkpoint, arrays):
        state = {name: arrays[name] for name in arrays if name != _HEADER}
    if checkpoint.optimizer != optimizer:
        raise InputError(
            f"{path} is a checkpoint of {checkpoint.optimizer}, and this artifact trains with {optimizer}."
        )
    wanted = {(name, spec.shape, spec.dtype) for name, spec in specs.items()}
    if odd := wanted ^ {(name, array.shape, array.dtype) for name, array in state.items()}:
        name = min(name for name, *_ in odd)
        raise InputError(f"{path} is a checkpoint of another model or recipe: they differ in {name!r}.")
    return checkpoint, state


def read_notes(path: Path) -> dict[str, Any]:
    with _opened(path) as (checkpoint, _):
        return checkpoint.notes


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Checkpoint, Arrays]]:
    with file_errors(), path.open("rb") as stream:
        try:
            arrays = np.lib.npyio.NpzFile(stream)
            checkpoint = from_json(Checkpoint, json.loads(str(arrays.get(_HEADER, ""))))
            if checkpoint.format_version > _FORMAT_VERSION:
                raise InputError(f"{path} is a checkpoint of a newer accelc.", UPGRADE)
            yield checkpoint, arrays
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is damaged, or is no checkpoint of accelc's: {message_of(error)}") from error
