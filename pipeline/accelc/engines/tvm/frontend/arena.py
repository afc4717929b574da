"""Gives each intermediate result a place in one block of memory."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from ..shapes import round_up
from ..sizes import Dim, is_open, larger, usual
from .views import Block


def plan_arena(moments: Sequence[Sequence[Block]], alignment: int) -> tuple[dict[Block, Dim], Dim]:
    """The offsets of the blocks used at each moment, and the arena's size. Those never alive together share memory."""
    last_use = {block: moment for moment, blocks in enumerate(moments) for block in blocks}
    first_use = {block: moment for moment, blocks in reversed(list(enumerate(moments))) for block in blocks}
    lives = {block: range(first_use[block], last + 1) for block, last in last_use.items()}
    offsets = _in_gaps({block: life for block, life in lives.items() if not is_open(block.size)}, alignment)
    end = round_up(max((offset + block.size for block, offset in offsets.items()), default=0), alignment)
    slots = _in_slots({block: life for block, life in lives.items() if is_open(block.size)})
    sizes = (round_up(reduce(larger, dict.fromkeys(block.size for block in slot)), alignment) for slot in slots)
    *starts, end = accumulate(sizes, initial=end)
    return offsets | {block: start for slot, start in zip(slots, starts, strict=True) for block in slot}, end


def _in_gaps(lives: dict[Block, range], alignment: int) -> dict[Block, Dim]:
    """Each takes the lowest gap, which the cache is likeliest to hold."""
    offsets: dict[Block, Dim] = {}
    alive: list[Block] = []
    for block, life in lives.items():
        alive = [other for other in alive if life.start in lives[other]]
        start = 0
        for other in sorted(alive, key=offsets.__getitem__):
            if start + block.size <= offsets[other]:
                break
            start = max(start, round_up(offsets[other] + other.size, alignment))
        offsets[block] = start
        alive.append(block)
    return offsets


def _in_slots(lives: dict[Block, range]) -> list[list[Block]]:
    """Where sizes vary there is no telling what fits a gap, so blocks take turns in slots that fit them all."""
    slots: list[list[Block]] = []
    for block, life in lives.items():

        def misfit(slot: list[Block], size: Dim = block.size) -> tuple[bool, int]:
            return all(other.size != size for other in slot), abs(
                max(usual(other.size) for other in slot) - usual(size)
            )

        if free := [slot for slot in slots if life.start not in lives[slot[-1]]]:
            min(free, key=misfit).append(block)
        else:
            slots.append([block])
    return slots
