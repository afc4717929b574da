"""`--scale`, `--mean` and `--std`, which say how pixels become a model's input."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from accelc.runtime.errors import InputError
from accelc.runtime.inputs.images import USUAL_SCALE, image_form
from accelc.runtime.tensors import TensorSpec

Numbers = str | float | Sequence[float]

_HINTS = {
    "scale": "Give one number above zero, like 1 or 1/255.",
    "mean": "Give one number, or one for each channel, like 0.485,0.456,0.406.",
    "std": "Give one number above zero, or one for each channel, like 0.229,0.224,0.225.",
}


@dataclass(frozen=True)
class Scaling:
    """Each is empty where the user leaves it to the model."""

    scale: tuple[float, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @classmethod
    def of(cls, scale: Numbers | None, mean: Numbers | None, std: Numbers | None) -> "Scaling":
        return cls(_parsed("scale", scale), _parsed("mean", mean), _parsed("std", std))

    def applied_to(self, preprocessing: Mapping[str, Any], inputs: Sequence[TensorSpec]) -> dict[str, Any]:
        given = {name: list(values) for name, values in vars(self).items() if values}
        if not given:
            return dict(preprocessing)
        channels = _channels(inputs, preprocessing, option=next(iter(given)))
        for name, values in given.items():
            if len(values) not in (1, channels):
                problem = f"--{name} has {len(values)} numbers, and the model's images have {channels} channels."
                raise InputError(problem, _HINTS[name])
        scale = self.scale[0] if self.scale else preprocessing.get("scale", USUAL_SCALE)
        if not self.scale and max(self.mean, default=0) > 255 * scale:
            raise InputError(
                f"--mean {max(self.mean):g} is brighter than white: pixels are first scaled to 0..{255 * scale:g}.",
                "For a mean of pixels from 0 to 255, add --scale 1.",
            )
        return {**preprocessing, **given, "scale": scale}


def _channels(inputs: Sequence[TensorSpec], preprocessing: Mapping[str, Any], option: str) -> int:
    spec = inputs[0]
    if len(inputs) != 1 or spec.dtype.kind != "f" or (form := image_form(spec, preprocessing)) is None:
        takes = "; ".join(map(str, inputs))
        raise InputError(f"--{option} is for a model that takes images as floats, and this one takes {takes}.")
    return form.channels


def _parsed(name: str, given: Numbers | None) -> tuple[float, ...]:
    if given is None:
        return ()
    parts = re.split(r"[\s,;]+", given.strip("[]() ")) if isinstance(given, str) else np.ravel(given).tolist()
    try:
        values = tuple(float(Fraction(part) if "/" in str(part) else part) for part in parts)
    except (ValueError, TypeError, ArithmeticError):
        values = ()
    least = -math.inf if name == "mean" else 0
    if len(values) not in ((1,) if name == "scale" else (1, 3)) or not all(least < x < math.inf for x in values):
        raise InputError(f"--{name} cannot be {given!r}.", _HINTS[name])
    return values
