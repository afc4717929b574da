"""Exports an operator's samples as accelc exports a model."""

import re
import warnings
from functools import cache

import torch
from torch._export import utils as export_utils
from torch.onnx._internal.exporter import _registration, _schemas

from accelc.graph.canonical import make_canonical
from accelc.graph.store import save_graph
from accelc.runtime.errors import AccelcError, engine_errors
from accelc.sources.layouts import Layout
from accelc.sources.options import SourceOptions
from accelc.sources.pytorch.adapter import adapt_pytorch

from . import samples
from .records import Case, Expected, Exported, Outcome

# Each export would survey ONNX Script's library and PyTorch's operators again, which takes longer than the rest of it.
_registration.onnxscript_apis.get_torchlib_ops = cache(_registration.onnxscript_apis.get_torchlib_ops)
_schemas.op_signature_from_function = cache(_schemas.op_signature_from_function)
export_utils._materialize_cpp_cia_ops = cache(export_utils._materialize_cpp_cia_ops)


class SideBySide(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, inputs):
        given = iter(inputs)
        results = [call([next(given) for _ in call.tensors]) for call in self.calls]
        return {f"y{i}_{j}": result for i, own in enumerate(results) for j, result in enumerate(own)}


def names():
    return list(samples.operators())


def export(name, count, seed, folder):
    """All in one graph, or else one by one, so that a refusal of one sample hides nothing about the others."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    calls, apart = samples.choose(samples.operators()[name], count, seed)
    results = [_try(calls, folder)] if calls else []
    if len(calls) > 1 and isinstance(results[0], Outcome):
        results = [_try([call], folder) for call in calls]
    cases = [result for result in results if isinstance(result, Case)]
    return Exported(cases, [result for result in results if isinstance(result, Outcome)], apart)


def _try(calls, folder):
    try:
        return _case(calls, folder)
    except AccelcError as error:
        is_named = re.search(r"\b(aten|prims|torch_nn)\.\w+", error.message)
        return Outcome("refused" if is_named else "failed", f"export {calls[0]}: {error.message}")


def _case(calls, folder):
    tensors = [samples.plain_copy(tensor) for call in calls for tensor in call.tensors]
    model = adapt_pytorch(SideBySide(calls), {"inputs": tensors or [torch.zeros(1)]}, SourceOptions(), True)
    feeds = {item.name: item.example for item in model.inputs}
    conversion = model.convert(Layout(model.inputs), feeds)
    with engine_errors("The exported graph cannot be tidied"):
        make_canonical(conversion.model, conversion.parameters)
    used = {value.name: feeds[value.name] for value in conversion.model.graph.inputs}
    expected = {f"y{i}_{j}": each for i, call in enumerate(calls) for j, each in enumerate(_expected(call))}
    return Case(save_graph(conversion.model, folder), used, expected)


def _expected(call):
    singles = call.on_copies()
    try:
        doubles = call.on_copies(torch.float64)
    except RuntimeError:  # the sample names float32 among its arguments
        doubles = singles
    arguments = tuple(tensor.numpy(force=True) for tensor in call.tensors)
    for single, double in zip(singles, doubles, strict=True):
        exact = double.numpy(force=True) if double.shape == single.shape else None
        yield Expected(str(call), single.numpy(force=True), exact, samples.is_elementwise(call.info), arguments)
