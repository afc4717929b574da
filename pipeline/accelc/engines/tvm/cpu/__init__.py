"""Templates for processors, and what compiles, links and times them.

This file describes the processor, and needs neither TVM nor ONNX.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from accelc.runtime.devices import AMX, AVX_VNNI, BF16, X86, cpu_features, has_spare_adders

from ..frontend import DeviceTraits
from ..ops import Op, may_use_amx, multiplies_bytes, uses_bf16

LINE = 16
"""Floats in a cache line."""

_FOR_BYTES = ("avx512vnni", AVX_VNNI, "asimddp")
_CACHES_IN_A_SLICE = 4
"""A core's share of the last level of the cache is a few times the size of its second."""
_WINOGRAD_PIXELS = 128
_USUAL_CACHE_BYTES = 512 * 1024


@dataclass(frozen=True)
class InstructionSet:
    name: str
    llvm_cpu: str
    lanes: int
    """Floats in a vector register."""
    registers: int
    needs: frozenset[str] = frozenset()
    dot: Literal["vnni", "pairs", "signed"] | None = None
    """How bytes are multiplied and summed in fours: by one instruction, by three that first add pairs in 16 bits, or by
    one that takes both factors as signed."""
    is_x86: bool = True

    def extensions_for(self, op: Op) -> frozenset[str]:
        """What a kernel takes of those that not every processor of the family has."""
        return self.needs & {*_FOR_BYTES * multiplies_bytes(op), *[BF16] * uses_bf16(op), *[AMX] * may_use_amx(op)}

    def features(self, ops: Iterable[Op]) -> tuple[str, ...]:
        """What the code for these needs."""
        return tuple(sorted((self.needs - {*_FOR_BYTES, BF16, AMX}).union(*map(self.extensions_for, ops))))


AVX512 = InstructionSet(
    "avx512", "x86-64-v4", 16, 32, frozenset({"avx512f", "avx512bw", "avx512dq", "avx512vl"}), "pairs"
)
VNNI = replace(AVX512, needs=AVX512.needs | {"avx512vnni"}, dot="vnni")
"""It keeps AVX-512's name, since their float kernels are the same, and so are those kernels' logs."""
WITH_BF16 = replace(VNNI, needs=VNNI.needs | {BF16})
WITH_AMX = replace(WITH_BF16, needs=WITH_BF16.needs | {AMX})
AVX2 = InstructionSet("avx2", "x86-64-v3", 8, 16, frozenset({"avx2", "fma3", "f16c"}), "pairs")
AVX2_VNNI = replace(AVX2, needs=AVX2.needs | {AVX_VNNI}, dot="vnni")
NEON = InstructionSet("neon", "generic", 4, 32, frozenset({"asimd"}), is_x86=False)
NEON_DOT = replace(NEON, needs=NEON.needs | {"asimddp"}, dot="signed")
BASELINE = InstructionSet("baseline", "x86-64", 4, 16, frozenset({X86}))
NAMED = {family.name: family for family in (VNNI, AVX2, NEON_DOT)}
"""By what `--arch` calls them."""


def instruction_set(features: Collection[str]) -> InstructionSet:
    families = (WITH_AMX, WITH_BF16, VNNI, AVX512, AVX2_VNNI, AVX2, NEON_DOT, NEON)
    return next((family for family in families if family.needs.issubset(features)), BASELINE)


@dataclass(frozen=True)
class Processor:
    instructions: InstructionSet
    threads: int
    cache: int
    """Floats in one core's second-level cache."""
    spare_adders: bool = False

    @classmethod
    def here(cls, threads: int) -> "Processor":
        return cls(instruction_set(cpu_features()), threads, _cache_bytes() // 4, has_spare_adders())

    @classmethod
    def typical(cls, instructions: InstructionSet, threads: int) -> "Processor":
        return cls(instructions, threads, _USUAL_CACHE_BYTES // 4)

    @property
    def lanes(self) -> int:
        return self.instructions.lanes

    @property
    def traits(self) -> DeviceTraits:
        largest_pair = 2**15 // 255 if self.instructions.dot == "pairs" else math.inf
        caches = self.cache * self.threads
        return DeviceTraits(
            self.instructions.dot, largest_pair, _CACHES_IN_A_SLICE * caches, caches // 3, LINE,
            largest_head=512, short_scales=True, leaves_rest=True, prologues=True,
            bf16=BF16 in self.instructions.needs, amx=AMX in self.instructions.needs,
            winograd_pixels=_WINOGRAD_PIXELS, pairs=self.spare_adders,
        )  # fmt: skip


def _cache_bytes() -> int:
    """Only Linux tells. Elsewhere the search makes up for a wrong guess."""
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    kibibytes = size.read_text().strip().removesuffix("K") if size.exists() else ""
    return int(kibibytes) * 1024 if kibibytes.isdigit() and int(kibibytes) else _USUAL_CACHE_BYTES
