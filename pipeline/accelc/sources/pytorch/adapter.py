"""Readies a PyTorch module or exported program, its weights and its example inputs, as the options ask."""

import copy
import inspect
import math
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.tensors import AxisRange
from accelc.sources.examples import ExampleCall, example_from_options, map_tensors, to_numpy
from accelc.sources.layouts import Layout, ModelInput, declared_inputs
from accelc.sources.options import SourceOptions
from accelc.sources.pytorch.files import load_weights
from accelc.sources.pytorch.model import TorchModel, forward_of
from accelc.sources.samples import plain_inputs, run_sample, varied_inputs

_NARROW = (torch.float16, torch.bfloat16)


def adapt_pytorch(module: Any, example: object, options: SourceOptions, is_ours: bool) -> TorchModel:
    """`is_ours` says that the module may be changed. Otherwise any change is made to a copy."""
    if isinstance(module, torch.export.ExportedProgram):
        return _adapt_program(module, example, options)
    module = prepared(module, options, is_ours)
    is_guessed = example is None
    example = example_from_options(forward_of(module), options) if example is None else example
    types = {tensor.dtype for tensor in module.parameters()}
    if torch.float32 in types and torch.float64 not in types:
        example = _with_floats_as(example, np.float32)
    model = TorchModel(module, ExampleCall(forward_of(module), example))
    if is_guessed and options.inputs is None and _has_table(module) and not _runs(model):
        model = TorchModel(module, ExampleCall(forward_of(module), _with_floats_as(example, np.int64, 0)))
    if options.random_weights and not options.weights:
        _calibrate_random_weights(model)
    return model


def prepared(module: Any, options: SourceOptions, is_ours: bool) -> Any:
    """With the weights that were asked for, in fp32 or wider, on the CPU."""
    module = _unwrapped(module)
    if options.weights:
        load_weights(module, options.weights, options.trust)
    tensors = [*module.parameters(), *module.buffers()]
    is_narrow = any(tensor.dtype in _NARROW for tensor in tensors)
    if is_narrow or any(tensor.device.type != "cpu" for tensor in tensors):
        module = (module if is_ours else copy.deepcopy(module)).cpu()
    if is_narrow:
        warnings.warn("The model's 16-bit weights are widened to fp32. Use --precision for fp16.", AccelcWarning, 2)
        module = module.float()
    return module


def _unwrapped(module: Any) -> torch.nn.Module:
    """Without the wrappers of torch.compile and data parallelism, which would show in every parameter's name."""
    while True:
        if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif hasattr(module, "_orig_mod"):
            module = module._orig_mod
        else:
            unwrapped: torch.nn.Module = module
            return unwrapped


def _with_floats_as(example: object, dtype: type, factor: int = 1) -> object:
    def change(_: str, tensor: Any) -> Any:
        array = to_numpy(tensor)
        return np.asarray(array * factor, dtype) if array.dtype.kind == "f" else array

    return map_tensors(example, change)


def _has_table(module: torch.nn.Module) -> bool:
    return any("Embedding" in getattr(part, "original_name", type(part).__name__) for part in module.modules())


def _runs(model: TorchModel) -> bool:
    try:
        with model.running() as run:
            run_sample(run, Layout(model.inputs), plain_inputs(Layout(model.inputs)))
    except InputError:
        return False
    return True


def _adapt_program(program: torch.export.ExportedProgram, example: object, options: SourceOptions) -> TorchModel:
    """It brings its own example inputs and dynamic axes."""
    module = program.module()
    for part in module.modules():
        part.training = False  # its mode was settled at export, and `eval` raises
    if options.weights:
        load_weights(module, options.weights, options.trust)
    if example is None and program.example_inputs is not None:
        args, kwargs = program.example_inputs
        names = list(inspect.signature(module.forward).parameters)
        example = {**dict(zip(names, args, strict=False)), **kwargs}
    call = ExampleCall(module.forward, example_from_options(module.forward, options) if example is None else example)
    return TorchModel(module, call, _declared_inputs(program, call))


def _declared_inputs(program: torch.export.ExportedProgram, call: ExampleCall) -> tuple[ModelInput, ...]:
    names = program.graph_signature.user_inputs
    values = [node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder" and node.name in names]
    shapes = [value.shape for value in values if isinstance(value, torch.Tensor)]
    if [len(shape) for shape in shapes] != [array.ndim for array in call.examples.values()]:
        raise InputError(f"The example inputs do not fit the program, whose own are: {', '.join(map(str, names))}.")
    ranges = {str(symbol): _axis_range(bounds) for symbol, bounds in program.range_constraints.items()}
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


def _axis_range(bounds: Any) -> AxisRange:
    # PyTorch records a lower bound of two for an axis that also takes one.
    return AxisRange(
        int(bounds.lower) if bounds.lower > 2 else 1, int(bounds.upper) if bounds.upper < 1 << 31 else None
    )


def _calibrate_random_weights(model: TorchModel) -> None:
    """Makes the outputs depend on the inputs, so that checking them proves something.

    Initialisers made for training switch branches off, and untrained batch norm lets signals die away.
    """
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.module.named_parameters():
            if weight.is_floating_point() and weight.numel() and weight.abs().max() < 1e-3:
                is_gain = weight.squeeze().ndim == 1 and not name.endswith(("bias", "token"))
                weight.uniform_(*((0.2, 0.4) if is_gain else (-0.03, 0.03)), generator=random)
    layout = Layout(model.inputs)
    with ExitStack() as hooks:
        variances: dict[_BatchNorm, float] = {}
        for part in model.module.modules():
            if isinstance(part, _BatchNorm) and part.running_var is not None:
                hooks.enter_context(part.register_forward_pre_hook(partial(_measure_variance, variances)))
        with model.running() as run:
            run_sample(run, layout, varied_inputs(layout, 0, {}))
    for part, variance in variances.items():  # again, since `running` has put the statistics back
        _set_variance(part, variance)


def _measure_variance(variances: dict[_BatchNorm, float], part: _BatchNorm, given: tuple[torch.Tensor, ...]) -> None:
    # One power of two for the whole layer: it is the same on every CPU, and unlike true statistics it does not make
    # an untrained network amplify rounding errors.
    variances[part] = 2.0 ** round(math.log2(max(float(given[0].square().mean()), 1e-4)))
    _set_variance(part, variances[part])


def _set_variance(part: _BatchNorm, variance: float) -> None:
    if part.running_var is not None:
        part.running_var.fill_(variance)
