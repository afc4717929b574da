"""Narrows a graph, then returns its most harmful layers to float until it is accurate enough."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from accelc.graph.fold import fold
from accelc.graph.store import Graph, save_graph
from accelc.precision.accuracy import ANY_FINITE_ERROR, Bound, bytes_of
from accelc.precision.bf16 import Bf16
from accelc.precision.blocks import Blocks
from accelc.precision.half import Half
from accelc.precision.integer import Integer
from accelc.precision.probe import Probe
from accelc.precision.user_metric import UserMetric
from accelc.runtime.compare import compare
from accelc.runtime.errors import CheckError, EngineError
from accelc.runtime.files import read_weights
from accelc.runtime.metrics import BOUNDS, Metric
from accelc.runtime.reduction import BLOCK_BITS, Narrowing, Recheck, Reduced
from accelc.runtime.tensors import Array, Arrays, Sample
from accelc.sources.export import Calibration, Export, Function
from accelc.support import progress
from accelc.support.files import size_of
from accelc.workers.server import scratch_folder
from accelc.workers.worker import Worker

_NOISE_LEFT_BY_A_STEP = 0.6
_BETWEEN_ENGINES = 0.5
"""Each rounds activations in its own way. The metric is the closer check."""
_MOST_BATCHES_FOR_FLOATS = 8
_BYTES_IN_A_TIMEOUT = 1 << 29
"""One step takes in the whole model, so a larger one gets more time."""
_MOST_BYTES_HELD_OUT = 256 << 20
"""A language model gives tens of megabytes for each text."""


class Scheme(Protocol):
    """Knows one graph, and has seen what flows through it."""

    layers: list[str]
    """The parts that can be narrowed, each by itself."""
    unfit: list[str]
    """The nodes that stay in float whatever happens, since their values do not fit."""

    def narrowed(self, layers: Collection[str]) -> ir.Model:
        """A new model, with fp32 inputs and outputs, in which only these layers are narrow."""

    def run(self, layers: Collection[str], batches: Iterable[Arrays]) -> list[dict[str, Array]]:
        """That model's results, as near as the CPU can give them."""


def reduce(
    export: Export, precision: str, bound: Bound, calibration: Calibration | None, workspace: Path, timeout: float
) -> Function:
    """Raises `CheckError` if no layer can stay narrow, and `EngineError` if the graph has none that could."""
    needs_ranges = precision in ("fp16", "int8")
    progress.step(f"{precision}: {'finding the range of each value' if needs_ranges else 'rounding the weights'}")
    with Worker(timeout=timeout * max(1, size_of(export.graph.files) / _BYTES_IN_A_TIMEOUT)) as worker:
        portable = replace(bound, metric=None) if isinstance(bound.metric, UserMetric) else bound
        bench = worker.keep(_Workbench, export, precision, portable, calibration, workspace)
        narrow = bench.call(_Workbench.layers)
        if not narrow:
            raise EngineError(f"The model has no layer that {precision} applies to.")
        held_out, harms = bench.call(_Workbench.held_out), dict[str, float]()
        # Judged here, since a user's own function cannot be sent to a worker.
        while problem := bound.with_margin().judge(results := bench.call(_Workbench.run, narrow), held_out).problem:
            for number, layer in enumerate(() if harms else narrow, start=1):
                progress.step(f"{precision}: {problem}; weighing the harm of layer {number} of {len(narrow)}")
                harms[layer] = bench.call(_Workbench.harm, layer)
            if not (narrow := _less_harmful(narrow, harms)):
                raise CheckError(f"Even with only its least harmful layers in {precision}, {problem}.")
            progress.step(f"{precision}: judging it with {len(harms) - len(narrow)} of {len(harms)} layers in float")
        if bench.call(_Workbench.set_compact, True):
            progress.step("int8: judging it with the other layers' weights in 8 bits")
            if bound.with_margin().judge(compact := bench.call(_Workbench.run, narrow), held_out).problem:
                bench.call(_Workbench.set_compact, False)
            else:
                results = compact
        graph, narrowing, on_samples = bench.call(_Workbench.finish, narrow)
    bound = bound.settled_on(results, held_out)
    narrowing = bound.recorded_in(narrowing, results, held_out)
    if export.part:
        return _held_to(on_samples, export.main(), graph, narrowing)
    return Function(graph, tuple(held_out), bound, tolerance=bound.largest_tolerance, narrowing=narrowing)


def _held_to(results: Sequence[dict[str, Array]], in_fp32: Function, graph: Graph, narrowing: Narrowing) -> Function:
    """A generator's engines are checked against what the reduced graph itself makes of the usual samples.

    Its held-out logits would be too large to keep, and would put the user's text in the artifact.
    """
    samples = tuple(replace(sample, outputs=outputs) for sample, outputs in zip(in_fp32.samples, results, strict=True))
    metric = narrowing.recheck.metric
    recheck = Recheck((), metric and replace(metric, bounds=BOUNDS[metric.name]))
    narrowing = replace(narrowing, recheck=recheck)
    return Function(graph, samples, Reduced(recheck, in_fp32.driver), tolerance=_BETWEEN_ENGINES, narrowing=narrowing)


