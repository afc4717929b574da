"""A graph whose state stays on its device from one run to the next."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .runner import Buffer, Runner
from .tensors import Array, Arrays
from .training.recipe import LOSS, NEXT


@dataclass(frozen=True)
class Traffic:
    """The bytes that have crossed between the host and the device."""

    uploaded: int = 0
    downloaded: int = 0


class Stateful(Protocol):
    """A `Resident`, in this process or another."""

    def put(self, state: Arrays) -> None: ...

    def get(self, names: Iterable[str]) -> dict[str, Array]: ...

    def run(self, feeds: Arrays) -> dict[str, Array]: ...

    def traffic(self) -> Traffic: ...

    def close(self) -> None: ...


class Resident:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._state: dict[str, Buffer] = {}
        self._uploaded = self._downloaded = 0

    def put(self, state: Arrays) -> None:
        self._state |= self._upload(state)

    def get(self, names: Iterable[str]) -> dict[str, Array]:
        return self._download({name: self._state[name] for name in names})

    def run(self, feeds: Arrays) -> dict[str, Array]:
        """Gives the outputs that are not state, once the device has done all its work.

        A run whose loss is not finite leaves the state as it was.
        """
        outputs = self._runner.run_on_device(self._state | self._upload(feeds))
        results = self._download({name: buffer for name, buffer in outputs.items() if not name.startswith(NEXT)})
        if np.isfinite(results.get(LOSS, 0)).all():
            self._state |= {name.removeprefix(NEXT): outputs[name] for name in outputs if name.startswith(NEXT)}
        return results

    def traffic(self) -> Traffic:
        return Traffic(self._uploaded, self._downloaded)

    def close(self) -> None:
        self._state = {}
        self._runner.close()

    def _upload(self, arrays: Arrays) -> dict[str, Buffer]:
        self._uploaded += sum(array.nbytes for array in arrays.values())
        return {name: self._runner.upload(array) for name, array in arrays.items()}

    def _download(self, buffers: Mapping[str, Buffer]) -> dict[str, Array]:
        arrays = {name: self._runner.download(buffer) for name, buffer in buffers.items()}
        self._downloaded += sum(array.nbytes for array in arrays.values())
        return arrays
