"""An ONNX file. Its framework is ONNX Runtime on the file as it is: unoptimised for references, default for times."""

import hashlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir

from accelc.graph.canonical import OPSET
from accelc.graph.edits import MODULE
from accelc.graph.noise import take_noise_as_input
from accelc.graph.nonfinite import keep_nan
from accelc.graph.opsets import raise_opset
from accelc.graph.reference import UNOPTIMISED, in_this_process
from accelc.graph.store import Graph, save_graph
from accelc.graph.tidy import infer_shapes
from accelc.runtime.errors import AccelcWarning, EngineError, InputError
from accelc.runtime.noise import NOISE
from accelc.runtime.runner import Plan, Settings, runner_class
from accelc.runtime.runners.ort_builds import build_versions
from accelc.runtime.tensors import Array, Arrays
from accelc.sources.framework import Conversion, FrameworkModel, ModuleCall, Run
from accelc.sources.layouts import Declared, Layout, declared_inputs, with_examples
from accelc.sources.onnx.files import external_files, read_onnx
from accelc.sources.options import SourceOptions, parse_shape
from accelc.support.files import File


class OnnxFile(FrameworkModel):
    framework = "ONNX Runtime"

    def __init__(self, path: Path, example_inputs: object, options: SourceOptions) -> None:
        if options.weights:
            raise InputError(f"--weights is for PyTorch and Keras models, and {path} is an ONNX file.")
        (self.version,) = build_versions().values()
        self._path = path
        self._session = ExitStack()
        self._loaded: tuple[object, Run] | None = None
        model = read_onnx(path)
        self._files = [File.at(file) for file in (path, *external_files(model))]
        self._opset, self._ir_version = model.opset_imports[""], model.ir_version
        self.inputs = declared_inputs([self._declare(value, options) for value in model.graph.inputs])
        if example_inputs is not None:
            self.inputs = with_examples(self.inputs, example_inputs)

    def fingerprint(self) -> str:
        return hashlib.sha256("".join(file.sha256 for file in self._files).encode()).hexdigest()[:32]

    def convert(self, layout: Layout, example: Arrays) -> Conversion:
        model, notices = self._at_our_opset()
        for value, spec in zip(model.graph.inputs, layout.specs, strict=True):
            value.shape = ir.Shape(spec.shape)
        # Recorded shapes are those of the sizes that the file was made with, and often wrong for others.
        for node in model.graph.all_nodes():
            for value in node.outputs:
                value.shape = None
        parameters = frozenset(
            name for name, value in model.graph.initializers.items()
            if (tensor := value.const_value) is not None and tensor.dtype.is_floating_point() and _is_weight(value)
        )  # fmt: skip
        return Conversion(model, parameters, notices=notices)

    @contextmanager
    def running(self) -> Iterator[Run]:
        def run(feeds: Arrays) -> dict[str, Array]:
            is_finite = all(np.isfinite(array).all() for array in feeds.values() if array.dtype.kind == "f")
            changes = [take_noise_as_input] * (NOISE in feeds) + [_keep_nan] * (not is_finite)
            return self._runner(UNOPTIMISED, tuple(changes))(feeds)

        yield run

    @contextmanager
    def serving(self) -> Iterator[Run]:
        yield self._runner({})

    def trace(self, feeds: Arrays) -> list[ModuleCall]:
        model = read_onnx(self._path)
        ir.passes.common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        values = [value for node in model.graph for value in node.outputs if isinstance(value.type, ir.TensorType)]
        model.graph.outputs[:] = values
        with in_this_process(_saved(model)) as exposed:
            results = exposed.run(feeds)
        return [
            ModuleCall(
                node.metadata_props[MODULE], [], [results[str(v.name)] for v in node.outputs if v.name in results]
            )
            for node in model.graph
        ]

    def _runner(self, settings: Settings, changes: tuple[Callable[[ir.Model], object], ...] = ()) -> Run:
        if self._loaded is None or self._loaded[0] != (settings, changes):
            self._loaded = None
            self._session.close()  # first, so that a large model is not held twice
            run = self._load_changed(settings, changes) if changes else self._load(settings)
            self._loaded = (settings, changes), run
        return self._loaded[1]

    def _load_changed(self, settings: Settings, changes: Sequence[Callable[[ir.Model], object]]) -> Run:
        model = self._at_our_opset()[0]
        for change in changes:
            change(model)
        return self._start(model, settings)

    def _start(self, model: ir.Model, settings: Settings) -> Run:
        return self._session.enter_context(in_this_process(_saved(model), settings)).run

    def _load(self, settings: Settings) -> Run:
        try:  # the user's file as it lies, which nothing of accelc's has read or rewritten
            own = runner_class("ort", "cpu")(self._path.parent, Plan("ort", "cpu", self._path.name, settings=settings))
            return self._session.enter_context(closing(own)).run
        except EngineError as error:
            refusal = error
        # The file may be fine but for versions that this ONNX Runtime is too old or too new for.
        try:
            return self._start(read_onnx(self._path), settings)
        except EngineError:
            try:
                runner = self._start(self._at_our_opset()[0], settings)
            except EngineError:
                raise InputError(
                    f"ONNX Runtime {self.version} cannot load {self._path} (opset {self._opset}, IR version "
                    f"{self._ir_version}). {refusal.message}"
                ) from refusal
        warnings.warn(
            f"ONNX Runtime {self.version} cannot run opset {self._opset} of {self._path.name}, so the reference "
            f"outputs come from its conversion to opset {OPSET}, which nothing checks.", AccelcWarning, 2,
        )  # fmt: skip
        return runner

    def _at_our_opset(self) -> tuple[ir.Model, tuple[str, ...]]:
        model = read_onnx(self._path)
        try:
            if self._opset < OPSET:
                model = raise_opset(model, OPSET)
            elif self._opset > OPSET:
                from accelc.graph.opsets import lower_opset

                lower_opset(model, OPSET)
        except EngineError as error:
            notice = f"{self._path.name} stays at opset {self._opset}, where engines prefer {OPSET}. {error.message}"
            return read_onnx(self._path), (notice,)
        return model, ()

    def _declare(self, value: ir.Value, options: SourceOptions) -> Declared:
        name = str(value.name)
        if value.shape is not None:
            shape = [(size if size > 0 else None) if isinstance(size, int) else size.value for size in value.shape]
        elif sizes := next((s.sizes for s in map(parse_shape, options.shapes) if s.name in (name, None)), None):
            shape = [None] * len(sizes)
        else:
            raise InputError(f"{self._path} does not say what shape {name!r} has.", f"Give it with --shape {name}=...")
        return name, np.dtype(value.dtype.numpy() if value.dtype else np.float32), shape


def _keep_nan(model: ir.Model) -> None:
    """ONNX Runtime would turn some into numbers, which is not what the file means."""
    infer_shapes(model)
    keep_nan(model)


def _is_weight(value: ir.Value) -> bool:
    """As against a number in a formula, or the scales of a resize."""
    is_scalar = value.const_value is not None and not value.const_value.shape.rank()
    return not is_scalar and all(node.op_type != "Resize" for node in value.consumers())


def _saved(model: ir.Model) -> Graph:
    return save_graph(model, Path(tempfile.mkdtemp()))  # within the worker's own folder, which goes when it does
