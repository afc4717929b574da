"""What the checks do beside a runner, in its worker. That may be a Python with only NumPy and one engine."""

import gc
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle

from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Array, Arrays
from accelc.support.timing import time_calls
from accelc.workers.runner import Loaded
from accelc.workers.server import scratch_folder

_WARM_UP_CALLS, _FEWEST_CALLS = 3, 5


def run_twice(loaded: Loaded, first: Arrays, second: Arrays) -> tuple[Arrays, Arrays]:
    return loaded.runner.run(first), loaded.runner.run(second)


def run_in_threads(loaded: Loaded, all_feeds: list[dict[str, Array]]) -> list[Arrays]:
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(loaded.runner.run, all_feeds))


def call_in_threads(loaded: Loaded, all_feeds: list[dict[str, Array]]) -> list[Arrays | BaseException]:
    """With its guards. Gives each call's outputs, or its error."""
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(loaded.run, feeds) for feeds in all_feeds]
    return [call.exception() or call.result() for call in calls]


def run_side_by_side(loaded: Loaded, plan: Plan, all_feeds: list[dict[str, Array]]) -> list[Arrays]:
    runners = cycle([loaded.runner, type(loaded.runner)(scratch_folder(), plan)])
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(next(runners).run, feeds) for feeds in all_feeds]
    return [call.result() for call in calls]


def outlive_a_newer_session(loaded: Loaded, plan: Plan, feeds: Arrays) -> Arrays:
    """The outputs of an older runner, after a newer one has come and gone."""
    newer = type(loaded.runner)(scratch_folder(), plan)
    newer.run(feeds)
    newer.close()
    del newer
    gc.collect()
    return loaded.runner.run(feeds)


def feed_back(loaded: Loaded, feeds: Arrays, steps: int) -> list[Array]:
    """Every step's `y`, which is the next one's `x`. All are read only at the end, and other inputs are given once."""
    runner = loaded.runner
    given = {name: runner.upload(array) for name, array in feeds.items()}
    buffers = [given["x"]]
    for _ in range(steps):
        buffers.append(runner.run_on_device(given | {"x": buffers[-1]})["y"])
    return [runner.download(buffer) for buffer in buffers]


def median_seconds(loaded: Loaded, feeds: Arrays, seconds: float) -> float:
    """Of whole calls, with their copies to and from the device."""
    call = partial(loaded.run, feeds)
    time_calls(call, _WARM_UP_CALLS)
    until, times = time.monotonic() + seconds, time_calls(call, _FEWEST_CALLS)
    while time.monotonic() < until:
        times += time_calls(call, _FEWEST_CALLS)
    return statistics.median(times)
