"""Rebuilds in Keras 3 a model that Keras 2 saved as HDF5.

Keras 3's own loader refuses nested models, attention and TensorFlow's operators, and silently gives `hard_sigmoid`
another slope.
"""

import base64
import inspect
import json
import marshal
from collections.abc import Callable
from functools import reduce
from types import FunctionType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from accelc.runtime.errors import InputError

_MODELS = ("Functional", "Model", "Sequential")
_OPERATORS = ("TFOpLambda", "SlicingOpLambda")
# Settings that mean nothing to a layer that has lost them: at any value, or at the one given.
_IDLE = {
    **dict.fromkeys(("batch_input_shape", "dtype", "implementation", "input_length", "trainable"), ...),
    **dict.fromkeys(("kernel_constraint", "kernel_initializer", "kernel_regularizer"), ...),
    **dict.fromkeys(("key_shape", "query_shape", "value_shape"), ...),
    "groups": 1,
    "noise_shape": None,
    "quantization_config": None,
    "softmax_robust_masking": False,
    "time_major": False,
}
# A file may name only functions that compute, and none that touches the system.
_PURE_MODULES = ("__operators__", "compat.v1.nn", "image", "linalg", "math", "nn", "signal")
_PURE_FUNCTIONS = (
    "broadcast_to", "cast", "clip_by_value", "concat", "einsum", "expand_dims", "gather", "identity", "ones_like",
    "pad", "repeat", "reshape", "reverse", "roll", "shape", "split", "squeeze", "stack", "stop_gradient", "tile",
    "transpose", "unstack", "where", "zeros_like",
)  # fmt: skip


class UntrustedCodeError(Exception):
    """The file has Python code of its own."""


def is_from_keras2(file: Any) -> bool:
    return _text(file.attrs.get("keras_version", "")).startswith("2.")


def load_keras2(file: Any, trust: bool) -> Any:
    model = _layer(json.loads(file.attrs["model_config"]), trust)
    saved = {_name(_text(name)): _text(name) for name in _listed(file["model_weights"], "layer_names")}
    for layer in model.layers:
        if variables := [*layer.trainable_weights, *layer.non_trainable_weights]:
            group = file["model_weights"][saved[layer.name]]
            for variable, name in zip(variables, _listed(group, "weight_names"), strict=True):
                variable.assign(_array(group[name], file))
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    return model


@keras.saving.register_keras_serializable("accelc")  # type: ignore[untyped-decorator]
def hard_sigmoid_of_keras2(x: Any) -> Any:
    return tf.clip_by_value(0.2 * x + 0.5, 0.0, 1.0)


class _Operator(keras.layers.Layer):  # type: ignore[misc]
    """A TensorFlow function that was called on a model's tensors."""

    def __init__(self, function: str, arguments: str, name: str) -> None:
        super().__init__(name=name)
        module, _, short = function.rpartition(".")
        if module not in _PURE_MODULES and not (module in ("", "compat.v1") and short in _PURE_FUNCTIONS):
            raise InputError(f"Layer {name!r} calls tf.{function}, which accelc does not run from a Keras 2 file.")
        self.function, self.arguments = function, arguments

    def call(self, tensors: list[Any]) -> Any:
        remaining = iter(tensors)
        (first,), keywords = _resolved(json.loads(self.arguments), lambda _: next(remaining))
        return reduce(getattr, self.function.split("."), tf)(first, **keywords)


def _layer(entry: dict[str, Any], trust: bool) -> Any:
    kind, config = entry["class_name"], dict(entry["config"])
    config["name"] = _name(config["name"])
    if kind == "InputLayer":
        return keras.Input(batch_shape=config["batch_input_shape"], dtype=config["dtype"], name=config["name"])
    if kind in _MODELS:
        layer = _sequential(config, trust) if kind == "Sequential" else _functional(config, trust)
    elif kind == "Lambda":
        layer = keras.layers.Lambda(_lambda(config, trust), arguments=config.get("arguments"), name=config["name"])
    elif kind in vars(keras.layers) and kind != "TFSMLayer":  # which would load a program from any path
        layer = getattr(keras.layers, kind)(**_settings(getattr(keras.layers, kind), config, trust))
    else:
        raise ValueError(f"Keras 3 has no layer {kind!r}")
    if not config.get("trainable", True):  # the order of a nested model's weights depends on it
        layer.trainable = False
    return layer


