"""A TensorFlow computation or a Keras model, with named tensors in and out."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from accelc.runtime.errors import InputError
from accelc.runtime.noise import NOISE
from accelc.runtime.tensors import Array, Arrays
from accelc.sources.code_hash import CodeHash, is_users
from accelc.sources.examples import arrays_in, to_numpy
from accelc.sources.framework import Conversion, FrameworkModel, ModuleCall, Run, model_errors
from accelc.sources.layouts import BATCH, Layout, ModelInput, declared_inputs, with_examples
from accelc.sources.samples import plain_inputs
from accelc.sources.saved import Saved
from accelc.sources.state import Snapshot, lasting_changes
from accelc.sources.tensorflow import descriptions
from accelc.sources.tensorflow.exporter import convert_function, frozen
from accelc.sources.tensorflow.layers import as_whole_operators, wrapped
from accelc.sources.tensorflow.noise import drawing_from, seeded_by_turn, without_seed_generators
from accelc.sources.tensorflow.saving import save
from accelc.sources.tensorflow.state import VariableSnapshot

Outputs = Callable[[Mapping[str, Any]], dict[str, Any]]
Forward = Callable[[Mapping[str, Any], bool], dict[str, Any]]
"""From inputs by name, and whether to train, to outputs by name."""

# Object addresses, and the shapes that a layer happened to be built for.
_INCIDENTAL = ("shared_object_id", "build_config", "compile_config")


class TensorFlowModel(FrameworkModel):
    framework = "TensorFlow"
    version = tf.__version__

    def __init__(self, outputs: Outputs, inputs: tuple[ModelInput, ...], identity: object) -> None:
        """`identity` stands for the model's code in its fingerprint."""
        self.outputs, self.inputs, self._identity = outputs, inputs, identity
        self._compiled = tf.function(outputs)
        self._variables: dict[int, Any] = {}
        self._layers: dict[str, Any] = {}

    def fingerprint(self) -> str:
        layout = Layout(self.inputs)
        with model_errors(f"The model itself fails on {layout}"):
            traced = self._compiled.get_concrete_function(tf.nest.map_structure(tf.constant, plain_inputs(layout)))
        digest = CodeHash()
        digest.add((self._identity, [variable.numpy() for variable in traced.variables]))
        return digest.hexdigest()

    def convert(self, layout: Layout, example: Arrays) -> Conversion:
        with seeded_by_turn():
            return convert_function(lambda tensors, _: self.outputs(tensors), layout, {}, scope_of)

    @contextmanager
    def running(self) -> Iterator[Run]:
        with self._watching() as (_, run):
            yield run

    @contextmanager
    def serving(self) -> Iterator[Run]:
        with self._watching():
            yield partial(_run, self._compiled)

    def saved(self, feeds: Arrays, xla: bool) -> Saved:
        with self._watching():
            return save(self.outputs, feeds, self._layers.values(), xla)

    def changed_by_a_call(self, feeds: Arrays) -> list[str]:
        return lasting_changes(self._watching, feeds)

    def with_pool(self, run: Run) -> Run:
        def pooled(feeds: Arrays) -> dict[str, Array]:
            with drawing_from(feeds[NOISE]):
                return _run(self.outputs, {item.name: tf.constant(feeds[item.name]) for item in self.inputs})

        return pooled

    def trace(self, feeds: Arrays) -> list[ModuleCall]:
        """A name scope counts as a module, whose result is that of its last operator."""
        given = [tf.constant(feeds[item.name]) for item in self.inputs]
        names = [item.name for item in self.inputs]
        traced = tf.function(lambda *tensors: self.outputs(dict(zip(names, tensors, strict=True))))
        function = frozen(traced.get_concrete_function(*given))
        results = {
            scope_of(operator.name): operator.outputs[0] for operator in function.graph.get_operations()
            if operator.inputs and operator.outputs and operator.outputs[0].dtype.is_floating
            and operator.type != "Identity"
        }  # fmt: skip
        arrays = function.prune(function.inputs, list(results.values()))(*given)
        return [ModuleCall(scope, [], [array.numpy()]) for scope, array in zip(results, arrays, strict=True)]

    @contextmanager
    def _watching(self) -> Iterator[tuple[Snapshot, Run]]:
        def run(feeds: Arrays) -> dict[str, Array]:
            function, variables = self._reference(feeds)
            for variable in variables:
                self._variables[id(variable)] = variable
                snapshot.add(variable.name.removesuffix(":0"), variable)
            return _run(function, feeds)

        with tf.device("/CPU:0"), self._snapshot() as snapshot:
            for variable in self._variables.values():
                snapshot.add(variable.name.removesuffix(":0"), variable)
            yield snapshot, run

    def _snapshot(self) -> Snapshot:
        return VariableSnapshot()

    def _reference(self, feeds: Arrays) -> tuple[Outputs, Sequence[Any]]:
        """What gives the right results for these inputs, and the variables that it uses."""
        return self._compiled, self._compiled.get_concrete_function(dict(feeds)).variables


def declared_by(names: Sequence[str], specs: Sequence[Any], example: object) -> tuple[ModelInput, ...]:
    """TensorFlow leaves the batch open in every model, so that alone does not ask for a dynamic export."""
    declared = []
    for name, spec in zip(names, specs, strict=True):
        dtype = tf.as_dtype(spec.dtype)
        if tf.TensorShape(spec.shape).rank is None or not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
            raise InputError(f"Input {name!r} is {dtype.name} {spec.shape}, and must be numbers with known axes.")
        declared.append((name, np.dtype(dtype.as_numpy_dtype), list(spec.shape)))
    inputs = declared_inputs(declared)
    if example is not None:
        inputs = with_examples(inputs, example)
    return tuple(
        replace(item, axes=tuple(
            replace(axis, kind="free") if axis.varies and (example is not None or axis.name == BATCH) else axis
            for axis in item.axes
        ))
        for item in inputs
    )  # fmt: skip


