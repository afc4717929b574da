"""Templates for GPUs, and what compiles, links and times them. One set of templates serves every vendor.

This file describes the GPU, and needs neither TVM nor ONNX.
"""

import re
from dataclasses import asdict, dataclass, replace
from typing import Literal

from accelc.runtime.devices import GpuProperties
from accelc.runtime.errors import InputError

from ..frontend import DeviceTraits

Dialect = Literal["wgsl", "opencl", "cuda", "amdgpu"]

VECTOR = 4
"""The numbers that one instruction loads."""
TRAITS = DeviceTraits(line=2**31, serial=False, integers="int32", half=True, largest_head=256)
"""Products go through shared memory, and so read a factor equally well in either direction."""

NVIDIA_NAMES, RADEON_NAMES = r"sm_\d{2,3}", r"gfx[0-9a-f]{3,4}"
"""Patterns for the vendors' architectures."""

_TYPICAL_UNITS = {"wgsl": 16, "opencl": 16, "sm_80": 108, "sm_90": 132, "gfx90a": 104, "gfx942": 304, "gfx1100": 96}
_USUAL_UNITS = 48


@dataclass(frozen=True)
class Gpu(GpuProperties):
    @classmethod
    def of(cls, properties: GpuProperties) -> "Gpu":
        """Source text runs on any card, so it takes no more shared memory than all of them have."""
        gpu = cls(**asdict(properties))
        if gpu.dialect in ("wgsl", "opencl"):
            return replace(gpu, shared_bytes=min(gpu.shared_bytes, GpuProperties.shared_bytes))
        return gpu

    @classmethod
    def typical(cls, architecture: str) -> "Gpu":
        """Stands for a device that is not here."""
        shared = {"cuda": 48, "amdgpu": 64}.get(dialect_of(architecture), 32) * 1024
        return cls(architecture, _TYPICAL_UNITS.get(architecture, _USUAL_UNITS), shared)

    @property
    def dialect(self) -> Dialect:
        return dialect_of(self.architecture)

    @property
    def wave(self) -> int:
        """The threads that run in step. Only speed may depend on it, unless the dialect is a vendor's own."""
        return 64 if self.dialect == "amdgpu" and not self.pairs_units else 32

    @property
    def pairs_units(self) -> bool:
        """RDNA spreads a group over two, unless its kernel says otherwise."""
        return self.architecture.startswith("gfx1")


def dialect_of(architecture: str) -> Dialect:
    dialects: dict[str, Dialect] = {"wgsl": "wgsl", "opencl": "opencl", NVIDIA_NAMES: "cuda", RADEON_NAMES: "amdgpu"}
    for pattern, dialect in dialects.items():
        if re.fullmatch(pattern, architecture):
            return dialect
    raise InputError(f"{architecture!r} names no GPU architecture.", "Write one such as gfx1100 or sm_89.")
