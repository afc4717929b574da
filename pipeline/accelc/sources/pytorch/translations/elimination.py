"""Inverses, solutions and factors of small matrices, written out column by column, so that every engine runs them.

A graph cannot raise an error. Where PyTorch raises one for a singular matrix, these give infinities or NaN.
"""

import math

import torch
from torch import Tensor, where

from .numerics import fixed
from .table import decomposes

aten = torch.ops.aten
Tensors = tuple[Tensor, ...]

_MOST_STEPS = 64

decomposes(aten._linalg_check_errors.default)(lambda *_, **__: None)


def steps_for(a: Tensor) -> int:
    if a.is_complex():
        raise NotImplementedError("it takes only real matrices")
    if (steps := min(map(fixed, a.shape[-2:]))) > _MOST_STEPS:
        raise NotImplementedError(f"it takes matrices of up to {_MOST_STEPS} rows or columns, and this has {steps}")
    return steps


def identity_like(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-2], dtype=a.dtype).expand(*a.shape[:-1], -1)


def _diagonal(a: Tensor) -> Tensor:
    return a.diagonal(0, -2, -1)


def _first(is_bad: Tensor) -> Tensor:
    """LAPACK's `info`: the place counted from one, or zero if there is none."""
    return where(is_bad.any(-1), is_bad.float().argmax(-1) + 1, 0).int()


def _factor(a: Tensor) -> tuple[Tensor, Tensor]:
    """L and U in one matrix, and the rows that were swapped. Columns beyond a square are thereby solved for L."""
    columns, steps = torch.arange(a.shape[-1]), steps_for(a)
    rows, swaps, rest = [], [], a
    for k in range(steps):
        swaps.append(rest[..., k : k + 1].abs().argmax(-2, keepdim=True))
        if rest.shape[-2] == 1:
            break
        rows.append(rest.gather(-2, swaps[-1].expand(*a.shape[:-2], 1, a.shape[-1])))
        rest = where(torch.arange(1, rest.shape[-2])[:, None] == swaps[-1], rest[..., :1, :], rest[..., 1:, :])
        head = rows[-1][..., k : k + 1]
        factors = rest[..., k : k + 1] / where(head == 0, 1, head)
        rest = where(columns == k, factors, rest - factors * where(columns > k, rows[-1], 0))
    return torch.cat([*rows, rest], -2), (torch.cat(swaps, -1).squeeze(-2) + torch.arange(1, steps + 1)).int()


def _substitute(triangle: Tensor, b: Tensor, is_upper: bool, is_unit: bool = False) -> Tensor:
    """Solves from the left, and reads only the one triangle."""
    size, solved = steps_for(triangle), []
    b = b.expand(*torch.broadcast_shapes(triangle.shape[:-2], b.shape[:-2]), -1, -1)
    for k in reversed(range(size)) if is_upper else range(size):
        row = b[..., -1:, :] if is_upper else b[..., :1, :]
        solved.append(row if is_unit else row / triangle[..., k : k + 1, k : k + 1])
        if len(solved) < size:
            others = slice(k) if is_upper else slice(k + 1, None)
            b = (b[..., :-1, :] if is_upper else b[..., 1:, :]) - triangle[..., others, k : k + 1] * solved[-1]
    return torch.cat(solved[::-1] if is_upper else solved, -2)


def _permutation(swaps: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """The P of A = PLU."""
    places = moved = torch.arange(size)
    for k, other in enumerate((swaps.long() - 1).split(1, -1)):
        moved = where(moved == k, other, where(moved == other, k, moved))
    return (moved.unsqueeze(-1) == places).to(dtype)


@decomposes(aten.linalg_lu_factor_ex.default)
def _lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Tensors:
    lu, swaps = _factor(a)
    return lu, swaps, _first(_diagonal(lu) == 0)


@decomposes(aten.lu_unpack.default)
def _lu_unpack(lu: Tensor, swaps: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Tensors:
    rows, size, nothing = lu.shape[-2], steps_for(lu), lu.new_empty(0)
    factors = lu[..., :size].tril(-1) + torch.eye(rows, size, dtype=lu.dtype), lu[..., :size, :].triu()
    permutation = _permutation(swaps, rows, lu.dtype) if unpack_pivots else nothing
    return permutation, *(factors if unpack_data else [nothing] * 2)


decomposes(aten.linalg_lu.default)(lambda a, pivot=True: _lu_unpack(*_factor(a)))


@decomposes(aten.linalg_lu_solve.default)
def _lu_solve(lu: Tensor, swaps: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _lu_solve(lu, swaps, b.mT, adjoint=not adjoint).mT
    permutation = _permutation(swaps, lu.shape[-1], lu.dtype)
    if adjoint:
        return permutation @ _substitute(lu.mT, _substitute(lu.mT, b, False), True, is_unit=True)
    return _substitute(lu, _substitute(lu, permutation.mT @ b, False, is_unit=True), True)


@decomposes(aten._linalg_solve_ex.default)
def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Tensors:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    lu, swaps, info = _lu_factor(a)
    x = _lu_solve(lu, swaps, b.unsqueeze(-1) if is_vector else b, left=left)
    return x.squeeze(-1) if is_vector else x, lu, swaps, info


@decomposes(aten.linalg_inv_ex.default)
def _inverse(a: Tensor, *, check_errors: bool = False) -> Tensors:
    upper, partly_solved = _factor(torch.cat([a, identity_like(a)], -1))[0].chunk(2, -1)
    return _substitute(upper, partly_solved, True), _first(_diagonal(upper) == 0)


@decomposes(aten._linalg_slogdet.default)
def _slogdet(a: Tensor) -> Tensors:
    lu, swaps = _factor(a)
    pivots = _diagonal(lu)
    turns = ((swaps != torch.arange(1, a.shape[-1] + 1)) ^ (pivots < 0)).to(a.dtype).sum(-1)
    logarithm = pivots.abs().log().sum(-1)
    return where(logarithm == -math.inf, 0, 1 - turns % 2 * 2), logarithm, lu, swaps


@decomposes(aten.logdet.default)
def _logdet(a: Tensor) -> Tensor:
    """The determinant itself soon leaves the range of float32."""
    sign, logarithm, *_ = _slogdet(a)
    return where(sign < 0, math.nan, logarithm)


@decomposes(aten.linalg_solve_triangular.default)
def _solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    return _substitute(a, b, upper, unitriangular) if left else _substitute(a.mT, b.mT, not upper, unitriangular).mT


@decomposes(aten.triangular_solve.default)
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Tensors:
    x = _substitute(a.mT if transpose else a, b, upper != transpose, unitriangular)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


@decomposes(aten.linalg_cholesky_ex.default)
def _cholesky(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> Tensors:
    rest, places, columns = a.mT if upper else a, torch.arange(a.shape[-1])[:, None], []
    for k in range(steps_for(a)):
        columns.append(where(places >= k, rest[..., k : k + 1], 0) / rest[..., k : k + 1, k : k + 1].sqrt())
        rest = rest - columns[-1] * columns[-1].mT
    lower = torch.cat(columns, -1)
    return lower.mT if upper else lower, _first(~(_diagonal(lower) > 0))


@decomposes(aten.cholesky_solve.default)
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _substitute(lower.mT, _substitute(lower, b, False), True)


@decomposes(aten.cholesky_inverse.default)
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    inverse = _substitute(factor.mT if upper else factor, identity_like(factor), False)
    return inverse.mT @ inverse
