"""Joins object files into one piece of machine code that can lie at any address, on any system.

A system's own linker would do that for one system only, and Windows comes with none.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from accelc.runtime.errors import EngineError
from accelc.runtime.kernels.cpu_program import Symbols

_SECTION = np.dtype("u4,u4,u8,u8,u8,u8,u4,u4,u8,u8")
_SYMBOL = np.dtype("u4,u1,u1,u2,u8,u8")
_RELOCATION = np.dtype("u8,u4,u4,i8")
_PROGRAM_BITS, _SYMBOL_TABLE, _RELOCATIONS = 1, 2, 4
_WRITTEN, _LOADED = 1, 2
_WORD, _STUB = 8, 16

# On x86, an import's stub loads its address into rax and comes here. Floats lie in the same registers on every system.
_BRIDGE = bytes.fromhex(
    "803d 00000000 00"  # cmp byte [is Windows], 0
    "7502 ffe0"  # jne over; jmp rax
    "4883ec28 4989d0 4889f2 4889f9"  # sub rsp, 40; mov r8, rdx; mov rdx, rsi; mov rcx, rdi
    "ffd0 4883c428 c3"  # call rax; add rsp, 40; ret
)

_Patch = Callable[[int, int, int], int]
"""From the 32 bits at a place, that place and the target, to the new bits."""


def _distance(bits: int, place: int, target: int) -> int:
    return target - place


def _branch(bits: int, place: int, target: int) -> int:
    return bits | (target - place >> 2) & 0x3FFFFFF


def _page(bits: int, place: int, target: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return bits | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(shift: int) -> _Patch:
    return lambda bits, place, target: bits | (target & 0xFFF) >> shift << 10


_PATCHES: dict[int, _Patch] = {2: _distance, 4: _distance, 261: _distance, 275: _page, 282: _branch, 283: _branch}
_PATCHES |= {kind: _within_page(shift) for kind, shift in ((277, 0), (278, 0), (284, 1), (285, 2), (286, 3), (299, 4))}
"""By the numbers that ELF gives them, for x86 and for Arm."""


def join(objects: Iterable[bytes], is_x86: bool) -> tuple[bytes, Symbols]:
    image, offsets = bytearray(), dict[str, int]()
    relocations = [relocation for content in objects for relocation in _add(content, image, offsets)]
    imports = sorted({target for _, _, target, _ in relocations if isinstance(target, str)} - offsets.keys())
    image += bytes(-len(image) % _STUB)
    stubs = {name: len(image) + _STUB * number for number, name in enumerate(imports)}
    bridge = len(image) + _STUB * len(imports)
    words = bridge + 2 * _STUB
    for number, stub in enumerate(stubs.values()):
        word = words + _WORD * number
        if is_x86:  # mov rax, [word]; jmp bridge
            image += struct.pack("<3sici4x", b"\x48\x8b\x05", word - stub - 7, b"\xe9", bridge - stub - 12)
        else:  # ldr x16, word; br x16
            image += struct.pack("<II8x", 0x58000010 | (word - stub >> 2) << 5, 0xD61F0200)
    image += _BRIDGE.ljust(2 * _STUB, b"\0") + bytes(_WORD * (len(imports) + 1))
    struct.pack_into("<i", image, bridge + 2, len(image) - _WORD - (bridge + 7))
    known = stubs | offsets
    for place, kind, target, addend in relocations:
        if kind not in _PATCHES or target is None:
            raise EngineError(f"The kernels' code has a relocation that accelc cannot make, of type {kind}.")
        (bits,), address = struct.unpack_from("<I", image, place), known[target] if isinstance(target, str) else target
        struct.pack_into("<I", image, place, _PATCHES[kind](bits, place, address + addend) & 0xFFFFFFFF)
    return bytes(image), Symbols(offsets, tuple(imports))


def _add(content: bytes, image: bytearray, offsets: dict[str, int]) -> Iterator[tuple[int, int, int | str | None, int]]:
    """Appends an ELF file's code and constants. Gives each place that refers to an offset, or to another's name."""
    (first,), (count,) = struct.unpack_from("<Q", content, 0x28), struct.unpack_from("<H", content, 0x3C)
    sections, starts = np.frombuffer(content, _SECTION, count, first).tolist(), {}

    def rows(section: Any, row: np.dtype[Any]) -> Any:
        return np.frombuffer(content, row, section[5] // row.itemsize, section[4]).tolist()

    for number, (_, kind, flags, _, offset, size, _, _, alignment, _) in enumerate(sections):
        if kind == _PROGRAM_BITS and flags & (_WRITTEN | _LOADED) == _LOADED:
            image += bytes(-len(image) % max(1, alignment))
            starts[number] = len(image)
            image += content[offset : offset + size]
    table = next(section for section in sections if section[1] == _SYMBOL_TABLE)
    targets: list[int | str | None] = []
    for name_at, info, _, home, value, _ in rows(table, _SYMBOL):
        name_at += sections[table[6]][4]
        name = content[name_at : content.index(b"\0", name_at)].decode()
        targets.append(starts[home] + value if home in starts else None if home else name)
        if home in starts and info >> 4:  # it is not local
            offsets[name] = starts[home] + value
    for section in sections:
        if section[1] == _RELOCATIONS and section[7] in starts:
            for offset, kind, symbol, addend in rows(section, _RELOCATION):
                yield starts[section[7]] + offset, kind, targets[symbol], addend
