"""Loads `--weights` into a Keras model."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import safetensors.numpy

from accelc.data.files import refuse_placeholder
from accelc.sources.file_kinds import is_safetensors
from accelc.sources.framework import model_errors
from accelc.sources.mismatches import misfit_error, mismatches
from accelc.sources.tensorflow.keras_model import variables_of


def load_keras_weights(model: Any, path: Path) -> None:
    """Takes Keras's own files, and safetensors with each variable under its path."""
    head = refuse_placeholder(path)
    with model_errors(f"The weights in {path} cannot be loaded into the model"):
        if is_safetensors(head):
            variables, arrays = variables_of(model), safetensors.numpy.load_file(path)
            shapes = [{key: tuple(item.shape) for key, item in side.items()} for side in (variables, arrays)]
            if problems := mismatches(*shapes):
                raise misfit_error(path, problems)
            for name, variable in variables.items():
                variable.assign(arrays[name])
            return
        suffix = ".keras"
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                suffix = ".h5" if "layer_names" in file.attrs or "model_weights" in file else ".weights.h5"
        with named_for_keras(path, suffix) as renamed:
            model.load_weights(renamed)


@contextmanager
def named_for_keras(path: Path, suffix: str) -> Iterator[str]:
    """Keras tells its formats apart by their extensions."""
    if path.is_dir() or (path.name.endswith(suffix) and path.name.endswith(".weights.h5") == (suffix == ".weights.h5")):
        yield str(path)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield shutil.copyfile(path, str(Path(folder) / f"model{suffix}"))
