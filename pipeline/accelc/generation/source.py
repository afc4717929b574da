"""Opens a model that generates as a `Source`, with an export for each of its networks, checked against PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from accelc import __version__
from accelc.generation.options import GenerationOptions, refuse_unused
from accelc.graph.reference import UNOPTIMISED
from accelc.graph.store import Graph, open_graph, save_graph
from accelc.runtime.compare import DEFAULT_TOLERANCE
from accelc.runtime.errors import CheckError, InputError, engine_errors
from accelc.runtime.files import atomic_write, write_arrays
from accelc.runtime.functions import MAIN, Driver
from accelc.runtime.generation.steps import Steps, has_cache
from accelc.runtime.inputs.text import TOKENIZER
from accelc.runtime.manifest import Findings, ModelInfo
from accelc.runtime.runner import NEXT, Plan
from accelc.runtime.tensors import Arrays, Signature, TensorSpec
from accelc.sources.export import Export, Function
from accelc.sources.framework import is_pipeline, model_errors
from accelc.sources.host import HostHandle
from accelc.sources.options import SourceOptions
from accelc.sources.origins import Origin
from accelc.sources.source import Source, open_hosted
from accelc.support import progress
from accelc.support.cache import Cache
from accelc.support.files import File, short_hash
from accelc.support.timing import time_calls
from accelc.workers.runner import START, RemoteRunner

if TYPE_CHECKING:
    from accelc.generation.parts import Generative, Part

_REVISION = 1  # raise it when a change to the parts or their passes changes a graph
_DEEP_TOLERANCE = 1e-3
"""Dozens of layers, with a few huge activations among them, round more than the usual bound allows for."""


def open_generation(
    model: object, example_inputs: object | None, options: SourceOptions, generation: GenerationOptions
) -> Source:
    """`model` is a MODEL argument, which is loaded in a worker, or a live model, which is left as it was."""
    refuse_unused(options)
    make_host = partial(GenerationHost, generation=generation)
    return open_hosted(model, example_inputs, options, make_host, partial(_checked_part, options, generation))


def _checked_part(
    options: SourceOptions,
    generation: GenerationOptions,
    host: HostHandle["GenerationHost"],
    info: ModelInfo,
    index: int,
) -> Export:
    part = host.call(GenerationHost.name, index)
    progress.step(f"Exporting the {part} of {info.name}")
    export = host.call(GenerationHost.export, index)
    progress.step(f"Checking the {part} against {info.framework}")
    function, plan = export.main(), Plan("ort", "cpu", export.graph.name, settings=UNOPTIMISED)
    files = function.graph.files | ({START: export.state} if export.state else {})
    with RemoteRunner(plan, files, timeout=options.timeout) as runner:
        verdict = runner.check(function.driver, function.samples, function.tolerance or options.tolerance)
    if verdict.problem:
        hint = "If the difference is only rounding, raise --tolerance."
        raise CheckError(f"The export of the {part} does not match {info.framework}: {verdict.problem}.", hint)
    if generation.calibrates:
        progress.step(f"Preparing what the {part} is calibrated on")
        return replace(export, calibration=host.call(GenerationHost.calibration, index))
    return export


@dataclass(frozen=True)
class _CachedGraph:
    name: str


class GenerationHost:
    def __init__(self, origin: Origin, _: object, options: SourceOptions, generation: GenerationOptions) -> None:
        self._options = options
        self._model = _generative(origin, options, generation)
        from accelc.sources.pytorch.model import TorchModel, fingerprint_of

        with self._ready():
            self._parts = self._model.parts()
        fingerprint = short_hash(repr([fingerprint_of(module) for module in self._model.modules]))
        tokenizer = self._model.tokenizer()
        self._info = replace(
            origin.info(options, TorchModel.framework, TorchModel.version, fingerprint),
            preprocessing={TOKENIZER: tokenizer} if tokenizer else {}, generation=self._model.description(),
        )  # fmt: skip
        self._cache = Cache("exports", fingerprint)
        self._held: list[Callable[[], object]] = []

    def info(self) -> ModelInfo:
        return self._info

    def count(self) -> int:
        return len(self._parts)

    def name(self, index: int) -> str:
        return self._parts[index].name

    def export(self, index: int) -> Export:
        part = self._parts[index]
        with self._ready():
            graph = self._graph(part)
            with model_errors("The model itself fails"):
                samples = tuple(part.samples())
        signature = _signature(part, graph.load())
        function = Function(graph, samples, Steps(signature) if has_cache(signature) else Driver())
        if self._options.tolerance == DEFAULT_TOLERANCE:
            function = function.with_findings(Findings(_DEEP_TOLERANCE))
        working = function.driver.cache_bytes if isinstance(function.driver, Steps) else 0
        return Export({MAIN: function}, signature, self._saved(part.start), working, part=part.name)

    def calibration(self, index: int) -> Any:
        with self._ready(), model_errors("The model itself fails"):
            return self._model.calibration(self._parts[index].name)

    def hold(self, feeds: Arrays) -> int:
        """Keeps a call here for `time`, under the number that it gives. The inputs' names tell which part is meant."""
        from accelc.generation.parts import on_arrays

        part = max(self._parts, key=lambda each: len(each.example.keys() & feeds.keys()))
        with engine_errors("PyTorch failed"), self._evaluating():
            self._held.append(part.timed(feeds) if part.timed else partial(on_arrays, part.outputs, feeds))
        return len(self._held) - 1

    def time(self, held: int, calls: int) -> list[float]:
        with engine_errors("PyTorch failed"), self._evaluating():
            return time_calls(self._held[held], calls)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        from accelc.sources.pytorch.model import evaluating

        with ExitStack() as stack:
            for module in self._model.modules:
                stack.enter_context(evaluating(module))
            yield

    @contextmanager
    def _ready(self) -> Iterator[None]:
        with self._evaluating(), self._model.ready():
            yield

    def _graph(self, part: "Part") -> Graph:
        tools = (_REVISION, __version__, self._info.framework_version, *map(version, ("onnx", "onnx-ir", "onnxscript")))
        key = short_hash(repr((tools, part.name, part.layout.specs, part.ranges)))
        if cached := self._cache.find(key, _CachedGraph):
            return open_graph(self._cache.folder / cached[0].name)
        graph = save_graph(part.convert(), self._cache.folder)
        self._cache.add(key, _CachedGraph(graph.name), graph.files)
        return graph

    def _saved(self, start: Arrays | None) -> File | None:
        if start is None:
            return None
        with atomic_write(path := self._cache.folder / "start.npz") as partial_path:
            write_arrays(partial_path, start)
        return File.at(path)


