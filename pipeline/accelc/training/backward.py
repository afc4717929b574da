"""Reverse-mode differentiation."""

from collections.abc import Sequence

from accelc.training.algebra import total_to
from accelc.training.rules import GRADIENTS
from accelc.training.rules.base import cannot_train
from accelc.training.symbols import Tensor, ancestors, operands


def gradients(result: Tensor, seed: Tensor, weights: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """`seed` is the gradient of `result`. Weights that it does not depend on are left out."""
    path = _between(weights, result)
    if lacking := {item.operator for item in path if item.operator and item.operator not in GRADIENTS}:
        raise cannot_train(sorted(lacking))
    found = {result: seed}
    for tensor in reversed(path):
        if tensor in found and tensor.inputs:
            gradient = found.pop(tensor)
            shares = tensor.backward(gradient) if tensor.backward else GRADIENTS[tensor.operator](tensor, gradient)
            for source, share in zip(operands(tensor), shares, strict=False):
                if share is not None and source in path:
                    share = total_to(share, source.shape)
                    found[source] = found[source] + share if source in found else share
    return {weight: found[weight] for weight in weights if weight in found}


def _between(weights: Sequence[Tensor], result: Tensor) -> dict[Tensor, None]:
    """In order, the tensors that a gradient passes through."""

    def real_operands(tensor: Tensor) -> list[Tensor]:
        return [item for item in operands(tensor) if item.dtype.kind == "f"]

    wanted = set(weights)
    path: dict[Tensor, None] = {}
    for tensor in ancestors([result], real_operands):
        if tensor in wanted or any(item in path for item in real_operands(tensor)):
            path[tensor] = None
    return path
