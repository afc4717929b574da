"""A TensorFlow function as plain data, for a build of TensorFlow that has neither Keras 3 nor the model's code."""

from dataclasses import dataclass

from accelc.runtime.tensors import Array


@dataclass(frozen=True)
class Saved:
    files: dict[str, bytes]
    """Of a SavedModel, whose `call` takes the inputs and gives the outputs, in order."""
    inputs: tuple[Array, ...]
    outputs: tuple[str, ...]
    steady_loss: float | None = None
    """For a training step that draws random numbers, what its `steady` gives: the loss with those fixed."""
