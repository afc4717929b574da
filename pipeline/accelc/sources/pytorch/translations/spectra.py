"""Singular values and what is made of them, by Jacobi's rotations in a loop, and the exponential of a matrix.

Singular vectors and eigenvectors are refused. Their signs are LAPACK's choice, which no other method repeats.
"""

# ONNX Script reads its functions as a language of its own, to which Python's types do not apply.
# mypy: disable-error-code="arg-type, call-overload, has-type, misc, operator, type-var"

import math
from typing import Any

import torch
from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op
from torch import Tensor, where

from .elimination import identity_like
from .numerics import fixed
from .table import decomposes, translates

aten = torch.ops.aten
Tensors = tuple[Tensor, ...]

_SWEEPS = 14
_MOST_SQUARINGS = 24

torch.library.define("accelc::orthogonalise", "(Tensor rows, Tensor counted, Tensor turn, int rounds) -> Tensor")
torch.library.register_fake("accelc::orthogonalise", lambda rows, *_: torch.empty_like(rows))


@translates(torch.ops.accelc.orthogonalise.default)
@script(default_opset=op)
def _orthogonalise(rows: FLOAT, counted: FLOAT, turn: INT64, rounds: INT64) -> FLOAT:
    """Each round makes the rows of one half orthogonal to their partners in the other, and finds them new partners."""
    for _ in range(rounds):
        top, bottom = op.Split(rows, axis=-2, num_outputs=2)
        gap = op.MatMul(bottom * bottom - top * top, counted)
        overlap = op.MatMul(top * bottom, counted) * 2.0
        reach = op.Abs(gap) + op.Sqrt(gap * gap + overlap * overlap) + 1e-18
        tangent = op.Where(gap < 0.0, -overlap, overlap) / reach
        rotated = op.Concat(top - tangent * bottom, bottom + tangent * top, axis=-2)
        secant = op.Sqrt(tangent * tangent + 1.0)
        rows = op.Gather(rotated / op.Concat(secant, secant, axis=-2), turn, axis=-2)
    return rows


def _rotated(a: Tensor) -> Tensors:
    """For A = USVᵀ with no more rows than columns: the singular values in any order, SVᵀ, and Uᵀ."""
    if a.dtype != torch.float32:
        raise NotImplementedError("it takes only float32")
    rows, columns = map(fixed, a.shape[-2:])
    scale = a.abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(a.dtype).tiny)
    both = torch.nn.functional.pad(torch.cat([a / scale, identity_like(a)], -1), (0, 0, 0, rows % 2))
    half = both.shape[-2] // 2
    # As at a tournament, one stays and the others go round. After a whole sweep each is back in its place.
    turn = seats = torch.arange(2 * half)
    if half > 1:
        turn = torch.cat(
            [seats[:1], seats[half : half + 1], seats[1 : half - 1], seats[half + 1 :], seats[half - 1 : half]]
        )
    counted = (torch.arange(columns + rows)[:, None] < columns).to(a.dtype)
    both = torch.ops.accelc.orthogonalise(both, counted, turn, _SWEEPS * (2 * half - 1))[..., :rows, :]
    scaled, left = both.split([columns, rows], -1)
    return scaled.square().sum(-1, keepdim=True).sqrt() * scale, scaled * scale, left


def _wide(a: Tensor) -> Tensor:
    return a.mT if fixed(a.shape[-2]) > fixed(a.shape[-1]) else a


def _symmetric(a: Tensor, is_upper: bool = False) -> Tensor:
    lower = a.mT if is_upper else a
    return lower.tril() + lower.tril(-1).mT


def _eigen(a: Tensor) -> Tensors:
    """The values in any order, and the vectors as rows. A shift makes the values positive, and so singular values."""
    *_, vectors = _rotated(a + identity_like(a) * a.abs().sum(-1, keepdim=True).amax(-2, keepdim=True))
    return (vectors @ a * vectors).sum(-1, keepdim=True), vectors


@decomposes(aten.linalg_svdvals.default)
def _singular_values(a: Tensor, *, driver: str | None = None) -> Tensor:
    return _rotated(_wide(a))[0].squeeze(-1).sort(descending=True).values


@decomposes(aten.linalg_eigvalsh.default)
def _eigenvalues(a: Tensor, UPLO: str = "L") -> Tensor:  # noqa: N803 (PyTorch's name)
    return _eigen(_symmetric(a, UPLO.upper() == "U"))[0].squeeze(-1).sort().values


@decomposes(aten._linalg_svd.default, aten._linalg_eigh.default, aten.linalg_eig.default)
def _vectors(*_: Any, **__: Any) -> Tensors:
    raise NotImplementedError("no graph gives its vectors the signs that PyTorch gives them")


@decomposes(aten.linalg_pinv.atol_rtol_tensor)
def _pseudoinverse(
    a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    values, scaled, left = _rotated(_symmetric(a) if hermitian else _wide(a))
    atol = a.new_zeros(()) if atol is None else atol.to(a.dtype)
    rtol = where(atol > 0, 0, torch.finfo(a.dtype).eps * max(a.shape[-2:])) if rtol is None else rtol.to(a.dtype)
    least = atol[..., None, None].maximum(rtol[..., None, None] * values.amax(-2, keepdim=True))
    inverse = where(values <= least, 0, values.reciprocal())
    result = (scaled * inverse).mT @ (left * inverse)
    return result.mT if a.shape[-2] > a.shape[-1] else result


@decomposes(aten.linalg_matrix_exp.default)
def _exponential(a: Tensor) -> Tensor:
    """Halves the matrix until the series is exact, and squares that as often. Beyond so many times, it gives NaN."""
    halvings = a.abs().sum(-1, keepdim=True).amax(-2, keepdim=True).clamp(min=1).log2().ceil()
    small, one = a * where(halvings > _MOST_SQUARINGS, math.nan, (-halvings).exp2()), identity_like(a)
    result = one
    for k in range(11, 0, -1):
        result = one + small @ result / k
    for done in range(_MOST_SQUARINGS):
        factor = where(halvings > done, result, one)
        result = where(halvings > done, factor @ factor, result)
    return result
