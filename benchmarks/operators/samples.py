"""Chooses the samples of each operator in PyTorch's OpInfo database."""

import random
from dataclasses import dataclass
from functools import cache
from itertools import islice

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo import core
from torch.utils import _pytree as pytree

_MOST_CONSIDERED = 400
_MOST_ELEMENTS = 20_000
_CASTS = {"byte": torch.uint8, "char": torch.int8, "short": torch.int16, "int": torch.int32, "long": torch.int64}
_SIZED_BY_DATA = {"argwhere", "masked_select", "nonzero", "repeat_interleave", "unique", "unique_consecutive"}

# The database seeds the operators that may draw random numbers, which would hide whether a sample does.
database.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)


@dataclass(frozen=True)
class Call:
    """A sample. All its tensors are inputs of the graph, and the rest are constants."""

    info: core.OpInfo
    arguments: tuple

    @property
    def tensors(self):
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        given = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(given), self.arguments)
        results = pytree.tree_leaves(self.info.op(*args, **kwargs))
        return [_for_numpy(result) for result in results if isinstance(result, torch.Tensor)]

    def on_copies(self, dtype=torch.float32):
        return self([plain_copy(x.to(dtype) if x.dtype == torch.float32 else x) for x in self.tensors])

    def __str__(self):
        args, kwargs = pytree.tree_map_only(torch.Tensor, _describe, self.arguments)
        return f"({', '.join([*map(str, args), *(f'{key}={value}' for key, value in kwargs.items())])})"


@cache
def operators():
    return {info.full_name: info for info in database.op_db if torch.float32 in info.supported_dtypes("cpu")}


def is_elementwise(info):
    return isinstance(info, core.UnaryUfuncInfo | core.BinaryUfuncInfo)


def plain_copy(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def choose(info, count, seed):
    """Up to `count` ordinary samples, and one of all the unusual values. Also says why an operator is counted apart."""
    if "empty" in info.name.split("_"):
        return [], "uninitialised results"
    torch.manual_seed(seed)
    # An elementwise operator's other reference inputs differ only in their strides, which a graph does not have.
    source = info.sample_inputs if is_elementwise(info) else info.reference_inputs
    calls = [_call(info, sample) for sample in islice(source("cpu", torch.float32), _MOST_CONSIDERED)]
    random.Random(f"{seed} {info.full_name}").shuffle(calls)
    chosen, reasons = {}, []
    for call in calls:
        if reason := _unfit(call):
            reasons.append(reason)
        else:
            chosen.setdefault(str(call), call)
        if len(chosen) == (count // 2 if is_elementwise(info) else count):
            break
    if not chosen:
        return [], max(reasons, key=reasons.count, default="no sample runs on a CPU")
    unusual = [call for call in _unusual_values(info) if not _unfit(call)]
    return [*chosen.values(), *unusual], "shapes that depend on the data" if info.name in _SIZED_BY_DATA else ""


def _call(info, sample):
    return Call(info, ((sample.input, *sample.args), sample.kwargs))


def _unusual_values(info):
    """The small, large and extreme values, end to end."""
    if not is_elementwise(info):
        return []
    arity = "unary" if isinstance(info, core.UnaryUfuncInfo) else "binary"
    samples = [
        sample
        for kind in ("small", "large", "extremal")
        for sample in getattr(core, f"generate_elementwise_{arity}_{kind}_value_tensors")(
            info, device="cpu", dtype=torch.float32, requires_grad=False
        )
    ]
    operands = [(sample.input, *sample.args[: arity == "binary"]) for sample in samples]
    joined = [torch.cat([tensor.flatten() for tensor in column]) for column in zip(*operands, strict=True)]
    if dtype := _CASTS.get(info.name):  # PyTorch leaves a value beyond the type's range undefined
        joined = [x[(x >= torch.iinfo(dtype).min) & (x <= torch.iinfo(dtype).max)] for x in joined]
    return [Call(info, ((*joined, *samples[0].args[len(joined) - 1 :]), samples[0].kwargs))]


def _unfit(call):
    if any(tensor.layout != torch.strided for tensor in call.tensors):
        return "sparse tensors"
    if any(map(_is_of_foreign_type, pytree.tree_leaves(call.arguments))):
        return "complex or bfloat16 arguments"
    if not all(0 < tensor.numel() <= _MOST_ELEMENTS for tensor in call.tensors):
        return "only empty or huge samples"
    state = torch.get_rng_state()
    try:
        results = call.on_copies()
    except (RuntimeError, AssertionError, TypeError, ValueError, IndexError):
        return "no sample runs on a CPU"
    if not torch.equal(state, torch.get_rng_state()):
        return "random numbers"
    if any(result.layout != torch.strided for result in results):
        return "sparse tensors"
    return "" if any(result.numel() for result in results) else "no tensor for a result"


def _is_of_foreign_type(argument):
    if isinstance(argument, torch.Tensor):
        return argument.is_complex() or argument.dtype == torch.bfloat16
    return isinstance(argument, complex)


def _for_numpy(tensor):
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _describe(tensor):
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
