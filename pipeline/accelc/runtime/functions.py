"""One function of an export, loaded on a device where its state stays from one call to the next."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from .compare import Verdict, check
from .errors import AccelcError, AccelcWarning
from .exits import before_exit
from .guards import GUARD, Guards, is_ordinary
from .runner import CACHE, NEXT, Buffer, Plan, Runner, runner_class
from .tensors import Array, Arrays, Sample

MAIN = "main"
"""The function that every export has, and that is tuned: a forward pass, or a training step."""
ROWS = "rows of the cache"
"""Among the feeds of a function that has a cache, how much of that the call uses."""
HEADROOM = "step/headroom"
"""An output that is above zero unless the call has overflowed."""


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
        """Gives the outputs that are not state. After an overflow or a NaN, all state but a cache is as it was."""
        if not self._has_state:
            return self._checked(self.runner.run(feeds))
        if ROWS in feeds:
            buffers = self._state | self._upload(only(feeds, feeds.keys() - {ROWS}))
            return self._checked(self._download(self.runner.run_in_place(buffers, int(feeds[ROWS]))))
        outputs = self.runner.run_on_device(self._state | self._upload(feeds))
        state = _take_state(outputs)
        results = self._checked(self._download(outputs))
        if state and self._may_advance(results):
            self._state |= state
        return results

    def traffic(self) -> Traffic:
        return Traffic(self._uploaded, self._downloaded)

    def close(self) -> None:
        self._state = {}
        self.runner.close()

    @property
    def _has_state(self) -> bool:
        return bool(self._state)

    def _may_advance(self, results: Arrays) -> bool:
        return all(np.isfinite(result).all() for result in results.values()) and bool(results.get(HEADROOM, 1) > 0)

    def _checked(self, results: dict[str, Array]) -> dict[str, Array]:
        """May raise, in which case the state stays as it was."""
        return results

    def _upload(self, arrays: Arrays) -> dict[str, Buffer]:
        self._uploaded += sum(array.nbytes for array in arrays.values())
        upload, upload_cache = self.runner.upload, self.runner.upload_cache
        return {name: (upload_cache if name.startswith(CACHE) else upload)(array) for name, array in arrays.items()}

    def _download(self, buffers: Mapping[str, Buffer]) -> dict[str, Array]:
        arrays = {name: self.runner.download(buffer) for name, buffer in buffers.items()}
        self._downloaded += sum(array.nbytes for array in arrays.values())
        return arrays


class Guarded(Resident):
    """A plan, loaded with its `Guards`, so that its engine behaves as the others do."""

    def __init__(self, root: Path, plan: Plan, beside: Runner | None = None) -> None:
        """It can take the buffers of the runner that it is `beside`."""
        self._guards = guards = Guards.of(root, plan) or Guards(plan.graph)
        kind = runner_class(plan.engine, plan.provider)
        super().__init__((beside.sibling if beside else kind)(root, replace(plan, graph=guards.graph)))
        # What was tuned is for the other graph, and only the number of threads is a promise to the machine.
        settings = {name: value for name, value in plan.settings.items() if name == "threads"}
        self._load_exact = partial(kind, root, replace(plan, graph=str(guards.exact), settings=settings, files={}))
        self._exact: Runner | None = None

    def run(self, feeds: Arrays) -> dict[str, Array]:
        guards = self._guards
        for limit in guards.on_inputs:
            if limit.name not in self._state:  # which was made from inputs that have been checked
                limit.check(feeds, is_input=True)
        return before_exit(self._run_exact if guards.exact and not is_ordinary(feeds) else self._run_usual, feeds)

    def close(self) -> None:
        super().close()
        if self._exact:
            self._exact.close()

    def _checked(self, results: dict[str, Array]) -> dict[str, Array]:
        if not self._guards.on_outputs:
            return results
        for limit in self._guards.on_outputs:
            limit.check(results)
        return {name: array for name, array in results.items() if not name.startswith(GUARD)}

    _run_usual = Resident.run

    def _run_exact(self, feeds: Arrays) -> dict[str, Array]:
        """One runner cannot read another's buffers, so the state goes by way of the host."""
        try:
            exact = self._exact = self._exact or self._load_exact()
            outputs = exact.run({**self.get(self._state), **feeds})
            state = _take_state(outputs) if self._has_state else {}
            results = self._checked(outputs)
        except AccelcError as error:
            name = next(name for name, array in feeds.items() if not is_ordinary({name: array}))
            message = f"{error.message} Input {name!r} holds NaN, infinity or a huge number."
            raise type(error)(message, error.hint) from error
        if state and self._may_advance(results):
            self.put(state)
        return results


class Wary:
    """Warns of NaN and infinity in the inputs of a function that has no way to keep them."""

    def __init__(self, function: Stateful, fate: str) -> None:
        self._run, self._fate = function.run, fate
        self.put, self.get, self.traffic, self.close = function.put, function.get, function.traffic, function.close

    def run(self, feeds: Arrays) -> dict[str, Array]:
        if not is_ordinary(feeds):
            for name, array in feeds.items():
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    warnings.warn(f"Input {name!r} holds NaN or infinity, which {self._fate}.", AccelcWarning, 3)
        return self._run(feeds)


def _take_state(outputs: dict[str, Buffer]) -> dict[str, Buffer]:
    return {name.removeprefix(NEXT): outputs.pop(name) for name in list(outputs) if name.startswith(NEXT)}


@dataclass(frozen=True)
class Driver:
    """How a function is started, fed and checked. This one calls it on each sample in turn.

    `start` is always the arrays that the state of the function's export starts from, and is empty if it has none.
    """

    state_names: tuple[str, ...] = field(default=(), kw_only=True)
    """The function's inputs that stay on the device."""
    unordered: bool = field(default=False, kw_only=True)
    """Whether its outputs may be detections, whose ties each engine breaks in its own way."""

    def state(self, start: Arrays) -> Iterator[tuple[str, Array]]:
        return ((name, start[name]) for name in self.state_names)

    def feeds(self, inputs: Arrays) -> Arrays:
        """What a call takes beside its state, from a sample's inputs."""
        return inputs

    def example(self, inputs: Arrays) -> Arrays:
        """With stand-ins for any state whose size varies, as large as in a call on these inputs."""
        return inputs

    def run(self, function: Stateful, inputs: Arrays) -> dict[str, Array]:
        return function.run(self.feeds(inputs))

    def timed(self, function: Stateful, inputs: Arrays) -> object:
        """What counts as one call when speeds are compared."""
        return self.run(function, inputs)

    def reset(self, function: Stateful, start: Arrays) -> None:
        for name, array in self.state(start):  # one by one, so that the host never holds it all
            function.put({name: array})

    def check(self, function: Stateful, start: Arrays, samples: Sequence[Sample], tolerance: float) -> Verdict:
        """Leaves the function in some later state than `start`."""
        self.reset(function, start)
        return check(partial(self.run, function), samples, tolerance, self.unordered)


def only(arrays: Arrays, names: Collection[str]) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if name in names}
