"""Tensors that stay on the device between runs.

The session allocates them all. Python's own allocators are left alone, since DirectML's knows only adapter 0.
"""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from ..tensors import Array
from .providers.base import Memory


class Binding:
    """An input from the host is copied to the device as it is bound, and stays there until another takes its place."""

    def __init__(self, session: Any, memory: Memory) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._device = ort.OrtDevice.make(*memory.arguments)._get_c_device()
        self._outputs = [output.name for output in session.get_outputs()]
        self._bound: dict[str, Any] = {}
        self._turn = threading.Lock()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        with self._turn:
            for name, value in feeds.items():
                if self._bound.get(name) is not value:
                    self._binding.bind_ortvalue_input(name, value)
                    self._bound[name] = value
            self._binding.clear_binding_outputs()  # or the last run's would be overwritten
            for name in self._outputs:
                self._binding._iobinding.bind_output(name, self._device)  # the public method cannot name a vendor
            self._session.run_with_iobinding(self._binding)
            self._binding.synchronize_outputs()
            # By index: iterating gives references into the binding, which the next run would change.
            values = self._binding.get_outputs_as_ortvaluevector()
            return {name: ort.OrtValue(values[index]) for index, name in enumerate(self._outputs)}

    def read(self, value: Any) -> Array:
        binding = self._session.io_binding()
        binding.bind_ortvalue_output(self._outputs[0], value)
        (array,) = binding.copy_outputs_to_cpu()
        return np.array(array, copy=value.device_name() == "cpu" or None)
