"""Reads .keras files, .h5 files of Keras 2 and 3, SavedModels, and the weights of Keras models."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import keras
import safetensors.numpy
import tensorflow as tf

from accelc.runtime.errors import InputError, did_you_mean
from accelc.runtime.inputs.files import FETCH_AGAIN, refuse_placeholder
from accelc.sources.files import FileKind, is_safetensors, mismatches, needs_trust, refuse_mismatches, weights_only
from accelc.sources.framework import model_errors
from accelc.sources.tensorflow.keras2 import UntrustedCodeError, is_from_keras2, load_keras2
from accelc.sources.tensorflow.model import variables_of
from accelc.support.files import File


def read_keras_model(path: Path, kind: FileKind, trust: bool) -> Any:
    hint = (
        "If it has layers of your own, write a function that loads it, and compile that as file.py:name. "
        "Or save it as a SavedModel with the Keras that made it."
    )
    with model_errors(f"{path} cannot be loaded", hint):
        try:
            return _hdf5(path, trust) if kind is FileKind.HDF5 else _keras3(path, ".keras", trust)
        except UntrustedCodeError as error:
            raise needs_trust(f"{path} has a Lambda layer, whose Python code") from error


def read_saved_model(path: Path, signature: str | None) -> tuple[Any, object]:
    """Gives the signature's function, and what stands for its code in a fingerprint."""
    with model_errors(f"{path} cannot be loaded"):
        loaded = tf.saved_model.load(str(path))
    names = sorted(loaded.signatures)
    if not names:
        raise InputError(f"{path} has no signature.", "Save it with `signatures=`, or with Keras's `model.export`.")
    chosen = choose_signature(path, names, signature)
    function = loaded.signatures[chosen]
    function.owner = loaded  # which holds the variables, and so must live as long
    return function, (chosen, [File.at(file).sha256 for file in sorted(path.glob("saved_model.pb*"))])


def choose_signature(path: Path, names: list[str], signature: str | None) -> str:
    chosen = signature or (names[0] if len(names) == 1 else "serving_default")
    if chosen not in names:
        problem = f"has no signature {chosen!r}" if signature else "has several signatures"
        hint = f"Name one as {path}:{names[0]}. {did_you_mean(signature or '', names)}" if names else None
        raise InputError(f"{path} {problem}.", hint)
    return chosen


def _hdf5(path: Path, trust: bool) -> Any:
    try:
        file = h5py.File(path)
    except OSError as error:
        raise InputError(f"{path} is an HDF5 file that is cut off or damaged.", FETCH_AGAIN) from error
    with file:
        if "model_config" not in file.attrs:
            raise weights_only(path)
        if is_from_keras2(file):
            return load_keras2(file, trust)
    return _keras3(path, ".h5", trust)


def _keras3(path: Path, suffix: str, trust: bool) -> Any:
    try:
        with _named_for_keras(path, suffix) as renamed:
            return keras.saving.load_model(renamed, compile=False, safe_mode=not trust)
    except (ValueError, TypeError) as error:
        if "safe_mode" in str(error):
            raise UntrustedCodeError from error
        raise


def load_keras_weights(model: Any, path: Path) -> None:
    """Takes Keras's own files, and safetensors with each variable under its path."""
    head = refuse_placeholder(path)
    with model_errors(f"The weights in {path} cannot be loaded into the model"):
        if is_safetensors(head):
            variables, arrays = variables_of(model), safetensors.numpy.load_file(path)
            shapes = [{key: tuple(item.shape) for key, item in side.items()} for side in (variables, arrays)]
            refuse_mismatches(path, mismatches(*shapes))
            for name, variable in variables.items():
                variable.assign(arrays[name])
            return
        suffix = ".keras"
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                suffix = ".h5" if "layer_names" in file.attrs or "model_weights" in file else ".weights.h5"
        with _named_for_keras(path, suffix) as renamed:
            model.load_weights(renamed)


@contextmanager
def _named_for_keras(path: Path, suffix: str) -> Iterator[str]:
    """Keras tells its formats apart by their extensions."""
    if path.is_dir() or (path.name.endswith(suffix) and path.name.endswith(".weights.h5") == (suffix == ".weights.h5")):
        yield str(path)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield shutil.copyfile(path, str(Path(folder) / f"model{suffix}"))
