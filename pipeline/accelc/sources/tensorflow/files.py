"""Loads .keras files, .h5 files of Keras 2 and 3, and SavedModels."""

from pathlib import Path
from typing import Any

import h5py
import keras
import tensorflow as tf

from accelc.runtime.errors import InputError, did_you_mean
from accelc.sources.file_kinds import Kind, weights_only
from accelc.sources.framework import model_errors
from accelc.sources.options import SourceOptions
from accelc.sources.tensorflow.adapting import adapt_function, adapt_tensorflow
from accelc.sources.tensorflow.keras2 import UntrustedCodeError, is_from_keras2, load_keras2
from accelc.sources.tensorflow.model import TensorFlowModel
from accelc.sources.tensorflow.weights import named_for_keras
from accelc.support.files import File


def load_tensorflow_file(
    path: Path, kind: Kind, signature: str | None, example: object, options: SourceOptions
) -> TensorFlowModel:
    if kind is Kind.SAVED_MODEL:
        return _saved_model(path, signature, example, options)
    hint = (
        "If it has layers of your own, write a function that loads it, and compile that as file.py:name. "
        "Or save it as a SavedModel with the Keras that made it."
    )
    with model_errors(f"{path} cannot be loaded", hint):
        try:
            model = _hdf5(path, options.trust) if kind is Kind.HDF5 else _keras3(path, ".keras", options.trust)
        except UntrustedCodeError as error:
            raise InputError(
                f"{path} has a Lambda layer, whose Python code would run on this machine.",
                "If you trust its author, pass --trust.",
            ) from error
    return adapt_tensorflow(model, example, options)


def _hdf5(path: Path, trust: bool) -> Any:
    try:
        file = h5py.File(path)
    except OSError as error:
        raise InputError(f"{path} is an HDF5 file that is cut off or damaged.", "Download or copy it again.") from error
    with file:
        if "model_config" not in file.attrs:
            raise weights_only(path)
        if is_from_keras2(file):
            return load_keras2(file, trust)
    return _keras3(path, ".h5", trust)


def _keras3(path: Path, suffix: str, trust: bool) -> Any:
    try:
        with named_for_keras(path, suffix) as renamed:
            return keras.saving.load_model(renamed, compile=False, safe_mode=not trust)
    except (ValueError, TypeError) as error:
        if "safe_mode" in str(error):
            raise UntrustedCodeError from error
        raise


def _saved_model(path: Path, signature: str | None, example: object, options: SourceOptions) -> TensorFlowModel:
    if options.weights:
        raise InputError(f"--weights is for PyTorch and Keras models, and {path} is a SavedModel.")
    with model_errors(f"{path} cannot be loaded"):
        loaded = tf.saved_model.load(str(path))
    names = sorted(loaded.signatures)
    if not names:
        raise InputError(f"{path} has no signature.", "Save it with `signatures=`, or with Keras's `model.export`.")
    chosen = signature or (names[0] if len(names) == 1 else "serving_default")
    if chosen not in names:
        problem = f"has no signature {chosen!r}" if signature else "has several signatures"
        raise InputError(f"{path} {problem}.", f"Name one as {path}:{names[0]}. {did_you_mean(signature or '', names)}")
    identity = (chosen, [File.at(file).sha256 for file in sorted(path.glob("saved_model.pb*"))])
    function = loaded.signatures[chosen]
    function.owner = loaded  # which holds the variables, and so must live as long
    return adapt_function(function, example, options, identity)
