"""The geometry that convolutions and pooling share."""

from dataclasses import dataclass

from accelc.engines.tvm.views import Dims

Pair = tuple[int, int]
"""Down, then across."""


@dataclass(frozen=True)
class Window:
    """A window that slides over images whose axes are (image, y, x, channel)."""

    image: Dims
    strides: Dims
    """The image's, in memory."""
    size: Pair
    step: Pair
    dilation: Pair
    before: Pair
    after: Pair
    """Padding, like `before`."""
    places: Pair
    """The size of the result."""

    def __str__(self) -> str:
        return ";".join("x".join(map(str, part)) for part in vars(self).values())

    def reach(self, axis: int) -> int:
        """How many rows or columns, padding included, the window passes over."""
        return (self.places[axis] - 1) * self.step[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1
