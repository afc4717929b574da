"""Runs PyTorch's exporters, and puts their names and failures in the user's terms."""

import ast
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch
from onnxscript.function_libs.torch_lib.registration import default_registry

from accelc.graph.canonical import OPSET, name_ends
from accelc.graph.edits import MODULE, SOURCE_OPERATOR
from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Arrays
from accelc.sources.framework import Conversion
from accelc.sources.layouts import Layout
from accelc.sources.pytorch.failures import export_error, source_operator
from accelc.sources.pytorch.scripted import placeholders, spell_out
from accelc.sources.pytorch.translations import TABLE, own_decompositions, own_functions, own_translations_first

Outputs = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]

_PREFIX = "wrapped"

logger = logging.getLogger(__name__)


class _Positional(torch.nn.Module):
    """Tensors in and out by position, which is all that the exporters handle well. It notes the outputs' names."""

    def __init__(self, module: torch.nn.Module, outputs: Outputs, input_names: list[str]) -> None:
        super().__init__()
        self.add_module(_PREFIX, module)
        self.training = False
        names: list[str] = []

        def call(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            with own_functions():
                named = outputs(dict(zip(input_names, tensors, strict=True)))
            names[:] = named
            return tuple(named.values())

        self.call = call
        self.output_names: Callable[[], list[str]] = lambda: names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.call(*tensors)


def export_module(module: torch.nn.Module, outputs: Outputs, layout: Layout, example: Arrays) -> Conversion:
    flat = _Positional(module, outputs, list(example))
    tensors = tuple(torch.from_numpy(array.copy()) for array in example.values())
    export = _export_by_tracing if any(map(_needs_tracing, module.modules())) else _export
    try:
        with _quiet() as guesses:
            model, doubtful = export(flat, tensors, layout)
    except InputError:
        raise
    except Exception as error:
        raise export_error(error) from error
    parameters = _restore_parameter_names(model, module)
    name_ends(model, list(example), flat.output_names())
    return Conversion(model, parameters, doubtful, _frozen_choices(guesses))


def _frozen_choices(guesses: list[warnings.WarningMessage]) -> tuple[str, ...]:
    """The tracing exporter takes whichever branch the example took. PyTorch's own libraries allow for that."""
    places = [
        f"{item.filename}, line {item.lineno}" for item in guesses
        if "Python boolean" in str(item.message) and not {"torch", "torchvision"} & set(Path(item.filename).parts)
    ]  # fmt: skip
    return tuple(
        f"{place} makes a choice in Python on a tensor, and the export holds only the branch that the example took."
        for place in dict.fromkeys(places)
    )


def _export(
    flat: _Positional, tensors: tuple[torch.Tensor, ...], layout: Layout
) -> tuple[ir.Model, dict[str, list[int]]]:
    axes = tuple(
        {i: torch.export.Dim.AUTO for i, axis in enumerate(item.axes) if axis.varies} for item in layout.inputs
    )
    model, program = _program(flat, tensors, (axes,) if layout.varying else None)
    _note_origins(model, program)
    _refuse_complex_outputs(program)
    ranges = {str(symbol): bounds for symbol, bounds in program.range_constraints.items()}
    names = _name_axes(model, layout)
    return model, {name: _just_outside(ranges[symbol]) for symbol, name in names.items() if symbol in ranges}


def _program(
    flat: _Positional, tensors: tuple[torch.Tensor, ...], dynamic_shapes: Any
) -> tuple[ir.Model, torch.export.ExportedProgram]:
    with own_decompositions(), own_translations_first(), _without_misnamed_guards(), _listing_quickly():
        program = torch.onnx.export(
            flat, tensors, dynamic_shapes=dynamic_shapes,
            opset_version=OPSET, dynamo=True, optimize=False, verbose=False, custom_translation_table=TABLE,
        )  # fmt: skip
    if program is None or program.exported_program is None:
        raise RuntimeError("the exporter gave no program")
    return program.model, program.exported_program


@contextmanager
def _without_misnamed_guards() -> Iterator[None]:
    """PyTorch 2.9 writes checks of dynamic sizes that cannot find `*tensors`. They are no part of the graph."""
    unlift: Any = import_module("torch.export._unlift")
    if hasattr(unlift, "_force_gm_signature_match"):
        yield
        return
    stock = unlift._convert_guards_code_to_fn
    unlift._convert_guards_code_to_fn = lambda _, paths: stock([], paths)
    try:
        yield
    finally:
        unlift._convert_guards_code_to_fn = stock


@contextmanager
def _listing_quickly() -> Iterator[None]:
    """For each export, ONNX Script would parse the source of its hundreds of translations, to learn their domains."""
    onnxscript: Any = import_module("torch.onnx._internal.exporter._registration").onnxscript_apis
    stock, onnxscript.get_torchlib_ops = onnxscript.get_torchlib_ops, _stock_translations
    try:
        yield
    finally:
        onnxscript.get_torchlib_ops = stock


def _stock_translations() -> list[SimpleNamespace]:
    import_module("onnxscript.function_libs.torch_lib.ops")  # which registers them
    return [
        SimpleNamespace(
            qualified_name=name, function=function, domain=function.opset.domain, name=function.name,
            is_complex=is_complex,
        )
        for name, found in default_registry.items() if not name.startswith("internal::")
        for is_complex, functions in ((False, found.overloads), (True, found.complex))
        for function in functions
    ]  # fmt: skip


def _note_origins(model: ir.Model, program: torch.export.ExportedProgram) -> None:
    operators = {step.name: source_operator(step) for step in program.graph.nodes if step.op == "call_function"}
    for node in model.graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if modules := [scope for scope in scopes if scope.startswith(f"{_PREFIX}.")]:
            node.metadata_props[MODULE] = modules[-1].removeprefix(f"{_PREFIX}.")
        if node.graph is model.graph and scopes and scopes[-1] in operators:  # a branch names its steps anew
            node.metadata_props[SOURCE_OPERATOR] = operators[scopes[-1]]


def _refuse_complex_outputs(program: torch.export.ExportedProgram) -> None:
    for step in program.graph.output_node().all_input_nodes:
        if isinstance(value := step.meta.get("val"), torch.Tensor) and value.is_complex():
            raise InputError(
                f"The model returns complex numbers, from {source_operator(step)}, and engines have only real ones.",
                "Return torch.view_as_real of them.",
            )


def _needs_tracing(part: torch.nn.Module) -> bool:
    """torch.export cannot read TorchScript, and torchvision's detectors are written for the older exporter."""
    return isinstance(part, torch.jit.ScriptModule) or type(part).__module__.startswith("torchvision.models.detection")


def _export_by_tracing(
    flat: _Positional, tensors: tuple[torch.Tensor, ...], layout: Layout
) -> tuple[ir.Model, dict[str, list[int]]]:
    names = [f"input.{index}" for index in range(len(tensors))]
    axes = {
        name: {index: str(axis.name) for index, axis in enumerate(item.axes) if axis.varies}
        for name, item in zip(names, layout.inputs, strict=True)
    }
    traced: Any = torch.jit.trace(flat, tensors, check_trace=False, strict=False)  # type: ignore[no-untyped-call]
    with tempfile.TemporaryDirectory(prefix="accelc-", ignore_cleanup_errors=True) as folder, placeholders():
        path = Path(folder) / "model.onnx"
        torch.onnx.export(
            traced, tensors, str(path), input_names=names, dynamic_axes=axes, opset_version=OPSET, dynamo=False,
            do_constant_folding=False, training=torch.onnx.TrainingMode.PRESERVE,
        )  # fmt: skip
        model = ir.external_data.load_to_model(ir.load(path))
    for node in model.graph.all_nodes():
        node.metadata_props[MODULE] = ".".join((node.name or "").split("/")[2:-1])
    spell_out(model, _export_function)
    present = {value.name: value for value in model.graph.inputs}  # it leaves out those that are not used
    model.graph.inputs[:] = [present.get(name) or ir.Value(name=name) for name in names]
    return model, {}


def _export_function(function: Callable[..., torch.Tensor], tensors: tuple[torch.Tensor, ...]) -> ir.Model:
    names = [str(index) for index in range(len(tensors))]
    flat = _Positional(torch.nn.Module(), lambda named: {"result": function(*named.values())}, names)
    return _program(flat, tensors, None)[0]


def _just_outside(bounds: Any) -> list[int]:
    below = [int(bounds.lower) - 1] if bounds.lower > 1 else []
    return below + ([int(bounds.upper) + 1] if bounds.upper < 1 << 31 else [])


def _name_axes(model: ir.Model, layout: Layout) -> dict[str, str]:
    """Gives the layout's name for each of the exporter's symbols."""
    names: dict[str, str] = {}
    for value, item in zip(model.graph.inputs, layout.inputs, strict=True):
        pairs = list(zip(value.shape or (), item.axes, strict=True))
        for size, axis in pairs:
            if not isinstance(size, int):
                names.setdefault(str(size), str(axis.name))
        value.shape = ir.Shape([size if isinstance(size, int) else axis.name for size, axis in pairs])
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(
                [size if isinstance(size, int) else names.get(str(size), size) for size in value.shape]
            )
    return names


def _restore_parameter_names(model: ir.Model, module: torch.nn.Module) -> frozenset[str]:
    """Gives the names of the weights and statistics, as against constants that the code makes."""
    state = module.state_dict()
    parameters = set()
    taken = {value.name: value for node in model.graph.all_nodes() for value in node.outputs}
    for name, value in tuple(model.graph.initializers.items()):
        own = name.removeprefix(f"{_PREFIX}.")
        if own in state and state[own].is_floating_point():
            if own in taken:
                taken[own].name = f"{own}.computed"
            value.name = own
            parameters.add(own)
    return frozenset(parameters)


@contextmanager
def _quiet() -> Iterator[list[warnings.WarningMessage]]:
    """The exporters print warnings about their insides, and on failure the whole graph. This keeps the tracer's."""
    loggers = [logging.getLogger(name) for name in ("torch", "torch.onnx", "torch.export", "onnxscript")]
    levels = [item.level for item in loggers]
    try:
        with warnings.catch_warnings(action="ignore", record=True) as kept, redirect_stderr(io.StringIO()) as printed:
            warnings.simplefilter("always", torch.jit.TracerWarning)  # type: ignore[attr-defined]
            for item in loggers:
                item.setLevel(logging.CRITICAL)
            yield kept
    finally:
        for item, level in zip(loggers, levels, strict=True):
            item.setLevel(level)
        logger.debug("The exporter printed:\n%s", printed.getvalue())
