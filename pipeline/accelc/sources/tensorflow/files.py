"""Loads .keras files, .h5 files of Keras 2 and 3, and SavedModels."""

from pathlib import Path
from typing import Any

import h5py
import keras
import tensorflow as tf

from accelc.files import File
from accelc.runtime.errors import InputError
from accelc.sources.base import SourceOptions
from accelc.sources.framework import model_errors
from accelc.sources.sniffing import Kind, weights_only
from accelc.sources.tensorflow.adapting import adapt_function, adapt_tensorflow
from accelc.sources.tensorflow.model import TensorFlowModel
from accelc.sources.tensorflow.weights import named_for_keras
from accelc.spelling import did_you_mean

# Keras 2 saved these settings, which mean nothing at these values, and Keras 3 refuses them.
_CONVOLUTION_LEFTOVERS = {"groups": 1, "kernel_initializer": ..., "kernel_regularizer": ..., "kernel_constraint": ...}
_LEFTOVERS: dict[str, dict[str, object]] = {
    **dict.fromkeys(("DepthwiseConv1D", "DepthwiseConv2D", "SeparableConv1D", "SeparableConv2D"), _CONVOLUTION_LEFTOVERS),
    **{name: {"groups": 1} for name in ("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose")},
    **{name: {"time_major": False, "implementation": ...} for name in ("GRU", "LSTM", "SimpleRNN")},
    "MultiHeadAttention": dict.fromkeys(("query_shape", "key_shape", "value_shape"), ...),
}  # fmt: skip


def load_tensorflow_file(
    path: Path, kind: Kind, signature: str | None, example: object, options: SourceOptions
) -> TensorFlowModel:
    if kind is Kind.SAVED_MODEL:
        return _saved_model(path, signature, example, options)
    hint = "If it has layers of your own, write a function that loads it, and compile that as file.py:name."
    with model_errors(f"{path} cannot be loaded", hint):
        if kind is Kind.HDF5:
            _require_whole_model(path)
        upgrades = {name: _upgraded(name) for name in _LEFTOVERS} if kind is Kind.HDF5 else None
        try:
            with named_for_keras(path, ".h5" if kind is Kind.HDF5 else ".keras") as renamed:
                model = keras.saving.load_model(renamed, upgrades, compile=False, safe_mode=not options.trust)
        except (ValueError, TypeError) as error:
            if "safe_mode" not in str(error):
                raise
            raise InputError(
                f"{path} has a Lambda layer, whose Python code would run on this machine.",
                "If you trust its author, pass --trust.",
            ) from error
    return adapt_tensorflow(model, example, options)


def _require_whole_model(path: Path) -> None:
    try:
        with h5py.File(path) as file:
            if "model_config" not in file.attrs:
                raise weights_only(path)
    except OSError as error:
        raise InputError(f"{path} is an HDF5 file that is cut off or damaged.", "Download or copy it again.") from error


def _upgraded(name: str) -> type:
    layer, leftovers = getattr(keras.layers, name), _LEFTOVERS[name]

    def from_config(config: dict[str, Any]) -> Any:
        idle = {key for key, value in leftovers.items() if value is ... or config.get(key) == value}
        return layer.from_config({key: value for key, value in config.items() if key not in idle})

    return type(name, (), {"from_config": staticmethod(from_config)})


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
