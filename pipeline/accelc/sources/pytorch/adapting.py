"""Readies a PyTorch model and its example inputs as the options ask."""

import copy
import warnings
from typing import Any

import numpy as np
import torch

from accelc.runtime.errors import AccelcWarning, InputError
from accelc.sources.examples import Call, example_from_options, map_tensors, to_numpy
from accelc.sources.layouts import Layout
from accelc.sources.options import SourceOptions
from accelc.sources.pytorch.model import TorchModel, forward_of
from accelc.sources.pytorch.programs import adapt_program
from accelc.sources.pytorch.seeding import enliven
from accelc.sources.pytorch.weights import load_weights
from accelc.sources.samples import plain_inputs, run_sample

_NARROW = (torch.float16, torch.bfloat16)


def adapt_pytorch(module: Any, example: object, options: SourceOptions, is_ours: bool) -> TorchModel:
    """`is_ours` says that the module may be changed. Otherwise any change is made to a copy."""
    if isinstance(module, torch.export.ExportedProgram):
        return adapt_program(module, example, options)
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
    is_guessed = example is None
    example = example_from_options(forward_of(module), options) if example is None else example
    if any(tensor.dtype == torch.float32 for tensor in module.parameters()) and not _has_doubles(module):
        example = _with_floats_as(example, np.float32)
    model = TorchModel(module, Call(forward_of(module), example))
    if is_guessed and options.inputs is None and _has_table(module) and not _runs(model):
        model = TorchModel(module, Call(forward_of(module), _with_floats_as(example, np.int64, 0)))
    if options.random_weights and not options.weights:
        enliven(model)
    return model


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


def _has_doubles(module: torch.nn.Module) -> bool:
    return any(tensor.dtype == torch.float64 for tensor in module.parameters())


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
