"""Saves what a bench times, for another build of TensorFlow."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from accelc.runtime.errors import engine_errors
from accelc.runtime.tensors import Arrays
from accelc.sources.saved import Saved

Function = Callable[[Mapping[str, Any]], dict[str, Any]]


def save(call: Function, feeds: Arrays, layers: Iterable[Any], xla: bool, steady: Function | None = None) -> Saved:
    """`layers` are those of a Keras model, whose tables are saved too. For `xla`, loops are traced in another form."""
    specs, root = [tf.TensorSpec(array.shape, array.dtype) for array in feeds.values()], tf.Module()
    names: dict[Function, tuple[str, ...]] = {}

    def traced(function: Function, xla: bool = False) -> Any:
        def flat(*tensors: Any) -> list[Any]:
            outputs = function(dict(zip(feeds, tensors, strict=True)))
            names[function] = tuple(outputs)
            return list(outputs.values())

        return tf.function(flat, jit_compile=xla).get_concrete_function(*specs)

    with engine_errors("TensorFlow cannot save the model"), tempfile.TemporaryDirectory(prefix="accelc-") as folder:
        root.call, loss = traced(call, xla), None
        root.state = list(root.call.variables)
        root.tables = [layer.lookup_table for layer in layers if hasattr(layer, "lookup_table")]
        if steady:
            root.steady = traced(steady)
            loss = float(root.steady(*map(tf.constant, feeds.values()))[0])
        tf.saved_model.save(root, folder, {}, tf.saved_model.SaveOptions(experimental_custom_gradients=False))
        _without_devices(Path(folder, "saved_model.pb"))
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    return Saved(files, tuple(feeds.values()), names[call], loss)


def _without_devices(path: Path) -> None:
    """A trace has the CPU written wherever an operator was to lie beside a variable."""
    model = SavedModel.FromString(path.read_bytes())
    for function in model.meta_graphs[0].graph_def.library.function:
        for node in function.node_def:
            node.ClearField("device")
    path.write_bytes(model.SerializeToString())
