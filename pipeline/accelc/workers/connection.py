"""What can be asked of a worker, on this machine or another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, TypeVarTuple, cast

from accelc.support.files import File, Files
from accelc.workers.protocol import Handle, Request

Kept = TypeVar("Kept")
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

CHUNK_BYTES = 4 << 20


class Connection(ABC):
    """Functions are sent by name and arguments by value, so both must be importable in the worker's interpreter.

    `timeout` bounds each call, in seconds; `not_after` bounds them all, on the monotonic clock. Both may be changed
    between calls. A worker serves one thread at a time.
    """

    timeout: float
    not_after: float

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return cast(Result, self.ask(Request(function, arguments, "call")))

    def keep(self, factory: Callable[[*Arguments], Kept], *arguments: *Arguments) -> "Remote[Kept]":
        """Makes an object that stays in the worker."""
        return Remote(self, self.ask(Request(factory, arguments, "keep")))

    def stream(
        self, consume: Callable[[Result], object], function: Callable[[*Arguments], Iterable[Result]],
        *arguments: *Arguments,
    ) -> None:  # fmt: skip
        """Hands each item to `consume` as the worker yields it, so that a later crash loses none."""
        self.ask(Request(function, arguments, "stream"), consume)

    @abstractmethod
    def ask(self, request: Request, consume: Callable[[Any], object] = lambda _: None) -> Any: ...

    @abstractmethod
    def put(self, files: Files) -> None:
        """Lays files out in the worker's `scratch_folder`, sending only those whose content it lacks."""

    @abstractmethod
    def get(self, name: str, destination: Path) -> File:
        """Fetches a file from the worker's `scratch_folder`."""

    @abstractmethod
    def close(self) -> None: ...


@dataclass(frozen=True)
class Remote(Generic[Kept]):
    """An object in a worker."""

    worker: Connection
    handle: Handle

    def call(self, function: Callable[[Kept, *Arguments], Result], *arguments: *Arguments) -> Result:
        """Calls `function` there, with the object as its first argument."""
        return self.worker.call(function, cast(Kept, self.handle), *arguments)
