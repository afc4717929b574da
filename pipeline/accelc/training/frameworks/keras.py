"""A Keras model as it trains, and its steps with Keras's own losses and optimisers."""

import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch

import h5py
import keras
import numpy as np
import tensorflow as tf

from accelc.graph.edits import attribute, nodes_of
from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.tensors import Array, Arrays
from accelc.runtime.training.check import THE_LOSS, TIMING_LR, WATCHED_STEP, Observations, Steps, observe
from accelc.runtime.training.recipe import LABELS, Recipe
from accelc.sources.layouts import Layout
from accelc.sources.samples import plain_inputs
from accelc.sources.saved import Saved
from accelc.sources.tensorflow.exporter import convert_function
from accelc.sources.tensorflow.layers import as_whole_operators, batch_norm_operator, wrapped
from accelc.sources.tensorflow.model import KerasModel, variables_of
from accelc.sources.tensorflow.operators import onnx_operator
from accelc.sources.tensorflow.saving import save
from accelc.training.frameworks.keras_chance import Draw, drawing, repeating, require_drawable
from accelc.training.frameworks.keras_images import augmenting_in_plain_operators
from accelc.training.frameworks.keras_objects import loss_of, mean_of, optimizer_for, own_loss, with_optimizer
from accelc.training.network import PENALTY, Network, OwnLoss, as_for_training
from accelc.training.options import TrainingOptions
from accelc.training.reference import StepPlan, fitted

_FIRST_MARK = 7_000_000

_Optimizers = Sequence[tuple[Recipe, Any, Sequence[str]]]
"""One for each group, with its weights."""


