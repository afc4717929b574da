"""Graph capture: the provider records one run's commands and replays them, so the buffers must never move."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..errors import EngineError
from ..tensors import Array, Arrays
from .providers.base import Provider

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class CapturedGraph:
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
