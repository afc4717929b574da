"""Has an engine time each of its kernels. This runs in a worker, which may have no ONNX."""

import time
from contextlib import closing
from statistics import median

from accelc.engines.kernel_times import WARM_UPS, KernelTime
from accelc.engines.registry import engines
from accelc.runtime.errors import engine_errors
from accelc.runtime.runner import Plan, runner_class
from accelc.runtime.tensors import Arrays
from accelc.support.timing import time_calls
from accelc.workers.server import scratch_folder

_FEWEST_RUNS, _MOST_RUNS = 3, 30
_SECONDS = 1.0


def time_kernels(plan: Plan, feeds: Arrays) -> tuple[float, int, list[KernelTime]]:
    """The median seconds of a whole call without the profiler, the number of runs, and the kernels."""
    root = scratch_folder()
    with closing(runner_class(plan.engine, plan.provider)(root, plan)) as runner:
        time_calls(lambda: runner.run(feeds), WARM_UPS)
        times: list[float] = []
        until = time.perf_counter() + _SECONDS
        while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and time.perf_counter() < until):
            times += time_calls(lambda: runner.run(feeds), 1)
        with engine_errors(f"The profiler of the {plan.engine} engine failed"):
            kernels = list(engines()[plan.engine].time_kernels(runner, root, plan, feeds, len(times)))
    return median(times), len(times), kernels
