"""What a matrix product does with a 32-bit word of each factor: one float, or four 8-bit terms of its sum.

Words travel as floats either way, so tiles, panels, padding and blocking serve both kinds.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from tvm import tirx

from accelc.engines.tvm.cpu import Dot
from accelc.runtime.tensors import Array

from .code import Expr, bits_of, lanes_of, splat, typed

TERMS = 4
"""Bytes in a word."""


@dataclass(frozen=True)
class Floats:
    spare_registers: ClassVar = 0

    def __str__(self) -> str:
        return ""

    def padding(self, lanes: int) -> Expr:
        return splat(0.0, lanes)

    def accumulate(self, total: Expr, left: Expr, right: Expr) -> Expr:
        return left * right + total

    def add(self, total: Expr, other: Expr) -> Expr:
        return total + other

    def result(self, total: Expr) -> Expr:
        return total


@dataclass(frozen=True)
class Bytes:
    """Unsigned on the left, signed on the right, and summed as 32-bit integers."""

    dot: Dot
    zero: int = 0
    """The left factor's byte that stands for zero, where images are padded."""

    def __str__(self) -> str:
        return self.dot

    @property
    def spare_registers(self) -> int:
        return 2 if self.dot == "pairs" else 0

    def padding(self, lanes: int) -> Expr:
        word = int.from_bytes([self.zero] * TERMS, signed=True)
        return _as_words(splat(tirx.IntImm("int32", word), lanes))

    def accumulate(self, total: Expr, left: Expr, right: Expr) -> Expr:
        lanes = lanes_of(total)
        sums = typed("int32", lanes)
        left, right = (tirx.reinterpret(typed("int8", TERMS * lanes), words) for words in (left, right))
        if self.dot == "vnni":
            return _as_words(_x86(sums, f"avx512.vpdpbusd.{32 * lanes}", bits_of(total), left, right))
        in_twos, in_fours = _PAIRWISE[lanes]
        pairs = _x86(typed("int16", 2 * lanes), in_twos, left, right)
        return _as_words(bits_of(total) + _x86(sums, in_fours, pairs, splat(tirx.IntImm("int16", 1), 2 * lanes)))

    def add(self, total: Expr, other: Expr) -> Expr:
        return _as_words(bits_of(total) + bits_of(other))

    def result(self, total: Expr) -> Expr:
        return bits_of(total).astype(total.ty)


Arithmetic = Floats | Bytes
FLOATS = Floats()

_PAIRWISE = {8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"), 16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")}
"""By the lanes of a vector."""


def in_words(weights: Array) -> Array:
    """From bytes with the axes (..., depth, column) to words. Zeros fill up the last."""
    *outer, depth, columns = weights.shape
    filled = np.pad(weights, [(0, 0)] * len(outer) + [(0, -depth % TERMS), (0, 0)])
    terms = filled.reshape(*outer, -1, TERMS, columns).swapaxes(-1, -2)
    return np.ascontiguousarray(terms).view(np.int32)[..., 0]


def is_exact(dot: Dot, words: Array) -> bool:
    """Without VNNI, neighbouring products are first added in 16 bits, where large weights would saturate."""
    if dot == "vnni":
        return True
    pairs = np.ascontiguousarray(words).view(np.int8).reshape(-1, 2).astype(np.int16)
    return bool(np.abs(pairs.sum(axis=1)).max() * 255 < 2**15)


def _x86(kind: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(kind, f"llvm.x86.{name}", *operands)


def _as_words(sums: Expr) -> Expr:
    return tirx.reinterpret(typed("float32", lanes_of(sums)), sums)
