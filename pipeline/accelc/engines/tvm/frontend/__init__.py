"""From an ONNX graph to operators on planned memory, for any kind of device."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceTraits:
    """All that the front end knows of a device."""

    dot: str | None = None
    """Its name for how it multiplies bytes. Without one, quantised products are done in floats. With "signed",
    its sums are those of unsigned bytes less 128."""
    largest_pair: float = math.inf
    """The most that two neighbouring 8-bit weights may add up to before that overflows."""
    room: float = math.inf
    """The most floats that a layer should read or write at a time. A larger batch goes through in slices."""
    near_room: float = math.inf
    """The floats that stay in the cores' own caches from one layer to the next."""
    line: int = 16
    """Floats that are fetched from memory together."""
    serial: bool = True
    """Whether one thread may run through a whole tensor, as in the code that Relax has for scattering and scanning."""
    integers: str = "int64"
    """The widest that it has."""
    half: bool = False
    """Whether it takes fp16. That is only a way to store floats: kernels compute in fp32."""
    largest_head: int = 0
    """The most columns for which it has one template for the whole of attention."""
    short_scales: bool = False
    """Whether it reads the scales of blocks in 16 bits."""
    leaves_rest: bool = False
    """Whether ONNX Runtime can take over, in the same memory, where a graph has an operator that it lacks."""
    prologues: bool = False
    """Whether its products can make their own left factors."""
    bf16: bool = False
    """Whether it multiplies in bf16. Without that, products that are marked for it stay in fp32."""
    amx: bool = False
    """Whether it has matrix units for that, which outrun Winograd's method in fp32."""
    winograd_pixels: float = math.inf
    """From so many on, Winograd's convolution in fp32 gains more than narrow types that only double the speed."""
    pairs: bool = False
    """Whether its products gain by trading multiplications for additions."""

    @property
    def dot_for_blocks(self) -> str | None:
        return None if self.dot == "signed" else self.dot
