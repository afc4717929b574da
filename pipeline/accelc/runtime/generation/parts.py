"""A model's networks, loaded. Threads may share them, and Ctrl-C leaves them fit for use."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import EngineError, InputError
from ..functions import Stateful
from ..session import OpenVariant
from ..tensors import Array, Arrays
from .steps import LOGITS, Steps, step_inputs

_COMPILING_FOR_EACH_SIZE = ("dml", "migraphx", "tensorrt")


class Part:
    def __init__(self, opened: OpenVariant) -> None:
        self.signature = opened.signature
        self._function: Stateful | None = opened.function
        self._turn = threading.Lock()

    def run(self, *inputs: Array) -> dict[str, Array]:
        pairs = zip(self.signature.inputs, inputs, strict=True)
        feeds = {spec.name: np.ascontiguousarray(x, spec.dtype) for spec, x in pairs}
        with self._turn, self._calling() as function:
            return function.run(feeds)

    def result(self, *inputs: Array) -> Array:
        """Of one with a single output."""
        (output,) = self.run(*inputs).values()
        return output

    def close(self) -> None:
        with self._turn:
            function, self._function = self._function, None
        if function:
            function.close()

    @contextmanager
    def _calling(self) -> Iterator[Stateful]:
        if self._function is None:
            raise InputError("This generator is closed.")
        with _uninterrupted():
            yield self._function


class Decoder(Part):
    """Remembers which tokens its cache holds, and computes only from the first one that differs.

    A `source` is an encoder's outputs. It counts as the same only if it is the same object.
    """

    def __init__(self, opened: OpenVariant) -> None:
        super().__init__(opened)
        self._steps = Steps(opened.signature, opened.plan.provider in _COMPILING_FOR_EACH_SIZE)
        self._steps.reset(opened.function, {})
        self.context = self._steps.context
        self._cached: list[int] = []
        self._source: Arrays | None = None

    def reusable(self, tokens: list[int], source: Arrays | None = None) -> int:
        """How many of the tokens need no computing. The last always does, for its logits."""
        cached = self._cached[: len(tokens) - 1] if source is self._source else []
        if cached == tokens[: len(cached)]:
            return len(cached)
        return next(place for place, token in enumerate(cached) if token != tokens[place])

    def next_logits(self, tokens: list[int], source: Arrays | None = None) -> Array:
        """For what follows all the tokens."""
        with self._turn:
            *_, (logits,) = self._feed(tokens, self.reusable(tokens, source), source, picks_all=False)
        return np.asarray(logits)

    def all_logits(self, tokens: list[int], source: Arrays | None = None) -> Array:
        """For what follows each of them."""
        with self._turn:
            return np.concatenate(list(self._feed(tokens, 0, source, picks_all=True)))

    def _feed(self, tokens: list[int], first: int, source: Arrays | None, picks_all: bool) -> Iterator[Array]:
        del self._cached[first:]
        for count in self._steps.chunks(len(tokens) - first):
            chunk = tokens[len(self._cached) : len(self._cached) + count]
            with self._calling() as function:
                if source is not None and source is not self._source:
                    self._source = None
                    function.put(source)
                    self._source = source
                inputs = step_inputs(chunk, len(self._cached), range(count) if picks_all else None)
                logits = self._steps.run(function, inputs)[LOGITS][0]
                if np.isnan(logits.max()):
                    self._cached = []
                    self._steps.reset(function, {})  # no mask hides a NaN
                    raise EngineError("The model's logits are not numbers.", "If it is in fp16, use another precision.")
                self._cached += chunk
            yield logits


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds a first Ctrl-C back until the block ends. In the middle of a call, it would end an engine's worker."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    held: list[tuple[Any, ...]] = []

    def hold(*arguments: Any) -> None:
        held.append(arguments)
        if len(held) > 1:
            usual(*arguments)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if len(held) == 1:
            usual(*held[0])
