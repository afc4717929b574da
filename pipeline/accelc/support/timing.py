"""Times calls, and notices when other programs disturb them."""

import gc
import time
from collections.abc import Callable
from contextlib import suppress

from accelc.support.machine import usable_processors

Timer = Callable[[int], list[float]]
"""Makes a number of calls, and gives the seconds that each took."""

BUSY = "This machine is busy: other programs are using the processor, so times are slower and less sure."

WORKERS: set[int] = set()
"""The children of this process whose work is ours. An application's other children disturb like any program."""

_SHORTEST_WATCH_SECONDS = 0.1
"""The system counts processor time in hundredths of a second."""
_FEWEST_BUSY, _BUSY_SHARE, _MOST_BUSY = 0.35, 0.12, 0.8
"""A large machine's small jobs add up to more, but one whole processor disturbs an engine that uses them all."""
_seen: dict[int, float] = {}


def time_calls(call: Callable[[], object], calls: int) -> list[float]:
    """`call` must end with its result on the host."""
    seconds = []
    collecting = gc.isenabled()
    gc.disable()
    try:
        for _ in range(calls):
            started = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - started)
    finally:
        if collecting:
            gc.enable()
    return seconds


class Watch:
    """Watches the processors that this process may use, from the moment that it is made."""

    def __init__(self) -> None:
        self._others = _seconds_of_others()
        self._started = time.monotonic()

    def was_busy(self) -> bool:
        """Whether other programs have used enough of them to disturb a timing. Waits if it is too early to tell."""
        time.sleep(max(0.0, self._started + _SHORTEST_WATCH_SECONDS - time.monotonic()))
        elapsed = time.monotonic() - self._started
        processors = (_seconds_of_others() - self._others) / elapsed
        return processors >= min(max(_FEWEST_BUSY, _BUSY_SHARE * len(usable_processors())), _MOST_BUSY)


def is_busy(seconds: float = 0.25) -> bool:
    watch = Watch()
    time.sleep(seconds)
    return watch.was_busy()


def _seconds_of_others() -> float:
    """The processor time that all but this process and its workers have used, from an arbitrary start."""
    import psutil  # workers import this module, and may lack it

    this = psutil.Process()
    if psutil.LINUX:  # only there does a parent inherit the time of a child that has ended
        _seen.clear()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            if process is this or any(each.pid in WORKERS for each in (process, *process.parents())):
                _seen[process.pid] = sum(process.cpu_times()[:4])
    usable = usable_processors()
    processors = [times for number, times in enumerate(psutil.cpu_times(percpu=True)) if number in usable]
    used = (getattr(times, kind, 0.0) for times in processors for kind in ("user", "system", "nice", "steal"))
    return float(sum(used) - sum(_seen.values()))
