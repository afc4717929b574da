"""The factor by which a step in fp16 multiplies its loss, so that small gradients do not round to zero."""

from dataclasses import dataclass

from ..errors import CheckError

LOSS_SCALE = "step/loss-scale"
LONGEST_GRADIENT = 65_504.0
"""The largest fp16, for all scaled gradients together. Some GPUs round an overflow down to it, and not to infinity."""

_LEAST, _MOST = 2.0**-16, 2.0**24
_STEPS_BETWEEN_RISES = 100


@dataclass
class LossScale:
    """Always a power of two, which changes no digit."""

    value: float = 2.0**16

    def lowered(self) -> "LossScale":
        if self.value <= _LEAST:
            raise CheckError(
                "The gradients do not fit in fp16 at any scale, so the step was not taken.",
                "Look for extreme values in the data, or train in fp32.",
            )
        return LossScale(self.value / 4)

    def follow(self, number: int, used: "LossScale", length: float) -> None:
        """After the step of this number, whose scaled gradients had this length."""
        may_rise = number % _STEPS_BETWEEN_RISES == 0 and length < LONGEST_GRADIENT / 4
        self.value = min(used.value * (2 if may_rise else 1), _MOST)
