"""Functions that go wrong before any table is read, most because they check their arguments' values while traced."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, where
from torch.overrides import TorchFunctionMode


def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """A negative variance gives NaN, where PyTorch raises an error. The gradient passes the floor at `eps`."""
    var = var if isinstance(var, Tensor) else torch.full_like(input, var)
    var = var.unsqueeze(-1) if var.ndim < input.ndim else var
    var = where(var < 0, math.nan, where(var < eps, var - var.detach() + eps, var))
    loss = (var.log() + (input - target).square() / var + full * math.log(2 * math.pi)) * 0.5
    return loss if reduction == "none" else loss.mean() if reduction == "mean" else loss.sum()


def _multi_margin_loss(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Tracing gives a single sample's loss an axis."""
    loss = torch.nn.functional.multi_margin_loss(input, target, *args, **kwargs)
    return loss if target.ndim else loss.reshape(())


def _covariance(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    x = torch.atleast_2d(input if input.is_floating_point() else input.float())
    counts, shares = (torch.ones_like(x[0]) if each is None else each.to(x.dtype) for each in (fweights, aweights))
    weights = counts * shares
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    freedom = total - correction * (weights * shares).sum() / total
    return (centred @ (centred * weights).mT / freedom.clamp(min=0)).squeeze()


def _correlation(input: Tensor) -> Tensor:
    covariance = _covariance(input)
    if not covariance.ndim:
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    torch.nn.functional.gaussian_nll_loss: _gaussian_nll_loss,
    torch.nn.functional.multi_margin_loss: _multi_margin_loss,
    torch.cov: _covariance,
    Tensor.cov: _covariance,
    torch.corrcoef: _correlation,
    Tensor.corrcoef: _correlation,
}


class _Replacing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FUNCTIONS.get(func, func)(*args, **(kwargs or {}))


def own_functions() -> AbstractContextManager[object]:
    """The tracing exporter has real values for the checks."""
    return _Replacing() if torch.compiler.is_exporting() else nullcontext()
