"""Does everything that needs the model itself, in whichever process holds it."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any, Generic, TypeVar, TypeVarTuple, cast

import numpy as np
import onnx_ir as ir

from accelc import __version__
from accelc.graph.analysis import has_sizes_from_data, index_limits, peak_bytes
from accelc.graph.canonical import make_canonical
from accelc.graph.noise import take_noise_as_input
from accelc.graph.store import Graph, open_graph, save_graph
from accelc.runtime.errors import AccelcWarning, InputError, engine_errors
from accelc.runtime.functions import MAIN, Driver
from accelc.runtime.manifest import ModelInfo
from accelc.runtime.memory import require_memory, require_room_for_inputs
from accelc.runtime.noise import NOISE, new_pool
from accelc.runtime.tensors import Array, Arrays, Sample, Signature, TensorSpec
from accelc.sources.export import Export, Function
from accelc.sources.framework import FrameworkModel, ModuleCall, OperatorCall, Run, model_errors
from accelc.sources.layouts import Layout, plan_layouts
from accelc.sources.options import SourceOptions
from accelc.sources.origins import Origin
from accelc.sources.real_samples import RealSamples
from accelc.sources.samples import (
    Sizes,
    copy_of,
    make_samples,
    not_dynamic,
    plain_inputs,
    probe_sizes,
    run_sample,
    settle_doubts,
)
from accelc.sources.saved import Saved
from accelc.sources.stateless import require_no_state
from accelc.support.cache import Cache
from accelc.support.files import short_hash
from accelc.support.timing import time_calls
from accelc.workers.connection import Remote

_REVISION = 3  # raise it when a change to the exporters or passes changes the canonical graph


@dataclass(frozen=True)
class _CachedExport:
    """What a conversion left, besides its graph's files."""

    graph_name: str
    former_structure: str
    doubtful_sizes: dict[str, list[int]]
    notices: list[str]


@dataclass(frozen=True)
class UncheckedExport:
    export: Export
    layout: Layout
    was_cached: bool


