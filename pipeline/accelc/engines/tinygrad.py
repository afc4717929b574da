"""tinygrad, which writes a kernel for each step of a graph, and can search for the fastest form of each."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, ClassVar

from accelc.engines.base import IN_BANDS, KEEP_NAN, Engine, Lapses, Route, Space, Tweak
from accelc.engines.kernel_times import KernelTime
from accelc.runtime.runner import Plan
from accelc.runtime.tensors import Arrays

if TYPE_CHECKING:
    import onnx_ir as ir

# A whole beam search can take hours, so it is offered in lengths, and the budget decides how many are tried.
_SEARCH_SECONDS = (15, 90, 480)


class TinygradEngine(Engine):
    routes = tuple(
        Route(target, "tinygrad", provider, ("tinygrad",), ("for-tinygrad",))
        for target, provider in (("rocm", "amd"), ("cuda", "nvidia"), ("opencl", "opencl"))
    )
    rewrites: ClassVar[Mapping[str, str]] = {"for-tinygrad": "accelc.engines.tinygrad:for_tinygrad"}

    def space(self, route: Route, operators: Mapping[str, int], stateful: bool = False) -> Space:
        tweaks = tuple(Tweak({"beam_seconds": seconds}) for seconds in _SEARCH_SECONDS)
        return Space(route, route.default, tweaks, KEEP_NAN)

    def lapses(self, provider: str) -> Lapses:
        return Lapses(None, ignores_indices=True, mends=(IN_BANDS,))

    def gains_from(self, precision: str, route: Route) -> bool:
        return precision == "fp16"

    def time_kernels(self, runner: Any, root: Path, plan: Plan, feeds: Arrays, runs: int) -> Iterator[KernelTime]:
        """Its kernels do not follow the graph's nodes. At this level of debugging it waits for each, and reports it."""
        from tinygrad import Context
        from tinygrad.engine import realize
        from tinygrad.helpers import ansistrip

        seen: list[list[KernelTime]] = []

        def track(context: Any, call: Any, start: Any, times: list[float | None]) -> None:
            if any(times):
                name, counts = ansistrip(realize.get_call_name(call, ())), realize.estimate_uop(call)
                work = int(counts.ops), int(counts.mem)
                seen[-1].append(KernelTime((name,), sum(filter(None, times)), "kernel", work))

        realize.track_stats = track
        with Context(DEBUG=2):
            for _ in range(runs):
                seen.append([])
                runner.run(feeds)
        for timings in zip(*seen, strict=True):
            yield replace(timings[0], seconds=median(timing.seconds for timing in timings))


def for_tinygrad(model: "ir.Model") -> None:
    from accelc.graph.edits import nodes_of
    from accelc.graph.fold import fold
    from accelc.graph.spellings import spell_out
    from accelc.graph.tidy import tidy

    fold(model)
    # Its own GatherND fails as soon as it indexes two axes.
    if [node for node in nodes_of(model, "GatherND") if spell_out(node)]:
        tidy(model)
