"""A saved function on a device, in a vendor's build of TensorFlow. That may be as old as 2.10, in Python 3.10."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from accelc.runtime.compare import compare
from accelc.runtime.errors import CheckError, UnavailableError, engine_errors
from accelc.runtime.tensors import Arrays
from accelc.runtime.training.check import THE_LOSS
from accelc.sources.saved import Saved
from accelc.support.timing import time_calls
from accelc.training.frameworks.traced import TOLERANCE, require_loss

_PLUGIN = "tensorflow-directml-plugin"
_PACKAGES = {"directml": (_PLUGIN,), "rocm": ("tensorflow-rocm",)}
_NO_ARITHMETIC = ("Const", "Identity", "IdentityN", "NoOp", "ReadVariableOp", "Shape", "Reshape")


class OnDevice:
    def __init__(self, provider: str, names: list[str], index: int, xla: bool) -> None:
        if index >= len(names):  # TensorFlow would compute on the CPU in its place
            raise UnavailableError(f"TensorFlow {tf.__version__} finds no {provider} device {index}.")
        self._device, self._name = f"/device:{'CPU' if provider == 'cpu' else 'GPU'}:{index}", names[index]
        self._packages, self._xla = _PACKAGES.get(provider, ()), xla

    def describe(self) -> tuple[str, dict[str, str]]:
        own = {package: version for package in self._packages if (version := _version(package))}
        return self._name, {"tensorflow": tf.__version__} | own

    def load(self, saved: Saved, expected: Arrays, tolerance: float, unordered: bool) -> dict[str, int]:
        """Checks the function here, and counts the operators that TensorFlow has put on the CPU."""
        with engine_errors("TensorFlow failed"), tf.device(self._device):
            self._loaded = _loaded(saved)
            steady = saved.steady_loss is not None and self._calling(self._loaded.steady, saved)()[0].item()
            self._call = self._calling(self._loaded.call, saved)
            try:
                with context.collect_graphs():
                    results = self._call()
                    placed = context.export_run_metadata()
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
                if not self._xla:
                    raise
                raise UnavailableError(f"XLA cannot compile it: {_first_line(error.message)}") from error
        outputs = dict(zip(saved.outputs, results, strict=True))
        if saved.outputs != (THE_LOSS,):
            if problem := compare([outputs], [expected], max(tolerance, TOLERANCE), unordered).problem:
                raise CheckError(f"Wrong result: {problem}.")
        elif saved.steady_loss is not None and math.isfinite(results[0]):
            require_loss(steady, saved.steady_loss)
        else:
            require_loss(results[0].item(), expected[THE_LOSS].item())
        return self._elsewhere(placed)

    def time(self, calls: int) -> list[float]:
        with engine_errors("TensorFlow failed"), tf.device(self._device):
            return time_calls(self._call, calls)

    def _calling(self, function: Any, saved: Saved) -> Callable[[], list[Any]]:
        compiled = tf.function(lambda *tensors: function(*tensors), autograph=False, jit_compile=self._xla)

        def call() -> list[Any]:
            self._results = compiled(*saved.inputs)
            return [tensor.numpy() for tensor in self._results]

        return call

    def _elsewhere(self, placed: Any) -> dict[str, int]:
        """TensorFlow moves what a device has no kernel for to the CPU, and says nothing."""
        here, elsewhere = Counter[str](), Counter[str]()
        for graph in (graph for function in placed.function_graphs for graph in function.partition_graphs):
            for node in graph.node:
                if node.op not in _NO_ARITHMETIC and not node.op.startswith(("_Arg", "_Retval", "_Send", "_Recv")):
                    (here if node.device.endswith(self._device) else elsewhere)[node.op] += 1
        # XLA compiles the whole for one device.
        if not (self._results[0].device.endswith(self._device) if self._xla else here):
            raise UnavailableError(f"TensorFlow ran none of the model on {self._name}.")
        return {} if self._xla else dict(elsewhere)


def start_devices(provider: str) -> list[str]:
    """Gives their names."""
    if provider == "cpu":
        return ["CPU"]
    builds = {"directml": bool(_version(_PLUGIN)), "rocm": tf.test.is_built_with_rocm()}
    if not builds.get(provider, tf.test.is_built_with_cuda()):
        hint = f"Run: accelc setup tensorflow-{provider}" if provider in builds else "Install a build of it that is."
        raise UnavailableError(f"TensorFlow {tf.__version__} is not built for {provider}.", hint)
    gpus = tf.config.list_physical_devices("GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)  # or it takes all, and leaves none for the other rows
    tf.config.experimental.enable_tensor_float_32_execution(False)
    tf.config.list_logical_devices()
    return [tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus]


def _loaded(saved: Saved) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in saved.files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        return tf.saved_model.load(folder)


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:300]
