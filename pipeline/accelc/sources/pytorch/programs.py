"""Programs that torch.export made, which bring their own example inputs and dynamic axes."""

import inspect
from dataclasses import replace
from typing import Any

import torch

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import AxisRange
from accelc.sources.examples import Call, example_from_options
from accelc.sources.layouts import Input
from accelc.sources.open_axes import declared_inputs
from accelc.sources.options import SourceOptions
from accelc.sources.pytorch.model import TorchModel
from accelc.sources.pytorch.weights import load_weights


def adapt_program(program: torch.export.ExportedProgram, example: object, options: SourceOptions) -> TorchModel:
    module = program.module()
    for part in module.modules():
        part.training = False  # its mode was settled at export, and `eval` raises
    if options.weights:
        load_weights(module, options.weights, options.trust)
    if example is None and program.example_inputs is not None:
        args, kwargs = program.example_inputs
        names = list(inspect.signature(module.forward).parameters)
        example = {**dict(zip(names, args, strict=False)), **kwargs}
    call = Call(module.forward, example_from_options(module.forward, options) if example is None else example)
    return TorchModel(module, call, _declared_inputs(program, call))


def _declared_inputs(program: torch.export.ExportedProgram, call: Call) -> tuple[Input, ...]:
    names = program.graph_signature.user_inputs
    values = [node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder" and node.name in names]
    shapes = [value.shape for value in values if isinstance(value, torch.Tensor)]
    if [len(shape) for shape in shapes] != [array.ndim for array in call.examples.values()]:
        raise InputError(f"The example inputs do not fit the program, whose own are: {', '.join(map(str, names))}.")
    ranges = {str(symbol): _range(bounds) for symbol, bounds in program.range_constraints.items()}
    declared = declared_inputs([
        (name, array.dtype, [size if isinstance(size, int) else str(size) for size in shape])
        for (name, array), shape in zip(call.examples.items(), shapes, strict=True)
    ])  # fmt: skip
    inputs = []
    for item, shape in zip(declared, shapes, strict=True):
        array = call.examples[item.name]
        sizes = zip(item.axes, array.shape, shape, strict=True)
        axes = tuple(replace(axis, size=size, range=ranges.get(str(symbol))) for axis, size, symbol in sizes)
        inputs.append(replace(item, axes=axes, example=array))
    return tuple(inputs)


def _range(bounds: Any) -> AxisRange:
    # PyTorch records a lower bound of two for an axis that also takes one.
    return AxisRange(
        int(bounds.lower) if bounds.lower > 2 else 1, int(bounds.upper) if bounds.upper < 1 << 31 else None
    )