def _run(function: Outputs, feeds: Arrays) -> dict[str, Array]:
    return {name: np.asarray(tensor) for name, tensor in function(dict(feeds)).items()}


def scope_of(node_name: str) -> str:
    """Without the calls that wrap a saved function. An operator outside any scope stands for itself."""
    *scopes, operator = [part for part in node_name.split("/") if "PartitionedCall" not in part] or [""]
    return "/".join(scopes) or re.sub(r"__\d+$|:\d+$", "", operator)  # tf2onnx numbers the nodes that it adds


class KerasModel(TensorFlowModel):
    framework = "Keras"
    version = keras.__version__

    def __init__(self, model: Any, forward: Forward, inputs: tuple[ModelInput, ...]) -> None:
        @without_seed_generators()
        def outputs(tensors: Mapping[str, Any]) -> dict[str, Any]:  # AutoGraph warns of a decorated lambda
            return forward(tensors, False)

        self.model, self.forward = model, forward
        super().__init__(outputs, inputs, None)
        self._layers = {layer.name: layer for layer in model._flatten_layers(include_self=False)}

    def outputs_with(
        self, tensors: Mapping[str, Any], weights: Mapping[str, Any], training: bool = False
    ) -> dict[str, Any]:
        """Computes with `weights` in place of the model's own, and changes none of its state."""
        variables = variables_of(self.model)
        with keras.StatelessScope([(variables[name], weight) for name, weight in weights.items()]):
            return self.forward(tensors, training)

    def fingerprint(self) -> str:
        digest = CodeHash()
        layers = [self.model, *self._layers.values()]
        digest.skip(layers)
        digest.add([(type(layer), _settings(layer)) for layer in layers])
        for name, variable in variables_of(self.model).items():
            digest.add((name, variable.numpy()))
        return digest.hexdigest()

    def convert(self, layout: Layout, example: Arrays) -> Conversion:
        weights = {name: variable.numpy() for name, variable in variables_of(self.model).items()}
        with self._snapshot(), as_whole_operators(self._layers.values()), without_seed_generators(), seeded_by_turn():
            return convert_function(self.outputs_with, layout, weights, self._layer_of)

    @contextmanager
    def running(self) -> Iterator[Run]:
        crop = next((layer for layer in self._layers.values() if isinstance(layer, keras.layers.RandomCrop)), None)
        try:
            with super().running() as run:
                yield run
        except InputError as error:
            if crop is None or not isinstance(error.__cause__, ValueError):
                raise
            hint = (
                f"Keras's RandomCrop crops only in training. If later layers need its size, put "
                f"CenterCrop({crop.height}, {crop.width}) after {crop.name!r}. {error.hint or ''}"
            )
            raise InputError(error.message, hint.strip()) from error

    def trace(self, feeds: Arrays) -> list[ModuleCall]:
        calls = []

        def watched(name: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            if tf.executing_eagerly():
                calls.append(ModuleCall(name, arrays_in(args), arrays_in(result)))
            return result

        with ExitStack() as stack:
            for name, layer in self._layers.items():
                stack.enter_context(wrapped(layer, "call", partial(watched, name)))
            stack.enter_context(self.running())
            self._eagerly(feeds)
        return calls

    def preprocessing(self) -> dict[str, Any]:
        return descriptions.preprocessing(self.model)

    def _snapshot(self) -> Snapshot:
        snapshot = VariableSnapshot()
        for variable in self.model.variables:
            snapshot.add(variable.path, variable.value)
        for layer in self._own_layers():
            snapshot.add(layer.name, layer)
        return snapshot

    def _reference(self, feeds: Arrays) -> tuple[Outputs, Sequence[Any]]:
        """The user's own Python is run at every call, as `model(x)` does. A trace would hide what it changes."""
        return (self._eagerly, ()) if self._own_layers() else super()._reference(feeds)

    def _eagerly(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return self.outputs({name: tf.constant(array) for name, array in feeds.items()})

    def _own_layers(self) -> list[Any]:
        return [layer for layer in (self.model, *self._layers.values()) if is_users(type(layer).__module__)]

    def _layer_of(self, node_name: str) -> str:
        """Keras opens each layer's name scope twice, so TensorFlow adds a number to the one that the nodes are in."""
        for scope in reversed(node_name.split("/")[:-1]):
            for name in (re.sub(r"_\d+$", "", scope), scope):
                if name in self._layers:
                    return name
        return ""


def variables_of(model: Any) -> dict[str, Any]:
    """By path. Keras does not keep those apart, so a repeated one gets a number."""
    variables: dict[str, Any] = {}
    for variable in model.weights:
        variables[f"{variable.path}_{len(variables)}" if variable.path in variables else variable.path] = variable
    return variables


def _settings(layer: Any) -> object:
    own = {key: value for key, value in vars(layer).items() if not key.startswith("_") and key != "history"}
    if isinstance(layer, keras.layers.IntegerLookup):  # what `adapt` learns is in neither its weights nor its config
        own["vocabulary"] = [str(key) for key in layer.get_vocabulary()]
        own["idf_weights"] = to_numpy(layer.idf_weights_const) if layer.output_mode == "tf_idf" else None
    with suppress(NotImplementedError, TypeError, ValueError):  # a layer need not be able to describe itself
        own["config"] = _without_incidentals(layer.get_config())
    return own


def _without_incidentals(config: object) -> object:
    if isinstance(config, dict):
        return {key: _without_incidentals(value) for key, value in config.items() if key not in _INCIDENTAL}
    return [_without_incidentals(item) for item in config] if isinstance(config, list | tuple) else config
