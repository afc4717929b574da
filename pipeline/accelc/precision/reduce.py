"""Narrows a graph, then returns its most harmful layers to float until it is accurate enough."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from accelc.graph.fold import fold
from accelc.graph.store import save_graph
from accelc.precision.accuracy import Bound, agreement, noise
from accelc.precision.calibration import Calibration
from accelc.precision.half import Half
from accelc.precision.integer import Integer
from accelc.precision.probe import Probe
from accelc.runtime.compare import compare
from accelc.runtime.errors import CheckError, EngineError
from accelc.runtime.reduction import Narrowing
from accelc.runtime.tensors import Array, Arrays, Sample
from accelc.sources.export import Export, Function
from accelc.support import progress
from accelc.workers.server import scratch_folder
from accelc.workers.worker import Worker

_NOISE_LEFT_BY_A_STEP = 0.6
_MOST_BATCHES_FOR_FP16 = 8
_ANY_FINITE_ERROR = 1e6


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
    progress.step(f"{precision}: finding the range of each value")
    with Worker(timeout=timeout) as worker:
        bench = worker.keep(_Workbench, export, precision, calibration, workspace)
        narrow = bench.call(_Workbench.layers)
        if not narrow:
            raise EngineError(f"The model has no layer that {precision} applies to.")
        harms: dict[str, float] = {}
        while problem := bench.call(_Workbench.problem, narrow, bound.with_margin()):
            for number, layer in enumerate(() if harms else narrow, start=1):
                progress.step(f"{precision}: {problem}; weighing the harm of layer {number} of {len(narrow)}")
                harms[layer] = bench.call(_Workbench.harm, layer)
            if not (narrow := _less_harmful(narrow, harms)):
                raise CheckError(f"Even with only its least harmful layers in {precision}, {problem}.")
            progress.step(f"{precision}: judging it with {len(harms) - len(narrow)} of {len(harms)} layers in float")
        return bench.call(_Workbench.finish, narrow, bound)


def _less_harmful(layers: Sequence[str], harms: Mapping[str, float]) -> list[str]:
    ranked = sorted(layers, key=harms.__getitem__)
    goal = _NOISE_LEFT_BY_A_STEP * sum(harms[layer] for layer in ranked)
    ranked.pop()
    while sum(harms[layer] for layer in ranked) > goal:
        ranked.pop()
    return ranked


class _Workbench:
    """The worker's side."""

    def __init__(self, export: Export, precision: str, calibration: Calibration | None, workspace: Path) -> None:
        self._workspace = workspace
        self._other_sizes = export.samples if export.signature.is_dynamic else ()
        fold(model := export.graph.load())
        graph, probe = save_graph(model, workspace), Probe(scratch_folder() / "probe")

        def in_fp32(batches: Sequence[Arrays]) -> list[Sample]:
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
        else:
            real = calibration or Calibration([], [], [])
            self._ranking = [*export.samples[:2], *in_fp32(real.for_ranking[:2])]
            self._held_out = [*export.samples, *in_fp32(real.held_out[:_MOST_BATCHES_FOR_FP16])]
            self._scheme = Half(graph, [*(sample.inputs for sample in export.samples), *real.for_ranges], probe)
        self._results: Sequence[Arrays] = ()

    def layers(self) -> list[str]:
        return list(self._scheme.layers)

    def problem(self, layers: Collection[str], bound: Bound) -> str | None:
        self._results = self._scheme.run(layers, (sample.inputs for sample in self._held_out))
        return bound.judge(self._results, self._held_out).problem

    def harm(self, layer: str) -> float:
        return self._noise([layer])

    def finish(self, layers: Collection[str], bound: Bound) -> Function:
        """With the layers that were judged last."""
        scheme = self._scheme
        if self._other_sizes:  # generated inputs say nothing of accuracy, but do show that it runs at each size
            for result, sample in zip(
                scheme.run(layers, (s.inputs for s in self._other_sizes)), self._other_sizes, strict=True
            ):
                if problem := compare([result], [sample.outputs], _ANY_FINITE_ERROR).problem:
                    raise CheckError(f"At another size of its dynamic axes, {problem}.")
        narrowing = Narrowing(
            narrow_layers=len(layers),
            float_layers=(*scheme.unfit, *(layer for layer in scheme.layers if layer not in layers)),
            agreement=agreement(self._results, self._held_out) if bound.top1 else None,
        )
        graph = save_graph(scheme.narrowed(layers), self._workspace)
        return Function(graph, tuple(self._held_out), bound, tolerance=bound.tolerance, narrowing=narrowing)

    def _noise(self, layers: Collection[str]) -> float:
        return noise(self._scheme.run(layers, (sample.inputs for sample in self._ranking)), self._ranking)
