"""A TensorFlow computation, with named tensors in and out."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from accelc.runtime.tensors import Array, Arrays
from accelc.sources.code_hash import CodeHash
from accelc.sources.framework import Conversion, FrameworkModel, ModuleCall, Run, model_errors
from accelc.sources.layouts import Input, Layout
from accelc.sources.samples import plain_inputs
from accelc.sources.tensorflow.converting import convert_function, frozen

Outputs = Callable[[Mapping[str, Any]], dict[str, Any]]


class TensorFlowModel(FrameworkModel):
    framework = "TensorFlow"
    version = tf.__version__

    def __init__(self, outputs: Outputs, inputs: tuple[Input, ...], identity: object) -> None:
        """`identity` stands for the model's code in its fingerprint."""
        self.outputs, self.inputs, self._identity = outputs, inputs, identity
        self._compiled = tf.function(outputs)

    def fingerprint(self) -> str:
        layout = Layout(self.inputs)
        with model_errors(f"The model itself fails on {layout}"):
            traced = self._compiled.get_concrete_function(tf.nest.map_structure(tf.constant, plain_inputs(layout)))
        digest = CodeHash()
        digest.add((self._identity, [variable.numpy() for variable in traced.variables]))
        return digest.hexdigest()

    def convert(self, layout: Layout, example: Arrays) -> Conversion:
        return convert_function(lambda tensors, _: self.outputs(tensors), layout, {}, _scope)

    @contextmanager
    def running(self) -> Iterator[Run]:
        with tf.device("/CPU:0"):
            yield self._run

    def trace(self, feeds: Arrays) -> list[ModuleCall]:
        """A name scope counts as a module, whose result is that of its last operator."""
        given = [tf.constant(feeds[item.name]) for item in self.inputs]
        names = [item.name for item in self.inputs]
        traced = tf.function(lambda *tensors: self.outputs(dict(zip(names, tensors, strict=True))))
        function = frozen(traced.get_concrete_function(*given))
        results = {
            _scope(operator.name): operator.outputs[0] for operator in function.graph.get_operations()
            if operator.inputs and operator.outputs and operator.outputs[0].dtype.is_floating
            and operator.type != "Identity"
        }  # fmt: skip
        arrays = function.prune(function.inputs, list(results.values()))(*given)
        return [ModuleCall(scope, [], [array.numpy()]) for scope, array in zip(results, arrays, strict=True)]

    def _run(self, feeds: Arrays) -> dict[str, Array]:
        return {name: np.asarray(tensor) for name, tensor in self._compiled(dict(feeds)).items()}


def _scope(node_name: str) -> str:
    """Without the calls that wrap a saved function. An operator outside any scope stands for itself."""
    *scopes, operator = [part for part in node_name.split("/") if "PartitionedCall" not in part] or [""]
    return "/".join(scopes) or re.sub(r"__\d+$|:\d+$", "", operator)  # tf2onnx numbers the nodes that it adds
