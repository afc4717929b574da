"""Gives each block of a network its place in one arena, which blocks that are never alive together share."""

from collections.abc import Sequence

from accelc.runtime.runners.tvm_native import ALIGNMENT

from .kernels.base import round_up
from .views import Block


def plan_arena(moments: Sequence[Sequence[Block]]) -> dict[Block, int]:
    """Offsets for the blocks used at each moment. Each takes the lowest gap, which the cache is likeliest to hold."""
    last_use = {block: moment for moment, blocks in enumerate(moments) for block in blocks}
    offsets: dict[Block, int] = {}
    alive: list[Block] = []
    for moment, blocks in enumerate(moments):
        alive = [block for block in alive if last_use[block] >= moment]
        for block in blocks:
            if block in offsets:
                continue
            start = 0
            for other in sorted(alive, key=offsets.__getitem__):
                if start + block.size <= offsets[other]:
                    break
                start = max(start, round_up(offsets[other] + other.size, ALIGNMENT))
            offsets[block] = start
            alive.append(block)
    return offsets
