"""Candidates, the spaces that they are drawn from, and engines that compile ahead of time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from accelc.runtime.devices import Device
from accelc.runtime.runner import Settings

Share = tuple[int, int]
"""Which part of a search one machine takes, out of how many."""
WHOLE: Share = (0, 1)


@dataclass(frozen=True)
class Candidate:
    """One way to run a graph, as plain data."""

    target: str
    engine: str
    provider: str
    precision: str = "fp32"
    rewrites: tuple[str, ...] = ()
    """The passes that make its variant of the canonical graph, in order; see `accelc.graph.rewrites`."""
    settings: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Tweak:
    """A change worth trying on an engine's best candidate so far."""

    settings: Settings = field(default_factory=dict)
    rewrites: tuple[str, ...] = ()

    def applied_to(self, candidate: Candidate) -> Candidate:
        added = tuple(name for name in self.rewrites if name not in candidate.rewrites)
        return replace(candidate, rewrites=candidate.rewrites + added, settings=candidate.settings | self.settings)


@dataclass(frozen=True)
class KernelRecord:
    """One measurement of one schedule for one kernel. Models with a kernel in common share its records."""

    kernel: str
    """Names the computation with its shapes and types, and nothing of the model or its weights."""
    schedule: Any
    """JSON, in the compiler's own terms."""
    seconds: float | None
    """None if the schedule failed, in which case `problem` says how."""
    problem: str = ""
    busy: bool = False
    """Whether other programs disturbed it. A search on a quiet machine measures it again."""


@dataclass(frozen=True)
class Compiled:
    """What a compiler made of a graph."""

    files: dict[str, Path]
    """By their role in `Plan.files`."""
    kernels: tuple[str, ...]
    """As their records name them. Only these records can change what is compiled."""
    notices: tuple[str, ...] = ()
    """What the user should know, such as an operator that has only a slow kernel."""


class Compiler(Protocol):
    """An engine that tunes kernels and builds native code. Its methods run in a worker, where `graph` is a file.

    Both raise `EngineError`, naming the operator, for a graph that they cannot take.
    """

    def kind_of(self, device: Device) -> str:
        """Names the family of devices, and the compiler version, among which kernel records carry over."""

    def search(
        self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], seconds: float, share: Share = WHOLE
    ) -> Iterator[KernelRecord]:
        """Yields each new measurement at once. Stops early enough that `build` too ends within `seconds`.

        With a share of (i, n) it searches every n-th kernel from the i-th, and leaves no time for `build`.
        """

    def build(self, graph: Path, candidate: Candidate, known: Sequence[KernelRecord], folder: Path) -> Compiled:
        """Compiles with the best known schedules into `folder`."""


@dataclass(frozen=True)
class Space:
    """What one provider of one engine can be asked to try."""

    default: Candidate
    tweaks: tuple[Tweak, ...] = ()
    """The most promising first. Each that helps is kept while the later ones are tried."""
    compiler: Compiler | None = None
    remedy: Tweak | None = None
    """Slower and more exact: tried, whatever the budget, only if the default is wrong."""