class ModelHost:
    def __init__(self, origin: Origin, example_inputs: object, options: SourceOptions) -> None:
        self._origin, self._options = origin, options
        self._model: FrameworkModel = origin.load(example_inputs, options)
        self._fingerprint = self._model.fingerprint()
        self._cache = Cache("exports", self._fingerprint)  # one folder, in which the graphs share their weights
        planned = plan_layouts(self._model.inputs, options)
        self._real = RealSamples(self._model, planned[0], options)
        self._layouts = [self._real.fitted(layout) for layout in planned]
        for layout in self._layouts:
            require_room_for_inputs(str(layout), [item.sizes for item in layout.inputs])
        self._dropped: dict[object, dict[str, Array]] = {}
        self._held: list[Arrays] = []

    def info(self) -> ModelInfo:
        model = self._model
        return replace(
            self._origin.info(self._options, model.framework, model.version, self._fingerprint),
            classes=model.classes(), preprocessing=self._real.preprocessing, multi_label=model.is_multi_label(),
        )  # fmt: skip

    def count(self) -> int:
        return len(self._layouts)

    def export(self, index: int, may_reuse: bool) -> UncheckedExport:
        layout = self._layouts[index]
        other_sizes: list[Sizes] = []
        if layout.varying:
            with self._model.running() as run:
                run_sample(run, layout, plain_inputs(layout))
                layout, other_sizes = probe_sizes(run, layout)
        tools = (_REVISION, __version__, self._model.version, *map(version, ("onnx", "onnx-ir", "onnxscript")))
        key = short_hash(repr((tools, layout.specs, layout.varying)))
        if cached := self._cache.find(key, _CachedExport) if may_reuse else None:
            kept = cached[0]
            graph = replace(open_graph(self._cache.folder / kept.graph_name), former_structure=kept.former_structure)
        else:
            graph, kept = self._convert(layout, other_sizes)
            self._cache.add(key, kept, graph.files)
        for notice in kept.notices:
            warnings.warn(notice, AccelcWarning, 2)
        model = graph.load()
        self._real.scale_for(model, layout)
        require_memory(f"Running the model on {layout}", 2 * peak_bytes(model), "Give a smaller shape or batch.")
        with self._model.running() as run:
            layout, doubtful = settle_doubts(run, layout, kept.doubtful_sizes)
            other_sizes += [sizes for sizes in doubtful if sizes not in other_sizes]
            samples = make_samples(run, layout, other_sizes, index_limits(model), self._real.batches)
        signature = _signature(model, layout, samples)
        if has_sizes_from_data(model) and self._options.inputs is None and _has_sizes_of_its_own(signature):
            warnings.warn(
                "The size of an output depends on the data, so generated inputs may mislead both the check and the "
                "timing. Give real ones with --inputs.", AccelcWarning, 2,
            )  # fmt: skip
        main = Function(graph, tuple(self._without_dropped(sample, signature) for sample in samples))
        return UncheckedExport(Export({MAIN: main}, signature), layout, cached is not None)

    def export_for_inference(self, index: int, may_reuse: bool) -> UncheckedExport:
        unchecked = self.export(index, may_reuse)
        if index == 0 and may_reuse:
            require_no_state(self._model, unchecked.layout)
        export, model = unchecked.export, unchecked.export.graph.load()
        main = replace(export.main(), driver=Driver(unordered=export.main().unordered))
        if draws := take_noise_as_input(model):
            with engine_errors("The exported graph cannot be tidied"):
                make_canonical(model, {name for name, value in model.graph.initializers.items() if _is_weight(value)})
            pooled = [sample.inputs | {NOISE: new_pool(draws, seed)} for seed, sample in enumerate(main.samples)]
            with self._running() as run:
                samples = tuple(Sample(feeds, copy_of(run(feeds))) for feeds in pooled)
            main = replace(main, graph=save_graph(model, self._cache.folder), samples=samples)
        return replace(
            unchecked, export=replace(export.with_main(main), signature=replace(export.signature, draws=draws))
        )

    def run_each(self, inputs: Mapping[str, Arrays]) -> dict[str, Sample]:
        """Those that the model refuses are left out."""
        samples = {}
        with self._running() as run:
            for kind, feeds in inputs.items():
                with suppress(InputError):
                    samples[kind] = Sample(dict(feeds), copy_of(run(feeds)))
        return samples

    def operator_calls(self, feeds: Arrays) -> list[OperatorCall]:
        with model_errors("The model cannot be traced"), self._model.running() as run:
            return self._model.operator_calls(self._drawing(run, feeds), self._complete(feeds, with_noise=True))

    def hold(self, feeds: Arrays) -> int:
        """Keeps inputs here for `time`, under the number that it gives."""
        self._held.append(self._complete(feeds))
        return len(self._held) - 1

    def time(self, held: int, calls: int) -> list[float]:
        with engine_errors(f"{self._model.framework} failed"), self._timed_call(held) as call:
            return time_calls(call, calls)

    def saved(self, feeds: Arrays, xla: bool) -> Saved:
        """What `time` times, for a model of TensorFlow's."""
        return cast(Saved, cast(Any, self._model).saved(self._complete(feeds), xla))

    def trace(self, feeds: Arrays) -> list[ModuleCall]:
        with model_errors("The model cannot be traced"):
            return self._model.trace(self._complete(feeds))

    @contextmanager
    def _timed_call(self, held: int) -> Iterator[Callable[[], object]]:
        with self._model.serving() as run:
            yield partial(run, self._held[held])

    @contextmanager
    def _running(self) -> Iterator[Run]:
        """On a sample's inputs."""

        def call(feeds: Arrays) -> dict[str, Array]:
            with model_errors("The model itself fails"):
                return self._drawing(run, feeds)(self._complete(feeds, with_noise=True))

        with self._model.running() as run:
            yield call

    def _drawing(self, run: Run, feeds: Arrays) -> Run:
        return self._model.with_pool(run) if NOISE in feeds else run

    def _convert(self, layout: Layout, other_sizes: Sequence[Sizes]) -> tuple[Graph, _CachedExport]:
        # Exporters take a size of one for a constant.
        larger = {name: size for sizes in other_sizes for name, size in sizes.items() if layout.varying[name].size == 1}
        traced = layout.resized(larger)
        example = plain_inputs(traced)
        try:
            conversion = self._model.convert(layout, example)
        except InputError:
            with self._model.running() as run:
                run_sample(run, traced, example)  # if the model fails too, its own error says more
            require_no_state(self._model, layout)
            raise
        model = conversion.model
        _require_dynamic(model, layout)
        with engine_errors("The exported graph cannot be tidied"):
            make_canonical(model, conversion.parameters)
        used = {value.name for value in model.graph.inputs}
        notices = [
            f"Input {item.name!r} was dropped: no output depends on it."
            for item in layout.inputs
            if item.name not in used
        ]
        graph = save_graph(model, self._cache.folder)
        return graph, _CachedExport(
            graph.name, graph.former_structure, conversion.doubtful_sizes, [*conversion.notices, *notices]
        )

    def _without_dropped(self, sample: Sample, signature: Signature) -> Sample:
        inputs = {spec.name: sample.inputs[spec.name] for spec in signature.inputs}
        self._dropped[_shapes(inputs)] = {name: array for name, array in sample.inputs.items() if name not in inputs}
        return Sample(inputs, sample.outputs)

    def _complete(self, feeds: Arrays, with_noise: bool = False) -> dict[str, Array]:
        """The framework still wants the inputs that the graph does without."""
        dropped = self._dropped.get(_shapes(feeds), next(iter(self._dropped.values())))
        return {name: np.array(array) for name, array in {**dropped, **feeds}.items() if with_noise or name != NOISE}


