"""Marks the products that find their weights in the cache, as each step of a recurrent layer does."""

from collections import deque
from dataclasses import replace

from ..ops import MatrixProduct
from .network import Launch, LoweredNetwork
from .views import View

_REMEMBERED = 2
"""A step may have this many products."""


def mark_warm_weights(network: LoweredNetwork) -> None:
    recent, replaced = deque[View](maxlen=_REMEMBERED), dict[Launch, Launch | None]()
    for launch in network.launches:
        if launch.weights in recent and isinstance(launch.op, MatrixProduct):
            replaced[launch] = replace(launch, op=replace(launch.op, warm=True))
        if launch.weights:
            recent.append(launch.weights)
    network.substitute(replaced)
