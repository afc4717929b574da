"""Tensors that stay on the device between ONNX Runtime's runs."""

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime as ort

from ..errors import EngineError
from ..runner import CACHE, NEXT
from ..tensors import Array, Arrays
from .providers.base import Provider


class Binding:
    """An input from the host is copied to the device as it is bound, and stays there until another takes its place.

    The session allocates them all. Python's own allocators are left alone, since DirectML's knows only adapter 0.
    """

    def __init__(self, session: Any, provider: Provider) -> None:
        self._session, self._buffer = session, provider.buffer
        self._binding = session.io_binding()
        self._device = ort.OrtDevice.make(*provider.memory.arguments)._get_c_device()
        self._outputs = [output.name for output in session.get_outputs()]
        self._shapes = {item.name: item.shape for item in session.get_inputs()}
        self._bound: dict[str, Any] = {}
        self._turn = threading.Lock()

    def run(self, feeds: Mapping[str, Any], rows: int | None = None) -> dict[str, Any]:
        """With `rows`, as `Runner.run_in_place`."""
        caches = {NEXT + name: name for name in feeds if rows and name.startswith(CACHE)}
        with self._turn:
            self._binding.clear_binding_outputs()  # or the last run's would be overwritten
            for name, value in feeds.items():
                if NEXT + name not in caches and self._bound.get(name) is not value:
                    self._binding.bind_ortvalue_input(name, value)
                    self._bound[name] = value
            binding = self._binding._iobinding  # the public methods cannot name a vendor
            for name in self._outputs:
                if cache := caches.get(name):
                    # A fused operator has the rows on another axis, and so needs them all.
                    used = rows if isinstance(self._shapes[cache][0], str) else feeds[cache].shape()[0]
                    shape = [size if isinstance(size, int) else used for size in self._shapes[cache]]
                    binding.bind_input(cache, *(memory := (self._device, np.float32, shape, feeds[cache].data_ptr())))
                    binding.bind_output(name, *memory)
                else:
                    binding.bind_output(name, self._device)
            self._session.run_with_iobinding(self._binding)
            self._binding.synchronize_outputs()
            # By index: iterating gives references into the binding, which the next run would change.
            values = self._binding.get_outputs_as_ortvaluevector()
            return {name: self._buffer(values[index]) for index, name in enumerate(self._outputs) if name not in caches}

    def read(self, value: Any) -> Array:
        binding = self._session.io_binding()
        binding.bind_ortvalue_output(self._outputs[0], value)
        (array,) = binding.copy_outputs_to_cpu()
        return np.array(array, copy=value.device_name() == "cpu" or None)


_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class CapturedGraph:
    """The provider records one run's commands and replays them, so the buffers must never move."""

    def __init__(self, session: Any, provider: Provider) -> None:
        for item in (*session.get_inputs(), *session.get_outputs()):
            if not all(isinstance(axis, int) for axis in item.shape):
                raise EngineError(f"Graph capture needs fixed shapes, and the shape of {item.name!r} varies.")
        self._session = session
        self._binding = session.io_binding()
        self._inputs = {item.name: provider.allocate(session, _zeros_like(item)) for item in session.get_inputs()}
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for item in session.get_outputs():
            self._binding.bind_ortvalue_output(item.name, provider.allocate(session, _zeros_like(item)))
        self._thread = ThreadPoolExecutor(1)  # CUDA and ROCm tie a captured graph to the thread that recorded it

    def run(self, feeds: Arrays) -> list[Array]:
        return self._thread.submit(self._replay, feeds).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _replay(self, feeds: Arrays) -> list[Array]:
        for name, value in self._inputs.items():
            value.update_inplace(feeds[name])
        self._session.run_with_iobinding(self._binding)
        outputs: list[Array] = self._binding.copy_outputs_to_cpu()  # the one way to wait that every provider honours
        return outputs


def _zeros_like(item: Any) -> Array:
    """An array that fits one of a session's inputs or outputs."""
    name = item.type.removeprefix("tensor(").removesuffix(")")
    return np.zeros(item.shape, _NUMPY_NAMES.get(name, name))
