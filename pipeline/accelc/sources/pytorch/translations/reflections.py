"""QR by Householder's reflections, with the signs that LAPACK chooses."""

import torch
from torch import Tensor, where

from .elimination import identity_like, steps_for
from .table import decomposes

aten = torch.ops.aten


def _reflect(x: Tensor, direction: Tensor, scale: Tensor) -> Tensor:
    return x - direction * scale * (direction.mT @ x)


@decomposes(aten.geqrf.default)
def _geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns, scales = torch.arange(a.shape[-2])[:, None], torch.arange(a.shape[-1]), []
    for k in range(steps_for(a)):
        head, tail = a[..., k : k + 1, k : k + 1], where(rows > k, a[..., k : k + 1], 0)
        squares = tail.mT @ tail
        is_done = squares == 0
        length = where(is_done, 1, head * head + squares).sqrt()
        image = where(head < 0, length, -length)
        scales.append(where(is_done, 0, 1 - head / image))
        direction = where(rows == k, 1, tail / (head - image))
        reflected = where(columns >= k, _reflect(a, direction, scales[-1]), a)
        a = where((columns == k) & (rows > k), direction, reflected)
    return a, torch.cat(scales, -1).squeeze(-2)


@decomposes(aten.ormqr.default)
def _ormqr(packed: Tensor, scales: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if not left:
        return _ormqr(packed, scales, x.mT, transpose=not transpose).mT
    rows, steps = torch.arange(packed.shape[-2])[:, None], range(min(steps_for(packed), scales.shape[-1]))
    for k in steps if transpose else reversed(steps):
        direction = where(rows > k, packed[..., k : k + 1], (rows == k).to(x.dtype))
        x = _reflect(x, direction, scales[..., None, k : k + 1])
    return x


@decomposes(aten.linalg_householder_product.default)
def _householder_product(packed: Tensor, scales: Tensor) -> Tensor:
    return _ormqr(packed, scales, identity_like(packed)[..., : packed.shape[-1]])


@decomposes(aten.linalg_qr.default)
def _qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    packed, scales = _geqrf(a)
    kept = a.shape[-2] if mode == "complete" else steps_for(a)
    q = a.new_empty(0) if mode == "r" else _ormqr(packed, scales, identity_like(a)[..., :kept])
    return q, packed[..., :kept, :].triu()
