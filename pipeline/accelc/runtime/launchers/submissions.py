"""Cuts work into submissions for the device at hand, since Windows resets a card that stays in one for two seconds."""

from collections.abc import Iterable
from dataclasses import replace
from math import ceil

from ..devices import Device
from .base import MOST_GROUPS, Dispatch

EFFORT_FOR_EACH_UNIT = 2e9
"""In multiply-adds. A unit that reaches a tenth of its peak takes about a third of a second for that."""


def in_submissions(work: Iterable[tuple[Dispatch, float]], device: Device) -> list[list[Dispatch]]:
    """Takes dispatches with their efforts. One that is too long is cut into as few equal parts as will do."""
    assert device.gpu is not None
    longest, room = EFFORT_FOR_EACH_UNIT * device.gpu.units, -1.0
    submissions: list[list[Dispatch]] = []
    for dispatch, effort in work:
        if not (groups := dispatch.groups):  # it is for other sizes
            continue
        size = ceil(len(groups) / ceil(max(effort / longest, len(groups) / MOST_GROUPS)))
        for start in range(0, len(groups), size):
            if (share := effort * size / len(groups)) > room:
                submissions.append([])
                room = longest
            submissions[-1].append(replace(dispatch, groups=groups[start : start + size]))
            room -= share
    return submissions
