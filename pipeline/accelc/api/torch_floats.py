"""Python's floats in a captured graph. Dynamo gives them as float64 tensors once they vary, or with `dynamic=True`."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor, fx

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)


def take_floats_directly(module: fx.GraphModule) -> dict[int, Callable[[Tensor], object]]:
    """Changes the graph, and gives, by its place, what each such argument must now go through.

    A factor or a term, such as a temperature, becomes a float32 input. Any other is fixed, as a size is.
    """
    conversions: dict[int, Callable[[Tensor], object]] = {}
    for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if _type_of(node) == torch.float64 and node.users and all(user.target == "item" for user in node.users):
            for item in list(node.users):
                item.replace_all_uses_with(node)
                module.graph.erase_node(item)
            conversions[place] = Tensor.float if _is_only_arithmetic(node) else Tensor.item
    if conversions:
        module.recompile()
    return conversions


def _is_only_arithmetic(number: fx.Node) -> bool:
    return all(
        user.target in _ARITHMETIC and (own == torch.float32 if (own := _type_of(user)) else _is_only_arithmetic(user))
        for user in number.users
    )


def _type_of(node: fx.Node) -> torch.dtype | None:
    return value.dtype if isinstance(value := node.meta.get("example_value"), Tensor) else None