class KerasTraining:
    """Computes without the model's own variables, so that a live model is left as it was."""

    def __init__(self, source: KerasModel) -> None:
        self._source = source
        self.loss: Callable[[Any, Any], Any] | None = None
        self._last_operator = ""
        self._variables = variables_of(source.model)
        self.layers = list(source.model._flatten_layers(include_self=False))
        if bound := [name for name, item in self._variables.items() if item.trainable and item.constraint]:
            raise InputError(f"accelc cannot keep the constraint on {bound[0]!r}.", "--clip bounds every weight.")
        require_drawable(self.layers)
        for layer in (layer for layer in self.layers if isinstance(layer, keras.layers.RNN)):
            if getattr(layer.cell, "dropout", 0) or getattr(layer.cell, "recurrent_dropout", 0):
                raise InputError(f"accelc cannot train the dropout inside {layer.name!r}.", "Put a Dropout before it.")

    def completed(self, options: TrainingOptions) -> TrainingOptions:
        model = self._source.model
        if options.has_own_optimizer:
            is_named = isinstance(options.optimizer, str)
            options = replace(options, loss=options.loss or loss_of(model)) if is_named else options
            optimizer = getattr(model, "optimizer", None) if is_named else options.optimizer
            return with_optimizer(options, optimizer, self._variables)
        if getattr(model, "optimizer", None) and not (options.optimizer and options.loss):
            message = (
                "The optimiser and loss that the model was compiled with are not used. --optimizer model uses them."
            )
            warnings.warn(message, AccelcWarning, 2)
        return options

    def own_loss(self, loss: Callable[..., Any], shape: tuple[int, ...]) -> OwnLoss:
        has_logits = self._last_operator in ("Softmax", "Sigmoid")
        self.loss = lambda output, labels: mean_of(
            loss, output, labels, getattr(output, "_keras_logits", None) if has_logits else None
        )
        return own_loss(loss, shape, has_logits)

    def takes_gradients(self, layout: Layout) -> bool:
        with patch.object(tf.GradientTape, "gradient") as gradient, suppress(Exception):
            self.outputs({name: tf.constant(array) for name, array in plain_inputs(layout).items()}, {})
        return gradient.called

    def network(self, layout: Layout, example: Arrays) -> Network:
        names = {id(variable): name for name, variable in self._variables.items()}
        weights = {name: np.array(variable.numpy()) for name, variable in self._variables.items()}
        momenta: dict[str, float] = {}

        def batch_norm(
            layer: Any, plain: Callable[..., Any], inputs: Any, training: Any = None, mask: Any = None
        ) -> Any:
            if not (training and layer.trainable):
                return plain(inputs, training=training, mask=mask)
            momenta[names[id(layer.moving_mean)]] = 1 - layer.momentum
            return batch_norm_operator(layer, inputs)  # which `momenta` has train

        def outputs(tensors: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
            numbers, first = count(), next(iter(tensors.values()))

            def draw(like: Any) -> Any:
                seed = float(next(numbers))
                return onnx_operator("RandomUniformLike", [like], [like.shape], after=first, seed=seed)[0]

            with drawing(self.layers, draw):
                return self.outputs(tensors, given)[0]

        with as_whole_operators(self.layers), augmenting_in_plain_operators(self.layers), ExitStack() as stack:
            for layer in self.layers:
                if type(layer) is keras.layers.BatchNormalization:
                    stack.enter_context(wrapped(layer, "call", partial(batch_norm, layer)))
            conversion = convert_function(outputs, layout, weights, lambda _: "")
        parameters = tuple(names[id(variable)] for variable in self._source.model.trainable_weights)
        model = as_for_training(conversion.model, conversion.parameters)
        self._last_operator = last.op_type if (last := model.graph.outputs[0].producer()) else ""
        return Network(model, weights, parameters, momenta, keras_datasets=self._datasets())

    def reference(self, network: Network, plan: StepPlan) -> "KerasReference":
        turns = [int(attribute(node, "seed")) for node in nodes_of(network.model, "RandomUniformLike")]
        return KerasReference(self, plan, turns)

    def outputs(self, tensors: Mapping[str, Any], weights: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The outputs in training mode, and the weights as that leaves them."""
        state = [(self._variables[name], tf.convert_to_tensor(weight)) for name, weight in weights.items()]
        with keras.StatelessScope(state, collect_losses=True) as scope:
            outputs = self._source.forward(tensors, True)
            if penalties := self._source.model.losses:
                outputs[PENALTY] = tf.add_n([tf.reduce_sum(penalty) for penalty in penalties])
        return outputs, {name: scope.get_current_value(self._variables[name]) for name in weights}

    def _datasets(self) -> dict[str, str]:
        """Keras does not say where it puts each weight in a file, so one is saved with marks in their place."""
        marks = {_FIRST_MARK + number: name for number, name in enumerate(self._variables)}
        marked = [(item, tf.fill(item.shape, mark)) for mark, item in zip(marks, self._variables.values(), strict=True)]
        found = {}

        def note(path: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset) and item.size and (name := marks.get(item[(0,) * item.ndim])):
                found[path] = name

        with tempfile.TemporaryDirectory(prefix="accelc-") as folder:
            scope = keras.StatelessScope([(item, tf.cast(value, item.dtype)) for item, value in marked])
            with scope, patch.dict(vars(self._source.model), optimizer=None):  # saving would have that make variables
                self._source.model.save_weights(path := f"{folder}/marked.weights.h5")
            with h5py.File(path) as file:
                file.visititems(note)
        return found if set(found.values()) == set(self._variables) else {}


class KerasReference:
    def __init__(self, model: KerasTraining, plan: StepPlan, turns: Sequence[int]) -> None:
        """`turns` says, for each random tensor of the graph, when the model draws it."""
        self._model, self._plan, self._turns, self._training = model, plan, turns, plan.training

    def follow(self, weights: Arrays, steps: Steps) -> Observations:
        training, losses, after = self._training, [], {}
        variables, optimizers = self._start(weights)
        for number, (batch, lr) in enumerate(steps, 1):
            for part, optimizer, _ in optimizers:
                optimizer.learning_rate = lr * (part.lr / training.recipe.lr)
            with drawing(self._model.layers, self._given_noise(number)):
                loss, found = self._step(variables, optimizers, {name: tf.constant(batch[name]) for name in batch})
            losses.append(float(loss))
            if number == 1:
                gradients = {name: found[name].numpy() for name in training.trained}
                self._plan.require_unreached({name: found[name].numpy() for name in self._plan.unreached})
            if number == WATCHED_STEP:
                after = {name: np.array(variables[name].numpy()) for name in (*training.trained, *training.statistics)}
        return observe(losses, gradients, weights, after)

    def stepping(self, weights: Arrays, batch: Arrays) -> Callable[[], float]:
        """Compiled into one TensorFlow graph, as `fit` has it."""
        variables, optimizers = self._start(weights)
        step = tf.function(lambda tensors: self._step(variables, optimizers, tensors)[0], autograph=False)
        return lambda: float(step(dict(batch)))

    def saved(self, weights: Arrays, batch: Arrays, xla: bool) -> Saved:
        """What `stepping` times."""
        variables, optimizers = self._start(weights)

        def step(tensors: Mapping[str, Any]) -> dict[str, Any]:
            return {THE_LOSS: self._step(variables, optimizers, tensors)[0]}

        def steady(tensors: Mapping[str, Any]) -> dict[str, Any]:
            with drawing(self._model.layers, repeating):
                return {THE_LOSS: self._forward(variables, tensors)[0]}

        return save(step, batch, self._model.layers, xla, steady if self._turns else None)

    def _start(self, weights: Arrays) -> tuple[dict[str, Any], _Optimizers]:
        variables = {name: keras.Variable(array, dtype=array.dtype.name) for name, array in weights.items()}
        optimizers = []
        for part, own in self._training.recipe.parts().values():
            if names := [name for name in self._training.trained if own is None or name in own]:
                optimizers.append((part, optimizer := optimizer_for(part, TIMING_LR), names))
                optimizer.build([variables[name] for name in names])
        return variables, optimizers

    def _step(
        self, variables: Mapping[str, Any], optimizers: _Optimizers, batch: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        training = self._training
        trained = [variables[name] for name in training.trained]
        with tf.GradientTape() as tape:
            loss, after = self._forward(variables, batch)
        free = {name: variables[name] for name in (*training.trained, *self._plan.unreached)}
        found = tape.gradient(loss, list(free.values()), unconnected_gradients=tf.UnconnectedGradients.ZERO)
        gradients = dict(zip(free, map(tf.convert_to_tensor, found), strict=True))
        for _, optimizer, names in optimizers:
            optimizer.apply([gradients[name] for name in names], [variables[name] for name in names])
        for name in training.statistics:
            variables[name].assign(after[name])
        if clip := training.recipe.clip:
            for variable in trained:
                variable.assign(tf.clip_by_value(variable, -clip, clip))
        return loss, gradients

    def _forward(self, variables: Mapping[str, Any], batch: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The loss, and the weights as it leaves them."""
        criterion = self._training.criterion
        inputs = {name: item for name, item in batch.items() if name != LABELS or not criterion.labels}
        outputs, after = self._model.outputs(inputs, variables)
        return self._loss(outputs[criterion.output], batch.get(LABELS)) + outputs.get(PENALTY, 0.0), after

    def _loss(self, output: Any, labels: Any) -> Any:
        kind, from_logits = self._training.recipe.loss, not self._training.criterion.probabilities
        if kind == "model":
            return tf.reshape(output, ())
        if self._model.loss:
            return self._model.loss(output, labels)
        if kind == "cross-entropy":
            recipe, labels = self._training.recipe, tf.reshape(labels, output.shape[:-1])
            shares = tf.gather(tf.constant(recipe.class_weights, tf.float32), labels) if recipe.class_weights else None
            if recipe.label_smoothing:
                chosen = tf.one_hot(labels, output.shape[-1])
                return keras.losses.CategoricalCrossentropy(from_logits, recipe.label_smoothing)(chosen, output, shares)
            return keras.losses.SparseCategoricalCrossentropy(from_logits)(labels, output, shares)
        loss = keras.losses.MeanSquaredError() if kind == "mse" else keras.losses.BinaryCrossentropy(from_logits)
        return loss(tf.reshape(labels, output.shape), output)

    def _given_noise(self, step: int) -> Draw:
        noise: dict[int, Array] = dict(zip(self._turns, self._plan.noise(step), strict=True))
        turns = count()
        # What the graph does not draw reaches no output.
        return lambda like: tf.constant(fitted(noise.get(next(turns), np.zeros(1, np.float32)), tuple(like.shape)))
