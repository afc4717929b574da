"""Reductions and distances that the exporter lacks, or spells invalidly for a scalar or for all axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from onnxscript import opset18 as op
from torch import Tensor, where
from torch.utils._pytree import tree_map

from .numerics import positions
from .table import decomposes, translates

aten = torch.ops.aten


@translates(torch.ops.prims.prod.default)
def _product(x: Any, dims: Any, output_dtype: int | None = None) -> Any:
    return op.ReduceProd(x, dims, keepdims=False, noop_with_empty_axes=True)


def _also_for_scalars(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch lets a scalar have an axis 0, and ONNX does not."""
    return NotImplemented if x.ndim else tree_map(lambda y: y.reshape(()), operator(x.reshape(1), *args, **kwargs))


for _operator in (aten.prod.dim_int, aten.topk.default, aten.all.dim, aten.any.dim):
    decomposes(_operator)(partial(_also_for_scalars, _operator))


@decomposes(aten.linalg_vector_norm.default)
def _norm(x: Tensor, order: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False, **options: Any) -> Any:
    """Over all axes, the exporter keeps none."""
    if x.ndim and keepdim and not dim:
        return aten.linalg_vector_norm(x, order, list(range(x.ndim)), keepdim, **options)
    return _also_for_scalars(aten.linalg_vector_norm.default, x, order, dim, keepdim, **options)


def _extreme(operator: Any, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Any:
    if not x.ndim:
        return x.clone()
    return NotImplemented if dim else operator(x, list(range(x.ndim)), keepdim)


for _operator in (aten.amax.default, aten.amin.default):
    decomposes(_operator)(partial(_extreme, _operator))


@decomposes(aten._cdist_forward.default)
def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@decomposes(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention_with_logsumexp(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False, *,
    attn_mask: Tensor | None = None, scale: float | None = None,
) -> Any:  # fmt: skip
    """The exporter makes the second result up. For a row that sees nothing, both are zero."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    scores = where(positions(scores, -1) > positions(scores, -2), -math.inf, scores) if is_causal else scores
    total = scores.logsumexp(-1, keepdim=True)
    total = where(total == -math.inf, 0, total)
    return (scores - total).exp() @ value, total.squeeze(-1)
