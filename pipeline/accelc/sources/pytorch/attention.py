"""Keeps what PyTorch's attention makes of padding: zeros for a row that sees nothing, and for an encoder's padding."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common

from accelc.graph.attention import MaskedAttention, guard_by_mask, known, masked_attentions, may_hide_a_row
from accelc.graph.edits import made_by, operand, set_constant
from accelc.graph.tidy import tidy


def guard_hidden_rows(model: ir.Model, parameters: Collection[str]) -> None:
    """For each `scaled_dot_product_attention`. Attention that is written out by hand gives NaN in PyTorch too."""
    if model.functions:
        common.InlinePass()(model)
    attentions = list(filter(_is_pytorchs_own, masked_attentions(model)))
    for attention in attentions:
        # For a mask of bools the exporter adds the lowest float, with which such a row sees everything.
        choice = made_by(attention.mask, "Where") if attention.nan_guard else None
        if choice and (lowest := known(operand(choice, 2))) is not None:
            set_constant(choice, 2, np.full_like(lowest, -np.inf))
    sources = _float_sources(model) if attentions else {}
    # The guard that is there stays if it can: the graph keeps its structure, and so its tuning.
    doubtful = [item for item in attentions if not item.nan_guard or _hides_nan(item, sources)]
    for attention in _with_hidden_rows(model, parameters, [item for item in doubtful if may_hide_a_row(item.mask)]):
        guard_by_mask(attention)


def _is_pytorchs_own(attention: MaskedAttention) -> bool:
    """Both exporters multiply the queries and the keys by the root of the scale."""
    scaling = made_by(attention.scoring.inputs[0], "Mul")
    return bool(scaling and made_by(scaling.inputs[1], "Sqrt") and made_by(attention.scoring.inputs[1], "Mul"))


def _float_sources(model: ir.Model) -> dict[ir.Value | None, frozenset[ir.Value]]:
    """For each value, the inputs from which a NaN can reach it."""
    floats = (value for value in model.graph.inputs if value.dtype is not None and value.dtype.is_floating_point())
    sources: dict[ir.Value | None, frozenset[ir.Value]] = {value: frozenset([value]) for value in floats}
    for node in model.graph.all_nodes():
        read = () if node.op_type == "Shape" else node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        sources.update(dict.fromkeys(node.outputs, frozenset().union(*(sources.get(value, ()) for value in read))))
    return sources


def _hides_nan(attention: MaskedAttention, sources: dict[ir.Value | None, frozenset[ir.Value]]) -> bool:
    """A NaN that reaches the values too gets past the guard."""
    return not sources[attention.scoring.outputs[0]] <= sources.get(attention.weighing.inputs[1], frozenset())


def _with_hidden_rows(
    model: ir.Model, parameters: Collection[str], attentions: Sequence[MaskedAttention]
) -> Sequence[MaskedAttention]:
    """A causal mask holds minus infinity too. Only once it is computed does it show that it hides no whole row."""
    if not attentions or any(item.masking.graph is not model.graph for item in attentions):
        return attentions
    twin = model.clone()
    twins = dict(zip(model.graph, twin.graph, strict=True))
    twin.graph.outputs[:] = [twins[item.masking].outputs[0] for item in attentions]
    tidy(twin, parameters)
    sums = [made_by(value, "Add") for value in twin.graph.outputs]
    return [item for item, add in zip(attentions, sums, strict=True) if not add or may_hide_a_row(operand(add, 1))]


@contextmanager
def unfused_attention(module: torch.nn.Module) -> Iterator[None]:
    """The shortcut that nn.MultiheadAttention takes in inference gives NaN for a row that sees nothing."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()

    def before(_: object, args: tuple[Any, ...]) -> None:
        is_nested = bool(args) and args[0].is_nested  # which has no such rows, and for which there is no other way
        torch.backends.mha.set_fastpath_enabled(was_enabled and is_nested)

    def after(*_: object) -> None:
        torch.backends.mha.set_fastpath_enabled(was_enabled)

    with ExitStack() as hooks:
        for part in module.modules():
            if isinstance(part, torch.nn.MultiheadAttention):
                hooks.enter_context(part.register_forward_pre_hook(before))
                hooks.enter_context(part.register_forward_hook(after, always_call=True))
        yield


@contextmanager
def zeros_for_padding(module: torch.nn.Module) -> Iterator[None]:
    """In inference, nn.TransformerEncoder skips padding if all of it is at the end, and gives zeros in its place."""
    paddings: list[torch.Tensor | None] = []

    def note(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
        is_skipped = torch.compiler.is_exporting() and given["src"].ndim == 3 and given.get("mask") is None
        paddings.append(given.get("src_key_padding_mask") if is_skipped else None)

    def clear(_: object, _args: object, result: torch.Tensor) -> torch.Tensor:
        if not paddings or (padding := paddings.pop()) is None:
            return result
        is_padding = padding != 0 if padding.is_floating_point() else padding
        follows_padding = is_padding.float().cumsum(1) > 0
        is_at_the_end = (follows_padding & ~is_padding).float().sum() == 0
        return result.masked_fill((is_padding & is_at_the_end)[..., None], 0)

    with ExitStack() as hooks:
        for part in module.modules() if torch.backends.mha.get_fastpath_enabled() else ():
            skips = isinstance(part, torch.nn.TransformerEncoder) and getattr(part, "use_nested_tensor", False)
            if skips and not part.training:
                hooks.enter_context(part.register_forward_pre_hook(note, with_kwargs=True))
                hooks.enter_context(list(part.get_submodule("layers").children())[-1].register_forward_hook(clear))
        yield