def _generative(origin: Origin, options: SourceOptions, generation: GenerationOptions) -> "Generative":
    model: Any = origin.build(options) if origin.build else None
    if not (is_pipeline(model) or hasattr(model, "can_generate")):
        raise InputError(
            f"{origin.name} is neither a Transformers model nor a diffusers pipeline, which --generate takes.",
            "Give hf:ORG/NAME, such a model's folder, or file.py:name.",
        )
    if is_pipeline(model):
        from accelc.generation.pipelines import DiffusersPipeline

        if generation.context or generation.calibration or options.weights:
            raise InputError("A diffusers pipeline has no use for --context, --calibration or --weights.")
        return DiffusersPipeline(model, options, origin.is_ours)
    from accelc.generation.decoders import TransformersModel
    from accelc.sources.pytorch.adapter import prepared

    if options.shapes:
        raise InputError("With --generate, --shape is the size of a diffusion model's images.", "Use --context.")
    return TransformersModel(
        prepared(model, options, origin.is_ours), generation, options.tokenizer or options.nearby_tokenizer
    )


def _signature(part: "Part", model: ir.Model) -> Signature:
    if [value.name for value in model.graph.inputs] != list(part.example):
        raise InputError(f"The {part.name} ignores some of its inputs, so accelc cannot generate with it.")

    def spec_of(value: ir.Value) -> TensorSpec:
        assert value.dtype is not None
        shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape or ())
        return TensorSpec(str(value.name), shape, value.dtype.numpy())

    outputs = (spec_of(value) for value in model.graph.outputs if not str(value.name).startswith(NEXT))
    return Signature(part.layout.specs, tuple(outputs), part.ranges)
