"""The two ways to replace what the exporter makes of an operator. Of both, the decomposition goes first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch._higher_order_ops import effects
from torch.onnx._internal.exporter import _decomp, _dispatching
from torch.utils._pytree import tree_map_only

Translation = TypeVar("Translation", bound=Callable[..., Any])
Table = dict[Any, Callable[..., Any]]

TABLE: Table = {}
"""Spellings in ONNX, by PyTorch's operator, in the form that `torch.onnx.export` takes."""

DECOMPOSITIONS: Table = {}
"""Spellings in other operators of PyTorch, none of them in place. `torch.tensor` counts as that.

One may return NotImplemented for arguments that the exporter gets right, so that those graphs keep their tuning. It
refuses arguments by raising NotImplementedError with the reason.
"""

_ERROR_CHECK = "aten::_linalg_check_errors"
"""While it counts as having an effect, PyTorch wraps it where no decomposition reaches it."""


def _registers(table: Table, *operators: Any) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        table.update(dict.fromkeys(operators, translation))
        return translation

    return register


translates = partial(_registers, TABLE)
decomposes = partial(_registers, DECOMPOSITIONS)


@contextmanager
def own_decompositions() -> Iterator[None]:
    """`torch.onnx.export` has no parameter for them, and a pass of their own would trace the whole model once more."""
    stock = _decomp.create_onnx_friendly_decomposition_table

    def with_own(onnx_registered_ops: set[Any]) -> Table:
        table = stock(onnx_registered_ops)
        return table | {key: partial(_decompose, key, table.get(key)) for key in DECOMPOSITIONS}

    _decomp.create_onnx_friendly_decomposition_table = with_own
    effect = effects._get_effect(_ERROR_CHECK) if hasattr(effects, "_get_effect") else None  # none in PyTorch 2.9
    if effect is not None:
        effects._register_effectful_op(_ERROR_CHECK, None)
    try:
        yield
    finally:
        if effect is not None:
            effects._register_effectful_op(_ERROR_CHECK, effect)
        _decomp.create_onnx_friendly_decomposition_table = stock


@contextmanager
def own_translations_first() -> Iterator[None]:
    """PyTorch 2.9 passes over a translation whose parameters are not named as its operator's are."""
    dispatching: Any = _dispatching
    if (stock := getattr(dispatching, "get_matching_overload", None)) is None:
        yield
        return

    def match(node: torch.fx.Node, overloads: list[Any]) -> Any:
        return (overloads[0].onnx_function, "") if overloads[0].is_custom else stock(node, overloads)

    dispatching.get_matching_overload = match
    try:
        yield
    finally:
        dispatching.get_matching_overload = stock


def _decompose(operator: Any, stock: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    result = DECOMPOSITIONS[operator](*args, **kwargs)
    if result is NotImplemented:
        return stock(*args, **kwargs) if stock else result
    if torch.Tag.pointwise in operator.tags or operator.is_view:
        return result
    return tree_map_only(torch.Tensor, torch.Tensor.contiguous, result)  # as the views that follow it expect