def _settings(kind: type, config: dict[str, Any], trust: bool) -> dict[str, Any]:
    taken = inspect.signature(kind).parameters
    settings = {}
    for key, value in config.items():
        if key in _IDLE and key not in taken and _IDLE[key] in (..., value):
            continue
        if key in ("layer", "backward_layer", "cell") and value:
            value = _layer(value, trust)
        elif key == "axis" and isinstance(value, list) and len(value) == 1:
            value = value[0]
        elif key.endswith("activation") and value == "hard_sigmoid":
            value = hard_sigmoid_of_keras2
        settings[key] = value
    return settings


def _lambda(config: dict[str, Any], trust: bool) -> Callable[..., Any]:
    if not trust:
        raise UntrustedCodeError
    code, defaults, _ = _resolved(config["function"], tuple)
    names = {"K": tf.keras.backend, "keras": keras, "np": np, "tf": tf}
    return FunctionType(marshal.loads(base64.b64decode(code)), names, argdefs=tuple(defaults or ()))


def _sequential(config: dict[str, Any], trust: bool) -> Any:
    entries = config["layers"]
    layers = [_layer(entry, trust) for entry in entries]
    shape = entries[0]["config"].get("batch_input_shape") or config.get("build_input_shape")
    if entries[0]["class_name"] != "InputLayer" and shape:
        layers.insert(0, keras.Input(batch_shape=shape, name="input"))
    return keras.Sequential(layers, name=config["name"])


def _functional(config: dict[str, Any], trust: bool) -> Any:
    results: dict[tuple[str, int], list[Any]] = {}
    pending = []
    for entry in config["layers"]:
        layer = None if entry["class_name"] in _OPERATORS else _layer(entry, trust)
        if entry["class_name"] == "InputLayer":
            results[entry["name"], 0] = [layer]
        # A model that has inputs of its own counts its making as its first call.
        first = int(isinstance(layer, keras.Model) and layer.built)
        pending += [(entry, layer, number, call) for number, call in enumerate(entry["inbound_nodes"], first)]

    def tensor(reference: list[Any]) -> Any:
        return results[reference[0], reference[1]][reference[2]]

    while pending:  # in the file's order, but for the later calls of a shared layer
        ready = next(item for item in pending if all((r[0], r[1]) in results for r in _references(_arguments(item[3]))))
        pending.remove(ready)
        entry, layer, number, call = ready
        arguments = _arguments(call)
        if layer is None:
            operator = _Operator(entry["config"]["function"], json.dumps(arguments), _name(entry["name"]))
            result = operator([tensor(reference) for reference in _references(arguments)])
        else:
            (first_argument,), keywords = _resolved(arguments, tensor)
            if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional) and isinstance(first_argument, list):
                first_argument, *keywords["initial_state"] = first_argument
            result = layer(first_argument, **keywords)
        results[entry["name"], number] = tf.nest.flatten(result)
    ends = [_resolved(config[key], tensor) for key in ("input_layers", "output_layers")]
    return keras.Model(*map(_single, ends), name=config["name"])


def _arguments(call: list[Any]) -> list[Any]:
    """The first argument, in a list, and the keywords. Keras 2 repeats those after each tensor of the first."""
    parts = [call] if isinstance(call[0], str) else call
    keywords = parts[0][3] if len(parts[0]) > 3 else {}
    return [[_single([part[:3] for part in parts])], keywords]


def _references(arguments: Any) -> list[list[Any]]:
    found: list[list[Any]] = []
    _resolved(arguments, found.append)
    return found


def _resolved(value: Any, tensor: Callable[[list[Any]], Any]) -> Any:
    """A tensor is saved as its layer's name, the number of the call, and its place among the results."""
    if isinstance(value, list):
        if len(value) == 3 and isinstance(value[0], str) and isinstance(value[1], int):
            return value[2] if value[0] == "_CONSTANT_VALUE" else tensor(value)
        return [_resolved(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    items = {key: _resolved(item, tensor) for key, item in value.items()}
    if items.keys() == {"start", "stop", "step"}:
        return slice(items["start"], items["stop"], items["step"])
    if items.get("class_name") == "__tuple__":
        return tuple(items["items"])
    return ... if items.get("class_name") == "__ellipsis__" else items


def _single(items: Any) -> Any:
    return items[0] if isinstance(items, list) and len(items) == 1 else items


def _array(dataset: Any, file: Any) -> Any:
    if dataset.external or dataset.is_virtual or dataset.file != file:
        raise InputError(f"{file.filename} points to another file for its weights, which accelc refuses.")
    return np.asarray(dataset)


def _listed(group: Any, key: str) -> list[Any]:
    """A list that is too long for one attribute is saved in numbered pieces."""
    pieces = [key] if key in group.attrs else [f"{key}{number}" for number in range(len(group.attrs))]
    return [name for piece in pieces for name in group.attrs.get(piece, ())]


def _name(name: str) -> str:
    return name.replace("/", "_")


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
