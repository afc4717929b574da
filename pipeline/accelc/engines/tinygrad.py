"""tinygrad, which writes a kernel for each step of a graph, and can search for the fastest form of each."""

from collections.abc import Callable, Mapping

from accelc.engines.base import Candidate, Space
from accelc.runtime.devices import Device


def default_for(target: str, provider: str) -> Candidate:
    return Candidate(target, "tinygrad", provider, rewrites=("fold",))


def space_for(target: str, provider: str) -> Callable[[Device, Mapping[str, int]], Space]:
    return lambda device, operators: Space(default_for(target, provider))
