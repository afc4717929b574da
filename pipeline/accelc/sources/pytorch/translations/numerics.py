"""What the spellings of elementwise functions share.

Training differentiates a spelling as it stands, and zero times infinity is NaN. So each branch of a `where` is given
only arguments at which it is finite. Spellings choose by `where`, since engines' `Max` and `Clip` may lose a NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce, wraps

import numpy as np
import torch
from torch import Tensor, where

Function = Callable[[Tensor], Tensor]


def on_floats(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Gives it all its arguments as tensors of one type, which is at least float32, as PyTorch's kernels do."""

    @wraps(function)
    def promoted(*arguments: Tensor | float) -> Tensor:
        dtype = torch.result_type(arguments[0], arguments[-1])
        dtype = dtype if dtype.is_floating_point else torch.float32
        wide = torch.promote_types(dtype, torch.float32)
        return function(*(as_tensor(each, wide) for each in arguments)).to(dtype)

    return promoted


def as_tensor(value: Tensor | float, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=dtype)


def fixed(size: int) -> int:
    """A size that decides how many nodes there are."""
    if isinstance(size, torch.SymInt):
        raise NotImplementedError("it needs a fixed size along the axis that it works on")
    return size


def magnitude(x: Tensor) -> Tensor:
    """Unlike `abs` it has a slope at zero, for functions that are smooth there though their formulas are not."""
    return where(x < 0, -x, x)


def is_infinite(x: Tensor) -> Tensor:
    return x.abs() == math.inf


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    return reduce(lambda y, c: (y + c) * x, coefficients[-2:0:-1], x * coefficients[-1]) + coefficients[0]


def piecewise(x: Tensor, bound: float, below: Function, above: Function) -> Tensor:
    """Both must be finite at the bound. A NaN goes above."""
    is_below = x < bound
    return where(is_below, below(where(is_below, x, bound)), above(where(is_below, bound, x)))


def fit(exact: Function, low: float, high: float, degree: int) -> Function:
    """The polynomial that meets a smooth function at Chebyshev's points. PyTorch computes those in float64."""
    series = np.polynomial.Chebyshev.interpolate(lambda x: exact(torch.from_numpy(x)).numpy(), degree, (low, high))
    coefficients = np.polynomial.chebyshev.cheb2poly(series.coef).tolist()
    return lambda x: polynomial(x * (2 / (high - low)) - (high + low) / (high - low), coefficients)


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along an axis, in a shape that broadcasts to the tensor's."""
    if not x.ndim:
        return torch.zeros((), dtype=torch.int64)
    return torch.arange(x.shape[dim]).view([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)])
