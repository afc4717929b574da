"""Sees what a call changes in a model, and puts it back."""

from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, suppress
from copy import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array, Arrays
from accelc.sources.code_hash import is_users
from accelc.sources.examples import is_tensor, to_numpy
from accelc.sources.framework import Run, model_errors

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_COMPARABLE = (*_SCALARS, set)
_ABSENT = object()


@dataclass(frozen=True)
class Kept:
    """One thing that a call may write to."""

    changes: Callable[[], list[str]]
    restore: Callable[[], object]


class Snapshot:
    """What some objects hold now, however deep. As a context, it puts that back at the end."""

    def __init__(self) -> None:
        self.kept: list[Kept] = []
        self._seen: dict[int, object] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for item in self.kept:
            item.restore()

    def changes(self) -> list[str]:
        return list(dict.fromkeys(name for item in self.kept for name in item.changes()))

    def add(self, name: str, value: object) -> None:
        waiting = deque([(name, value)])  # breadth first, so that what is shared goes by its shortest name
        while waiting:
            name, value = waiting.popleft()
            if not isinstance(value, _SCALARS) and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting.extend(self.keep(name, value))

    def keep(self, name: str, value: Any) -> Iterator[tuple[str, object]]:
        """Keeps the object itself, and gives those within it. What a library keeps in its objects is its own affair."""
        if isinstance(value, np.ndarray) and value.flags.writeable:
            self.keep_whole(name, value, value.copy(), np.copyto)
        elif isinstance(value, dict):
            yield from self.keep_entries(value, lambda key: f"{name}[{key!r}]", lambda _: name)
        elif isinstance(value, list | deque | set | tuple):
            if not isinstance(value, tuple):
                self.keep_whole(name, value, set(value) if isinstance(value, set) else list(value), _refill)
            yield from ((f"{name}[{at}]", item) for at, item in enumerate(value) if not isinstance(item, _SCALARS))
        elif hasattr(value, "__dict__") and (isinstance(value, SimpleNamespace) or is_users(type(value).__module__)):
            yield from self.keep_attributes(name, vars(value))

    def keep_attributes(self, owner: str, attributes: MutableMapping[str, Any]) -> Iterator[tuple[str, object]]:
        def name_of(key: str) -> str:
            return f"{owner}.{key}".removeprefix(".")

        return self.keep_entries(attributes, name_of, name_of)

    def keep_entries(
        self, entries: MutableMapping[Any, Any], name_of: Callable[[Any], str], blamed_for: Callable[[Any], str]
    ) -> Iterator[tuple[str, object]]:
        before = dict(entries)

        def replaced() -> list[Any]:
            return [key for key in {**before, **entries} if entries.get(key, _ABSENT) is not before.get(key, _ABSENT)]

        def changes() -> list[str]:
            keys = (key for key in replaced() if not is_same(before.get(key, _ABSENT), entries.get(key, _ABSENT)))
            return list(map(blamed_for, keys))

        def restore() -> None:
            for key in replaced():
                if key in before:
                    entries[key] = before[key]
                else:
                    del entries[key]

        self.kept.append(Kept(changes, restore))
        return ((name_of(key), item) for key, item in before.items() if not isinstance(item, _SCALARS))

    def keep_whole(self, name: str, value: Any, before: Any, put: Callable[[Any, Any], object]) -> None:
        def changes() -> list[str]:
            return [] if is_same(before, value) else [name]

        self.kept.append(Kept(changes, lambda: changes() and put(value, before)))


def _refill(container: list[object] | deque[object] | set[object], items: list[object]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if is_tensor(first) and is_tensor(second):
        with suppress(TypeError, RuntimeError, NotImplementedError):  # one that a tracer left behind has no values
            left, right = to_numpy(first), to_numpy(second)
            return np.array_equal(left, right, equal_nan=left.dtype.kind == "f")
        return False
    if isinstance(first, list | deque | tuple) and isinstance(second, list | deque | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same(item, second[key]) for key, item in first.items())
    return isinstance(first, _COMPARABLE) and isinstance(second, _COMPARABLE) and bool(first == second)


def lasting_changes(watching: Callable[[], AbstractContextManager[tuple[Snapshot, Run]]], feeds: Arrays) -> list[str]:
    """What every call changes, and what the first call sets for those after it. A cache that is filled once is neither.

    `watching` gives the model as it is now, and a way to run it that draws the same random numbers each time.
    """

    def call(run: Run, given: Arrays) -> dict[str, Array]:
        with model_errors("The model itself fails when it is called again"):
            return {name: array.copy() for name, array in run({name: copy(x) for name, x in given.items()}).items()}

    def changes(other: Arrays) -> list[str]:
        with watching() as (original, run):
            call(run, feeds)
            by_first = original.changes()
            with watching() as (primed, run):
                result = call(run, other)
                by_second = primed.changes()
        if set(by_first) <= set(by_second):
            return by_second
        with watching() as (_, run):
            return by_second if is_same(call(run, other), result) else list(dict.fromkeys(by_first + by_second))

    with suppress(InputError):  # the model may have rules for its inputs
        return changes({name: _nudged(array) for name, array in feeds.items()})
    return changes(feeds)


def _nudged(array: Array) -> Array:
    """State that holds the last input, or that zeros leave at zero, shows only with other values."""
    return np.asarray(array * 0.75 + 0.125, array.dtype) if array.dtype.kind == "f" else array
