"""Tiles of a product in bf16 on Intel's AMX, whose eight registers each hold a matrix of up to 16 by 16 words.

A packed panel already lies as AMX wants its right factor.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from math import prod

from tvm import tirx

from ..ops import MatrixProduct, may_use_amx
from ..search import Schedule
from ..shapes import Axes, ceil_div, divisors
from ..sizes import Dim, is_open
from ..tir import Expr, offset_of, typed
from .bf16 import PLACEHOLDER
from .code import Code, Pointer, choose, integer
from .tiles import Tile, Upcoming

_SIDE = 16
_FEWEST_ROWS = 4
"""In a register. With fewer, loading the weights takes as long as vectors would."""
_SUMS, _LEFT, _RIGHT = (0, 1, 2, 3), (4, 5), (6, 7)


def amx_tiles(op: MatrixProduct) -> list[Schedule]:
    """The tile that suits the product, if one does. The rows in a register must be evenly spaced."""
    rows = op.rows
    if not may_use_amx(op) or is_open(*rows.shape, op.depth.size):
        return []
    evenly = min(ceil_div(rows.size, 2 * ceil_div(rows.size, 2 * _SIDE)), rows.size // 2)
    height = evenly if len(rows.shape) == 1 else _largest_part(rows.shape[-1])
    return [{"rows": 2 * height, "vectors": 2, "amx": True}] if height >= _FEWEST_ROWS else []


@dataclass(frozen=True, kw_only=True)
class AmxTile(Tile):
    """Two by two registers of sums, from two of each factor."""

    row_stride: Dim

    @contextmanager
    def set_up(self, code: Code, depth: Axes) -> Iterator[None]:
        height, terms = self.rows // 2, _largest_part(depth.shape[-1])
        shapes = [(height, _SIDE)] * len(_SUMS) + [(height, terms)] * len(_LEFT) + [(terms, _SIDE)] * len(_RIGHT)
        rows, words = zip(*shapes, strict=True)
        settings = struct.pack("<B15x8H16x8B8x", 1, *(4 * count for count in words), *rows)
        numbers = [tirx.IntImm("int32", word) for word in struct.unpack("<16i", settings)]
        place = code.reserve(len(numbers))
        code.store(place, tirx.reinterpret(typed("float32", _SIDE), tirx.Shuffle(numbers, list(range(_SIDE)))))
        _instruction(code, "ldtilecfg", operands=[tirx.address_of(place.load())])
        yield
        _instruction(code, "tilerelease")  # or the system saves 8 KB of them at each switch of threads

    def multiply(
        self,
        code: Code,
        rows: Sequence[Pointer],
        depth: Axes,
        panel: Pointer,
        upcoming: Upcoming | None,
        target: Pointer,
        adds: Expr = False,
    ) -> None:
        (*taps, run), height, adds = depth.shape, self.rows // 2, code.let(choose(adds, 1, 0))
        terms = _largest_part(run)
        corners = [target + (down * height * self.width + across * _SIDE) for down in (0, 1) for across in (0, 1)]
        for register, corner in zip(_SUMS, corners, strict=True):
            for _ in code.when(adds > 0):
                _move(code, "tileloadd64", register, corner, self.width)
            for _ in code.when(adds < 1):
                _instruction(code, "tilezero", register)
        for tap in code.loop(prod(taps)):
            skipped = code.let(offset_of(tap, tuple(taps), depth.strides[:-1]))
            for part in code.loop(run // terms):
                step, along = code.let(tap * run + part * terms), code.let(skipped + part * terms)
                if upcoming:
                    upcoming.fetch(code, step, terms)
                for half in (0, 1):
                    _move(code, "tileloadd64", _LEFT[half], rows[half * height] + along, self.row_stride)
                    _move(code, "tileloadd64", _RIGHT[half], panel + (step * self.width + half * _SIDE), self.width)
                for register, factors in zip(_SUMS, product(_LEFT, _RIGHT), strict=True):
                    _instruction(code, "tdpbf16ps", register, *factors)
        for register, corner in zip(_SUMS, corners, strict=True):
            _move(code, "tilestored64", register, corner, self.width)


def _largest_part(count: int) -> int:
    return max(part for part in divisors(count) if part <= _SIDE)


def _move(code: Code, name: str, register: int, start: Pointer, stride: Dim) -> None:
    _instruction(code, name, register, operands=[tirx.address_of(start.load()), integer(4 * stride)])


def _instruction(code: Code, name: str, *registers: int, operands: Sequence[Expr] = ()) -> None:
    numbers = (tirx.IntImm("int8", register) for register in registers)
    code.emit(tirx.Evaluate(tirx.call_extern("void", PLACEHOLDER + name, *numbers, *operands)))
