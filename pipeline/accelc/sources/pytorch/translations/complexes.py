"""What Fourier transforms need of complex numbers, and the exporter has only for real ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .table import decomposes

aten = torch.ops.aten


@decomposes(aten.constant_pad_nd.default)
def _pad(x: Tensor, amounts: Sequence[int], value: float = 0) -> Any:
    if not x.is_complex() or value != 0:
        return NotImplemented
    return torch.view_as_complex(aten.constant_pad_nd(torch.view_as_real(x), [0, 0, *amounts]))


@decomposes(aten._conj_physical.default)
def _conjugate(x: Tensor) -> Any:
    if not x.is_complex():
        return x.clone()
    real, imaginary = torch.view_as_real(x).unbind(-1)
    return torch.view_as_complex(torch.stack([real, -imaginary], -1))
