"""tinygrad, which writes a kernel for each step of a graph, and can search for the fastest form of each."""

from collections.abc import Callable, Mapping

from accelc.engines.base import Candidate, Space, Tweak
from accelc.runtime.devices import Device

# A whole beam search can take hours, so it is offered in lengths, and the budget decides how many are tried.
_SEARCH_SECONDS = (15, 90, 480)


def default_for(target: str, provider: str) -> Candidate:
    return Candidate(target, "tinygrad", provider, rewrites=("for-tinygrad",))


def space_for(target: str, provider: str) -> Callable[[Device, Mapping[str, int]], Space]:
    tweaks = tuple(Tweak({"beam_seconds": seconds}) for seconds in _SEARCH_SECONDS)
    return lambda device, operators: Space(default_for(target, provider), tweaks)
