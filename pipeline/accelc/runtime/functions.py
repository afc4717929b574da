"""One function of an export, loaded on a device where its state stays from one call to the next."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from .compare import Verdict, check
from .runner import Buffer, Runner
from .tensors import Array, Arrays, Sample

MAIN = "main"
"""The function that every export has, and that is tuned: a forward pass, or a training step."""
NEXT = "next/"
"""Before an input's name, the output that is that input in the next call."""


@dataclass(frozen=True)
class Traffic:
    """The bytes of state, and of calls with state, that have crossed between the host and the device."""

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
        self.runner = runner
        self._state: dict[str, Buffer] = {}
        self._uploaded = self._downloaded = 0

    def put(self, state: Arrays) -> None:
        self._state |= self._upload(state)

    def get(self, names: Iterable[str]) -> dict[str, Array]:
        return self._download({name: self._state[name] for name in names})

    def run(self, feeds: Arrays) -> dict[str, Array]:
        """Gives the outputs that are not state. If any of them is not finite, the state stays as it was."""
        if not self._state:
            return self.runner.run(feeds)
        outputs = self.runner.run_on_device(self._state | self._upload(feeds))
        state = {name.removeprefix(NEXT): outputs.pop(name) for name in list(outputs) if name.startswith(NEXT)}
        results = self._download(outputs)
        if state and all(np.isfinite(result).all() for result in results.values()):
            self._state |= state
        return results

    def traffic(self) -> Traffic:
        return Traffic(self._uploaded, self._downloaded)

    def close(self) -> None:
        self._state = {}
        self.runner.close()

    def _upload(self, arrays: Arrays) -> dict[str, Buffer]:
        self._uploaded += sum(array.nbytes for array in arrays.values())
        return {name: self.runner.upload(array) for name, array in arrays.items()}

    def _download(self, buffers: Mapping[str, Buffer]) -> dict[str, Array]:
        arrays = {name: self.runner.download(buffer) for name, buffer in buffers.items()}
        self._downloaded += sum(array.nbytes for array in arrays.values())
        return arrays


@dataclass(frozen=True)
class Driver:
    """How a function is started, fed and checked. This one calls it on each sample in turn.

    `start` is always the arrays that the state of the function's export starts from, and is empty if it has none.
    """

    state_names: tuple[str, ...] = field(default=(), kw_only=True)
    """The function's inputs that stay on the device."""

    def state(self, start: Arrays) -> Iterator[tuple[str, Array]]:
        return ((name, start[name]) for name in self.state_names)

    def feeds(self, inputs: Arrays) -> Arrays:
        """What a call takes beside its state, from a sample's inputs."""
        return inputs

    def reset(self, function: Stateful, start: Arrays) -> None:
        for name, array in self.state(start):  # one by one, so that the host never holds it all
            function.put({name: array})

    def check(self, function: Stateful, start: Arrays, samples: Sequence[Sample], tolerance: float) -> Verdict:
        """Leaves the function in some later state than `start`."""
        self.reset(function, start)
        return check(lambda inputs: function.run(self.feeds(inputs)), samples, tolerance)


def only(arrays: Arrays, names: Collection[str]) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if name in names}
