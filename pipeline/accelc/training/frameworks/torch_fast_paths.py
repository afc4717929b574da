"""The two fused operators that PyTorch's attention layers call in eval mode without gradients, in plain ones."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_OF_PADDING = 1
"""The kind of mask that has a row for each sample. The others broadcast as they are."""


class WithoutFastPaths(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _PLAIN.get(func, func)(*args, **(kwargs or {}))


def _attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int,
    in_weight: Tensor, in_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    mask: Tensor | None = None, needs_shares: bool = True, averages: bool = True, mask_kind: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    query, key, value = (
        torch.unflatten(functional.linear(*parts), -1, (heads, -1)).transpose(1, 2)
        for parts in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = query @ key.mT / math.sqrt(width // heads)
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_kind == _OF_PADDING else mask).bool(), -math.inf)
    shares = scores.softmax(-1)
    result = functional.linear((shares @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (shares.mean(1) if averages else shares) if needs_shares else None


def _encoder_layer(x: Tensor, *arguments: Any) -> Tensor:
    attention, (has_gelu, norm_is_first, epsilon) = arguments[:6], arguments[6:9]
    norms, dense, (mask, mask_kind) = arguments[9:13], arguments[13:17], arguments[17:]
    activation: Callable[[Tensor], Tensor] = functional.gelu if has_gelu else functional.relu

    def attend(y: Tensor) -> Tensor:
        settings: tuple[Any, ...] = (*attention, mask, False, False, mask_kind)
        return _attention(y, y, y, *settings)[0]

    def widen(y: Tensor) -> Tensor:
        return functional.linear(activation(functional.linear(y, *dense[:2])), *dense[2:])

    for block, (scale, shift) in ((attend, norms[:2]), (widen, norms[2:])):
        if norm_is_first:
            x = x + block(functional.layer_norm(x, scale.shape, scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), scale.shape, scale, shift, epsilon)
    return x


_PLAIN: dict[object, Callable[..., Any]] = {
    torch._native_multi_head_attention: _attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
}
