"""The exporter spells attention only for four axes and a positive scale. This brings other calls into that form."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from ..table import translates

op: Any = opset20  # its annotations admit no plain numbers


@translates(torch.ops.aten.scaled_dot_product_attention.default)
def attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False,
    scale: float | None = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    if isinstance(scale, float | int) and scale < 0:
        query, scale = _like(op.Neg(query), query), -scale
    if enable_gqa and (key.shape[-3] != value.shape[-3] or len(query.shape) != 4):
        key, value, enable_gqa = _for_each_head(key, query), _for_each_head(value, query), False
    # It asks for four axes, though all that it then writes holds for any number.
    operands = (query, key, value)
    given = [item if len(item.shape) == 4 else _like(op.Identity(item), item, [None] * 4) for item in operands]
    result = aten_scaled_dot_product_attention(*given, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    for item, original in zip(given, operands, strict=True):
        item.shape = original.shape
    return result


def _like(result: Any, original: Any, shape: Any = None) -> Any:
    result.dtype, result.shape = original.dtype, ir.Shape(shape or original.shape)
    return result


def _for_each_head(shared: Any, query: Any) -> Any:
    heads, groups = query.shape[-3], shared.shape[-3]
    chosen = op.Constant(value_ints=[head * groups // heads for head in range(heads)])
    return _like(op.Gather(shared, chosen, axis=-3), shared, [*shared.shape[:-3], heads, *shared.shape[-2:]])