def judged_again(function: Function, metric: Metric, timeout: float) -> Function:
    """An artifact's function in reduced precision, held to this metric on the samples that it has kept."""
    assert function.narrowing
    assert function.tolerance
    with Worker(timeout=timeout) as worker:
        results = worker.call(_results, function.graph, [sample.inputs for sample in function.samples])
    if problem := metric.problem(results, function.samples):
        raise CheckError(f"On the samples that the artifact keeps, {problem}.")
    bound = Bound(function.tolerance, metric, recheck=function.narrowing.recheck, unordered=function.unordered)
    return replace(function, driver=bound, narrowing=bound.recorded_in(function.narrowing, results, function.samples))


def _results(graph: Graph, batches: Sequence[Arrays]) -> list[dict[str, Array]]:
    return list(Probe(scratch_folder() / "probe").run(graph.load(), batches))


def _less_harmful(layers: Sequence[str], harms: Mapping[str, float]) -> list[str]:
    ranked = sorted(layers, key=harms.__getitem__)
    goal = _NOISE_LEFT_BY_A_STEP * sum(harms[layer] for layer in ranked)
    ranked.pop()
    while sum(harms[layer] for layer in ranked) > goal:
        ranked.pop()
    return ranked


class _Workbench:
    """The worker's side."""

    def __init__(
        self, export: Export, precision: str, bound: Bound, calibration: Calibration | None, workspace: Path
    ) -> None:
        self._bound, self._workspace = bound, workspace
        self._other_sizes = export.samples if export.signature.is_dynamic or export.part else ()
        fold(model := export.graph.load())
        start = read_weights(export.state.path) if export.state else {}
        graph, probe = save_graph(model, workspace), Probe(scratch_folder() / "probe", export.main().driver, start)

        def in_fp32(batches: Sequence[Arrays]) -> list[Sample]:
            batches = batches[: max(2, _MOST_BYTES_HELD_OUT // bytes_of(export.samples[0]))]
            results = probe.run(graph.load(), batches)
            return [Sample(dict(batch), result) for batch, result in zip(batches, results, strict=True)]

        self._scheme: Scheme
        if precision == "int8" and calibration:
            self._ranking, self._held_out = in_fp32(calibration.for_ranking), in_fp32(calibration.held_out)
            self._scheme = integer = Integer(graph, calibration.for_ranges, probe, workspace)
            # Without VNNI, x86 adds pairs of products in 16 bits, which weights of the full eight can overflow.
            noises = {}
            for largest in (127, 63):
                integer.largest_weight = largest
                noises[largest] = self._noise(integer.layers)
            integer.largest_weight = min(noises, key=noises.__getitem__)
        elif precision in BLOCK_BITS:
            self._scheme = Blocks(graph, BLOCK_BITS[precision], calibration.for_ranges if calibration else (), probe)
            self._ranking, self._held_out = [*export.samples[:2]], [*export.samples]
            if calibration:
                self._ranking, self._held_out = in_fp32(calibration.for_ranking), in_fp32(calibration.held_out)
        else:
            real = calibration or Calibration([], [], [])
            self._ranking = [*export.samples[:2], *in_fp32(real.for_ranking[:2])]
            self._held_out = [*export.samples, *in_fp32(real.held_out[:_MOST_BATCHES_FOR_FLOATS])]
            for_ranges = [*(sample.inputs for sample in export.samples), *real.for_ranges]
            self._scheme = Half(graph, for_ranges, probe) if precision == "fp16" else Bf16(graph, probe)

    def layers(self) -> list[str]:
        return list(self._scheme.layers)

    def held_out(self) -> list[Sample]:
        return self._held_out

    def run(self, layers: Collection[str]) -> list[dict[str, Array]]:
        return self._scheme.run(layers, (sample.inputs for sample in self._held_out))

    def set_compact(self, compact: bool) -> bool:
        """False if the scheme has no such choice."""
        if isinstance(self._scheme, Integer):
            self._scheme.compact = compact
        return isinstance(self._scheme, Integer)

    def harm(self, layer: str) -> float:
        return self._noise([layer])

    def finish(self, layers: Collection[str]) -> tuple[Graph, Narrowing, list[dict[str, Array]]]:
        """Generated inputs say nothing of accuracy, but do show that it runs at each size. Also gives those results."""
        scheme, others = self._scheme, self._other_sizes
        results = scheme.run(layers, (sample.inputs for sample in others)) if others else []
        for result, expected in zip(results, self._bound.recheck.exact(others), strict=True):
            if problem := compare([result], [expected], ANY_FINITE_ERROR).problem:
                raise CheckError(f"At another size of its dynamic axes, {problem}.")
        named = scheme.nodes_in if isinstance(scheme, Blocks | Bf16) else list
        in_float = (*scheme.unfit, *named(layer for layer in scheme.layers if layer not in layers))
        return save_graph(scheme.narrowed(layers), self._workspace), Narrowing(len(named(layers)), in_float), results

    def _noise(self, layers: Collection[str]) -> float:
        return self._bound.noise(self._scheme.run(layers, (sample.inputs for sample in self._ranking)), self._ranking)
