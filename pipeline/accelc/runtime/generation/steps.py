"""A decoder's one function: it takes some tokens, adds them to its cache, and scores what follows some of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..functions import ROWS, Driver, Stateful, only
from ..runner import CACHE
from ..tensors import Array, Arrays, Signature, TensorSpec

TOKENS, POSITIONS, PICKS, LOGITS = "tokens", "positions", "picks", "logits"
"""Its inputs and its output. The picks say after which of the tokens logits are wanted."""
SOURCE = "source/"
"""Begins the names of what an encoder gives its decoder: keys and values, with the axes (head, row, column)."""
CHUNK, PICKED, LENGTH, SOURCE_LENGTH = "chunk", "picked", "length", "source"
"""Its axes."""
EXACT_LENGTH = "used"
"""In the place of `LENGTH`, for a model that takes the last rows of its cache to be those of its tokens."""
WORKLOAD = "workload"
"""In the sample that is timed: the first position, the tokens of a prompt from there on, and the steps after it."""

_ROWS_AT_A_TIME = 16
"""The mask hides the rows that are not yet in use, so that several steps can share one set of sizes."""


def step_inputs(tokens: Sequence[int], first: int = 0, picks: Sequence[int] | None = None) -> dict[str, Array]:
    """By default, it picks the last."""
    return {
        TOKENS: np.array([tokens], np.int64),
        POSITIONS: np.arange(first, first + len(tokens), dtype=np.int64),
        PICKS: np.array([len(tokens) - 1] if picks is None else picks, np.int64),
    }


def has_cache(signature: Signature) -> bool:
    return any(spec.name.startswith(CACHE) for spec in signature.inputs)


@dataclass(frozen=True)
class Steps(Driver):
    """Its samples are one conversation, in which each call sees what the earlier ones left in the cache."""

    signature: Signature
    in_few_sizes: bool = False
    """For an engine that compiles anew for each size."""

    @property
    def context(self) -> int:
        return self._most(LENGTH if self._takes_spare_rows else EXACT_LENGTH)

    @property
    def cache_bytes(self) -> int:
        return sum(zeros.nbytes for _, zeros in self._zeros(CACHE, self.context))

    def state(self, start: Arrays) -> Iterator[tuple[str, Array]]:
        """A source of fixed length is stored in short. To repeat all keys and values alike changes no attention."""
        yield from self._zeros(CACHE, self.context)
        for spec in (spec for spec in self._specs(SOURCE) if spec.name in start):
            stored, rows = start[spec.name], spec.shape[1]
            yield spec.name, np.tile(stored, (1, rows // stored.shape[1] if isinstance(rows, int) else 1, 1))

    def feeds(self, inputs: Arrays) -> Arrays:
        used = int(inputs[POSITIONS][-1]) + 1
        rows = 1 << max(8, (used - 1).bit_length()) if self.in_few_sizes else used + -used % _ROWS_AT_A_TIME
        rows = min(rows, self.context) if self._takes_spare_rows else used
        return only(inputs, (TOKENS, POSITIONS, PICKS)) | {ROWS: np.array(rows)}

    def example(self, inputs: Arrays) -> Arrays:
        rows = int((feeds := dict(self.feeds(inputs))).pop(ROWS))
        return feeds | dict(self._zeros(CACHE, rows)) | dict(self._zeros(SOURCE, rows))

    def run(self, function: Stateful, inputs: Arrays) -> dict[str, Array]:
        """The inputs may bring a source of their own."""
        if source := {name: array for name, array in inputs.items() if name.startswith(SOURCE)}:
            function.put(source)
        return function.run(self.feeds(inputs))

    def timed(self, function: Stateful, inputs: Arrays) -> object:
        first, prompt, steps = inputs[WORKLOAD].tolist()
        for count in (*self.chunks(prompt), *[1] * steps):
            outputs = self.run(function, step_inputs(np.resize(inputs[TOKENS], count).tolist(), first))
            first += count
        return outputs

    def chunks(self, count: int) -> Iterator[int]:
        """How many tokens to give each call."""
        while count:
            size = min(count, self._most(CHUNK))
            yield (size := 1 << size.bit_length() - 1 if self.in_few_sizes else size)
            count -= size

    @property
    def _takes_spare_rows(self) -> bool:
        return LENGTH in self.signature.ranges

    def _most(self, axis: str) -> int:
        return self.signature.ranges[axis].max or 0

    def _specs(self, prefix: str) -> Iterator[TensorSpec]:
        return (spec for spec in self.signature.inputs if spec.name.startswith(prefix))

    def _zeros(self, prefix: str, rows: int) -> Iterator[tuple[str, Array]]:
        for spec in self._specs(prefix):
            shape = [size if isinstance(size, int) else rows for size in spec.shape]
            yield spec.name, np.broadcast_to(np.zeros((), spec.dtype), shape)
