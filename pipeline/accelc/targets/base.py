"""What a target is, and what looking for it on this machine turns up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from accelc.engines.base import Candidate, Space
from accelc.runtime.devices import Device
from accelc.workers.interpreter import Interpreter


@dataclass(frozen=True)
class Route:
    """One provider of one engine: a way to reach a target's devices."""

    engine: str
    provider: str
    packages: tuple[str, ...]
    """What an application must install, beside NumPy, to run a variant made this way."""
    space: Callable[[Device, Mapping[str, int]], Space]
    """What to try on a device, given how many operators of each type the graph has."""


@dataclass(frozen=True)
class Target:
    name: str
    routes: tuple[Route, ...]
    """The first that works here is the default, which every other must beat."""
    untuned: Candidate
    """The first route with default settings: what is prepared for an absent device, and run on an unknown one."""
    aliases: tuple[str, ...] = ()
    absence: Callable[[], str | None] = lambda: None
    """Why this machine cannot have a real device of the kind, judged at once and without running any driver."""
    advice: Callable[[], str | None] = lambda: None
    """What is known to help with this machine's device, should a route fail."""


@dataclass(frozen=True)
class Backend:
    """A route that works here."""

    route: Route
    device: Device
    interpreter: Interpreter


@dataclass(frozen=True)
class Obstacle:
    """Why a route does not work here, and what would mend it."""

    route: Route
    reason: str
    hint: str | None = None


@dataclass(frozen=True)
class Survey:
    """One device of a target, by every route. Without backends, the device is absent."""

    target: Target
    backends: tuple[Backend, ...]
    obstacles: tuple[Obstacle, ...]
