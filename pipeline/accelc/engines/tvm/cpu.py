"""What kernels need to know of the processor."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from accelc.runtime.devices import cpu_features

LINE = 16
"""Floats in a cache line."""

_USUAL_CACHE_BYTES = 512 * 1024


@dataclass(frozen=True)
class InstructionSet:
    name: str
    llvm_cpu: str
    lanes: int
    """Floats in a vector register."""
    registers: int
    needs: frozenset[str] = frozenset()


AVX512 = InstructionSet("avx512", "x86-64-v4", 16, 32, frozenset({"avx512f", "avx512bw", "avx512dq", "avx512vl"}))
AVX2 = InstructionSet("avx2", "x86-64-v3", 8, 16, frozenset({"avx2", "fma3", "f16c"}))
NEON = InstructionSet("neon", "generic", 4, 32, frozenset({"asimd"}))
BASELINE = InstructionSet("baseline", "generic", 4, 16)


def instruction_set(features: Collection[str]) -> InstructionSet:
    return next(family for family in (AVX512, AVX2, NEON, BASELINE) if family.needs.issubset(features))


@dataclass(frozen=True)
class Cpu:
    instructions: InstructionSet
    threads: int
    cache: int
    """Floats in one core's second-level cache."""

    @classmethod
    def here(cls, threads: int) -> "Cpu":
        return cls(instruction_set(cpu_features()), threads, _cache_bytes() // 4)

    @property
    def lanes(self) -> int:
        return self.instructions.lanes


def _cache_bytes() -> int:
    """Only Linux tells. Elsewhere the search makes up for a wrong guess."""
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    kibibytes = size.read_text().strip().removesuffix("K") if size.exists() else ""
    return int(kibibytes) * 1024 if kibibytes.isdigit() and int(kibibytes) else _USUAL_CACHE_BYTES