Hosted = TypeVar("Hosted")
"""It has the `info`, `count`, `hold` and `time` of a `ModelHost`."""
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


@dataclass(frozen=True)
class InProcess(Generic[Hosted]):
    """A host that is called as one in a worker is."""

    host: Hosted

    def call(self, function: Callable[[Hosted, *Arguments], Result], *arguments: *Arguments) -> Result:
        return function(self.host, *arguments)


HostHandle = Remote[Hosted] | InProcess[Hosted]


def _shapes(feeds: Arrays) -> object:
    return frozenset((name, array.shape) for name, array in feeds.items() if name != NOISE)


def _is_weight(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point() and bool(value.shape)


def _require_dynamic(model: ir.Model, layout: Layout) -> None:
    shapes = {value.name: value.shape for value in model.graph.inputs}
    for item in layout.inputs:
        for axis, size in zip(item.axes, shapes.get(item.name) or (), strict=False):
            if axis.varies and isinstance(size, int):
                raise not_dynamic(layout, str(axis.name), "the model's code fixes its size.")


def _signature(model: ir.Model, layout: Layout, samples: Sequence[Sample]) -> Signature:
    used = {value.name for value in model.graph.inputs}
    inputs = tuple(spec for spec in layout.specs if spec.name in used)
    sizes = {
        axis: [sample.inputs[spec.name].shape[index] for sample in samples]
        for spec in inputs for index, axis in enumerate(spec.shape) if isinstance(axis, str)
    }  # fmt: skip
    may_vary = has_sizes_from_data(model)
    outputs = tuple(_output_spec(value, samples, sizes, may_vary) for value in model.graph.outputs)
    ranges = {name: axis.range for name, axis in layout.varying.items() if axis.range and name in sizes}
    return Signature(inputs, outputs, ranges)


def _output_spec(value: ir.Value, samples: Sequence[Sample], sizes: dict[str, list[int]], may_vary: bool) -> TensorSpec:
    """An axis has an input's name if it followed that in every sample."""
    arrays = [sample.outputs[str(value.name)] for sample in samples]
    inferred = list(value.shape or ())
    shape: list[int | str] = []
    for index, seen in enumerate(map(list, zip(*(array.shape for array in arrays), strict=False))):
        symbol = inferred[index] if len(inferred) == arrays[0].ndim else None
        if len(set(seen)) == 1 and (isinstance(symbol, int) or not may_vary):
            shape.append(seen[0])
        else:
            followed = sorted((name for name in sizes if sizes[name] == seen), key=lambda name: name != str(symbol))
            shape.append(followed[0] if followed else re.sub(r"\W+", "_", f"{value.name}_axis{index}"))
    return TensorSpec(str(value.name), tuple(shape), arrays[0].dtype)


def _has_sizes_of_its_own(signature: Signature) -> bool:
    known = {axis for spec in signature.inputs for axis in spec.shape}
    return any(isinstance(axis, str) and axis not in known for spec in signature.outputs for axis in spec.shape)
