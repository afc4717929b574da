"""Works out the inputs and outputs of a Keras model, a tf.function or a tf.Module."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from accelc.runtime.errors import InputError
from accelc.sources.examples import (
    ExampleCall,
    example_from_options,
    map_tensors,
    named_outputs,
    named_tensors,
    to_numpy,
)
from accelc.sources.files import FileKind
from accelc.sources.framework import FrameworkModel, model_errors
from accelc.sources.layouts import inputs_like
from accelc.sources.options import SourceOptions
from accelc.sources.tensorflow.files import load_keras_weights, read_keras_model, read_saved_model
from accelc.sources.tensorflow.frozen import FrozenGraph
from accelc.sources.tensorflow.lite import LiteModel
from accelc.sources.tensorflow.model import KerasModel, TensorFlowModel, declared_by


def adapt_tensorflow(model: Any, example: object, options: SourceOptions) -> TensorFlowModel:
    if not isinstance(model, keras.Layer):
        if options.weights:
            raise InputError("--weights is for PyTorch and Keras models.")
        return _adapt_function(model, example, options, _code_of(model))
    if keras.backend.backend() != "tensorflow":
        raise InputError(
            f"This Keras runs on {keras.backend.backend()}, and accelc converts Keras models through TensorFlow.",
            "Save the model as a .keras file, and compile that.",
        )
    is_functional = model.built and getattr(model, "inputs", None)
    adapted = _functional(model, example, options) if is_functional else _subclassed(model, example, options)
    if options.weights:
        load_keras_weights(model, options.weights)
    return adapted


def adapt_file(path: Path, kind: FileKind, part: str | None, example: object, options: SourceOptions) -> FrameworkModel:
    if kind in (FileKind.KERAS, FileKind.HDF5):
        return adapt_tensorflow(read_keras_model(path, kind, options.trust), example, options)
    if options.weights:
        raise InputError(f"--weights is for PyTorch and Keras models, and {path} is neither.")
    if kind is FileKind.TFLITE:
        return LiteModel(path, part, example)
    if kind is FileKind.FROZEN_GRAPH:
        return FrozenGraph(path, part, example, options)
    function, identity = read_saved_model(path, part)
    return _adapt_function(function, example, options, identity)


def _adapt_function(function: Any, example: object, options: SourceOptions, identity: object) -> TensorFlowModel:
    signature = _input_signature(function)
    if signature is None:
        plain = getattr(function, "python_function", function)
        call = _example_call(plain, example, options)
        return TensorFlowModel(
            lambda tensors: named_outputs(call(function, tensors), list(tensors)), inputs_like(call.examples), identity
        )
    args, kwargs = signature
    specs = named_tensors([*args, *kwargs.values()])
    names = [spec.name or f"input_{path}" for path, spec in specs]

    def outputs(tensors: Mapping[str, Any]) -> dict[str, Any]:
        by_path = {path: tensors[name] for (path, _), name in zip(specs, names, strict=True)}
        values = map_tensors([*args, *kwargs.values()], lambda path, _: by_path[path])
        return named_outputs(
            function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))), names
        )

    return TensorFlowModel(outputs, declared_by(names, [spec for _, spec in specs], example), identity)


def _code_of(model: Any) -> object:
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return [(node.op, str(node.attr.get("value", ""))) for node in model.graph.as_graph_def().node]
    return getattr(model, "python_function", model)


def _input_signature(function: Any) -> tuple[Sequence[Any], Mapping[str, Any]] | None:
    if isinstance(function, tf.Module):
        function = function.__call__ if callable(function) else None
        if function is None:
            raise InputError("This tf.Module cannot be called.", "Give the tf.function of it that should be compiled.")
    if getattr(function, "input_signature", None) is not None:
        function = function.get_concrete_function()
    found: tuple[Sequence[Any], Mapping[str, Any]] | None = getattr(function, "structured_input_signature", None)
    return found


def _functional(model: Any, example: object, options: SourceOptions) -> KerasModel:
    structure = model.inputs[0] if isinstance(model, keras.Sequential) and len(model.inputs) == 1 else model.input
    tensors = named_tensors(structure)
    names = [
        path if isinstance(structure, Mapping) else tensor._keras_history.operation.name for path, tensor in tensors
    ]
    layers = [tensor._keras_history.operation for tensor in model.outputs]
    has_names = len({layer.name for layer in layers} - set(names)) == len(layers)

    def forward(given: Mapping[str, Any], training: bool) -> dict[str, Any]:
        by_path = {path: given[name] for (path, _), name in zip(tensors, names, strict=True)}
        result = model(map_tensors(structure, lambda path, _: by_path[path]), training=training)
        if has_names and not isinstance(result, Mapping) and (len(layers) > 1 or _was_named(layers[0])):
            return {layer.name: tensor for layer, tensor in zip(layers, tf.nest.flatten(result), strict=True)}
        return named_outputs(result, names)

    specs = [tensor for _, tensor in tensors]
    is_stateful = any(getattr(layer, "stateful", False) for layer in model._flatten_layers())
    if isinstance(model, keras.Sequential) and not is_stateful and (example is not None or options.batch):
        # One without an Input declares the size of the first batch that it saw, and takes any other too.
        specs = [tf.TensorSpec((None, *spec.shape[1:]), spec.dtype) for spec in specs]
    return KerasModel(model, forward, declared_by(names, specs, example))


def _subclassed(model: Any, example: object, options: SourceOptions) -> KerasModel:
    call = _example_call(model.call, example, options)

    def forward(tensors: Mapping[str, Any], training: bool) -> dict[str, Any]:
        return named_outputs(call(partial(model, training=training), tensors), list(tensors))

    if not model.built:
        with model_errors("The model itself fails on its example inputs"):
            forward({name: tf.constant(array) for name, array in call.examples.items()}, False)
    return KerasModel(model, forward, inputs_like(call.examples))


def _was_named(layer: Any) -> bool:
    return re.sub(r"_\d+$", "", layer.name).replace("_", "") != type(layer).__name__.lower()


def _example_call(function: Any, example: object, options: SourceOptions) -> ExampleCall:
    def single_precision(_: str, x: Any) -> Any:
        """NumPy's default is float64, which Keras casts on the way in."""
        return x.astype(np.float32) if isinstance(x, np.ndarray) and x.dtype == np.float64 else to_numpy(x)

    example = example_from_options(function, options) if example is None else example
    return ExampleCall(function, map_tensors(example, single_precision))
