"""Keras's own optimisers and losses, as parts of a compiled step."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.tensors import TensorSpec
from accelc.runtime.training.recipe import LABELS, Group, Optimizer, Recipe
from accelc.sources.layouts import InputAxis, Layout, ModelInput
from accelc.sources.tensorflow.exporter import convert_function
from accelc.training.network import LOGITS, OUTPUT, OwnLoss, as_for_training
from accelc.training.options import TrainingOptions

_KINDS: dict[Optimizer, Any] = {
    "sgd": keras.optimizers.SGD,
    "rmsprop": keras.optimizers.RMSprop,
    "adam": keras.optimizers.Adam,
    "adamw": keras.optimizers.AdamW,
}
_LACKING = ("amsgrad", "centered", "clipnorm", "clipvalue", "use_ema")
_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")
_USUAL_LOSSES = {"sparse_categorical_crossentropy": "cross-entropy", "binary_crossentropy": "bce"}
"""accelc's own find the logits behind a softmax or a sigmoid, as these do."""


def with_optimizer(options: TrainingOptions, optimizer: Any, variables: Mapping[str, Any]) -> TrainingOptions:
    if optimizer is None:
        raise InputError("--optimizer model needs a Keras model on which compile() has been called.")
    if (kind := next((name for name, each in _KINDS.items() if type(optimizer) is each), None)) is None:
        known = ", ".join(each.__name__ for each in _KINDS.values())
        raise InputError(f"A compiled step cannot take {type(optimizer).__name__}, only Keras's {known}.")
    settings = optimizer.get_config()
    if lacking := next((name for name in _LACKING if settings.get(name)), None):
        raise InputError(f"A compiled step cannot honour the optimiser's {lacking}.")
    if isinstance(settings["learning_rate"], dict):
        problem = f"A compiled step cannot honour the optimiser's {settings['learning_rate']['class_name']}."
        raise InputError(problem, "Give it a number, and then give each step its lr, or use accelc train --schedule.")
    if int(optimizer.iterations):
        warnings.warn("The optimiser has taken steps, and the compiled one starts anew.", AccelcWarning, 2)
    momentum, beta = settings.get("beta_1", settings.get("momentum")), settings.get("beta_2", settings.get("rho", 0))
    numbers = settings["learning_rate"], momentum, settings["weight_decay"] or 0, beta, settings.get("epsilon", 0)
    lr, momentum, decay, beta, epsilon = map(float, numbers)
    decays = {
        name: decay * (not optimizer._is_excluded_from_weight_decay(each))
        for name, each in variables.items()
        if each.trainable
    }
    groups = (
        Group(
            tuple(name for name in decays if decays[name] == own),
            kind,
            lr,
            momentum,
            own,
            beta,
            epsilon,
            settings.get("nesterov", False),
        )
        for own in sorted({*decays.values()}, reverse=True)
    )
    clip_norm = options.clip_norm or settings["global_clipnorm"]
    accumulate = options.accumulate or settings["gradient_accumulation_steps"]
    return replace(options, groups=tuple(groups), clip_norm=clip_norm, accumulate=accumulate)


def optimizer_for(recipe: Recipe, lr: float) -> Any:
    settings: dict[str, Any] = {
        "weight_decay": recipe.weight_decay if recipe.optimizer == "adamw" else recipe.weight_decay or None,
        "global_clipnorm": recipe.clip_norm,
        "gradient_accumulation_steps": recipe.accumulate if recipe.accumulate > 1 else None,
    }
    if recipe.optimizer == "sgd":
        settings |= {"momentum": float(recipe.momentum), "nesterov": recipe.nesterov}
    else:
        settings |= dict(
            zip(
                ("beta_1", "beta_2") if recipe.is_adam else ("momentum", "rho"),
                (recipe.momentum, recipe.memory),
                strict=True,
            )
        )
        settings |= {} if recipe.epsilon is None else {"epsilon": recipe.epsilon}
    return _KINDS[recipe.optimizer](lr, **settings)


def loss_of(model: Any) -> str | Callable[..., Any] | None:
    """The one that it was compiled with."""
    if (given := getattr(model, "loss", None)) is None:
        return None
    if len(losses := keras.tree.flatten(given)) > 1:
        raise InputError("A compiled step has one loss, and this model has one for each output.", "Give --loss.")
    loss: Callable[..., Any] = keras.losses.get(losses[0])
    name = getattr(getattr(loss, "fn", loss), "__name__", "")
    if name not in _USUAL_LOSSES:
        return loss
    settings, usual = (
        (each.get_config() for each in (loss, type(loss)())) if isinstance(loss, keras.losses.Loss) else ({}, {})
    )
    changed = {key for key in settings if settings[key] != usual[key]} - {"from_logits", "name"}
    return loss if changed else _USUAL_LOSSES[name]


def own_loss(loss: Callable[..., Any], shape: tuple[int, ...], has_logits: bool) -> OwnLoss:
    """Its labels are classes if it is a sparse one, and otherwise have the output's shape, as in Keras."""
    is_sparse = any("sparse" in name.lower() for name in _names_of(loss))
    output = TensorSpec(OUTPUT, shape, np.dtype(np.float32))
    labels = TensorSpec(LABELS, shape[:-1], np.dtype(np.int64)) if is_sparse else replace(output, name=LABELS)
    inputs = (
        ModelInput(each.name, each.dtype, tuple(InputAxis(int(size)) for size in each.shape))
        for each in (output, labels, *[replace(output, name=LOGITS)] * has_logits)
    )

    def outputs(given: Mapping[str, Any], _: object) -> dict[str, Any]:
        return {"loss": mean_of(loss, given[OUTPUT], given[LABELS], given.get(LOGITS))}

    model = as_for_training(convert_function(outputs, Layout(tuple(inputs)), {}, lambda _: "").model, ())
    return OwnLoss(model, labels, len(shape) - 1 if is_sparse else None, _ignored_by(loss))


def mean_of(loss: Callable[..., Any], output: Any, labels: Any, logits: Any) -> Any:
    """Keras's cross-entropies read an output's logits if it has any. Otherwise they clip it, which stops gradients."""
    output = tf.identity(output)
    if logits is not None:
        output._keras_logits = logits
    if isinstance(loss, keras.losses.Loss) and loss.reduction in _MEANS and _ignored_by(loss) is None:
        # Its own mean divides by the full size, even in a short batch.
        return tf.reduce_mean(loss.call(tf.cast(labels, loss.dtype), output))
    return tf.reduce_mean(loss(labels, output))


def _ignored_by(loss: Any) -> int | None:
    return loss.get_config().get("ignore_class") if isinstance(loss, keras.losses.Loss) else None


def _names_of(loss: object) -> tuple[str, ...]:
    return type(loss).__name__, getattr(loss, "name", ""), getattr(loss, "__name__", "")
