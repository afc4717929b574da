"""Asks each engine where its time goes. All of this runs in a worker."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from accelc.runtime.errors import engine_errors
from accelc.runtime.runner import Plan, runner_class
from accelc.runtime.tensors import Arrays
from accelc.support.timing import time_calls
from accelc.workers.server import scratch_folder

_WARM_UPS = 2
_FEWEST_RUNS, _MOST_RUNS = 3, 30
_SECONDS = 1.0
_ORT_SUFFIX = "_kernel_time"


@dataclass(frozen=True)
class Timing:
    """One of an engine's kernels, with its median time, or its mean where the engine tells no more."""

    names: tuple[str, ...]
    """Of the nodes that it computes or of their results, as far as the engine tells."""
    seconds: float
    kind: str = ""
    """The engine's own word for it."""
    work: tuple[int, int] | None = None
    """Operations and bytes, where the engine counts them itself."""


@dataclass(frozen=True)
class Timings:
    seconds: float
    """The median of a whole call, without the profiler."""
    runs: int
    kernels: list[Timing]


def time_kernels(plan: Plan, feeds: Arrays) -> Timings:
    with closing(runner_class(plan.engine)(scratch_folder(), plan)) as runner:
        time_calls(lambda: runner.run(feeds), _WARM_UPS)
        times: list[float] = []
        until = time.perf_counter() + _SECONDS
        while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and time.perf_counter() < until):
            times += time_calls(lambda: runner.run(feeds), 1)
        with engine_errors(f"The profiler of the {plan.engine} engine failed"):
            kernels = list(_PROFILERS[plan.engine](runner, plan, feeds, len(times)))
    return Timings(median(times), len(times), kernels)


def _tvm(runner: Any, plan: Plan, feeds: Arrays, runs: int) -> Iterator[Timing]:
    return (Timing(tuple(names), median(seconds)) for names, seconds in runner.profile(feeds, runs))


def _ort(runner: Any, plan: Plan, feeds: Arrays, runs: int) -> Iterator[Timing]:
    from accelc.runtime.runners.providers import provider_class

    class Profiled(provider_class(plan.provider)):  # type: ignore[misc]
        def attach(self, options: Any) -> Any:
            options.enable_profiling, options.profile_file_prefix = True, str(scratch_folder() / "profile")
            return super().attach(options)

    settings = {name: value for name, value in plan.settings.items() if name != "graph_capture"}
    with closing(Profiled(plan.device_index, settings)) as provider:
        session = provider.open(str(scratch_folder() / plan.graph))
        time_calls(lambda: session.run(None, dict(feeds)), _WARM_UPS + runs)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")[_WARM_UPS:]
    # A node in a loop has several events in each run.
    seconds: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * runs)
    for event in events:
        run = sum(start <= event["ts"] for start in starts) - 1
        if event["cat"] == "Node" and event["name"].endswith(_ORT_SUFFIX) and run >= 0:
            seconds[event["name"].removesuffix(_ORT_SUFFIX), event["args"]["op_name"]][run] += event["dur"] / 1e6
    return (Timing((name,), median(times), kind) for (name, kind), times in seconds.items())


def _openvino(runner: Any, plan: Plan, feeds: Arrays, runs: int) -> Iterator[Timing]:
    """Its counters give only the mean of all calls so far, from which those that warm up are taken out."""
    from accelc.runtime.runners.openvino import ov

    config = {"PERF_COUNT": True, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    config["INFERENCE_NUM_THREADS"] = plan.settings.get("threads", 0)
    model = ov.Core().compile_model(scratch_folder() / plan.graph, "CPU", config)
    inputs = [feeds[port.node.friendly_name] for port in model.inputs]

    def means_after(calls: int) -> dict[tuple[tuple[str, ...], str], float]:
        time_calls(lambda: model(inputs), calls)
        means = {}
        for operation in model.get_runtime_model().get_ordered_ops():
            facts = {name: value.astype(str) for name, value in operation.get_rt_info().items()}
            if facts["execTimeMcs"].isdigit():
                names = (*filter(None, facts["originalLayersNames"].split(",")), operation.friendly_name)
                means[names, facts["layerType"]] = int(facts["execTimeMcs"]) / 1e6
        return means

    early = means_after(_WARM_UPS)
    for (names, kind), mean in means_after(runs).items():
        yield Timing(names, max(0.0, mean + (mean - early.get((names, kind), 0.0)) * _WARM_UPS / runs), kind)


def _tinygrad(runner: Any, plan: Plan, feeds: Arrays, runs: int) -> Iterator[Timing]:
    """Its kernels do not follow the graph's nodes. At this level of debugging it waits for each, and reports it."""
    from tinygrad import Context
    from tinygrad.engine import realize
    from tinygrad.helpers import ansistrip

    seen: list[list[Timing]] = []

    def track(context: Any, call: Any, start: Any, times: list[float | None]) -> None:
        if any(times):
            name, counts = ansistrip(realize.get_call_name(call, ())), realize.estimate_uop(call)
            seen[-1].append(Timing((name,), sum(filter(None, times)), "kernel", (int(counts.ops), int(counts.mem))))

    realize.track_stats = track
    with Context(DEBUG=2):
        for _ in range(runs):
            seen.append([])
            runner.run(feeds)
    for timings in zip(*seen, strict=True):
        yield replace(timings[0], seconds=median(timing.seconds for timing in timings))


_PROFILERS: dict[str, Callable[[Any, Plan, Arrays, int], Iterator[Timing]]] = {
    "openvino": _openvino,
    "ort": _ort,
    "tinygrad": _tinygrad,
    "tvm": _tvm,
}
