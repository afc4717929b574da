"""The ways from noise to an image, with the arithmetic of the schedulers of the same names in diffusers.

At each time, a noisy image is `(image + sigma · noise) / √(1 + sigma²)`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..tensors import Array
from .description import Diffusion, Schedule

_KARRAS_POWER = 7


@dataclass(frozen=True)
class Denoising:
    """One image's way."""

    diffusion: Diffusion
    schedule: Schedule
    steps: int
    predict: Callable[[Array, float], Array]
    """The network, on a noisy image at a time."""

    def euler(self, noise: Array) -> Array:
        times, sigmas = self._levels(self._times(self.steps), are_whole=False)
        x: Array = noise * (np.hypot(sigmas[0], 1) if self.schedule.spacing == "leading" else sigmas[0])
        for time, (sigma, following) in zip(times, pairwise(sigmas), strict=True):
            x = _towards(self._image(x, time, sigma), x, sigma, following)
        return x

    def ddim(self, noise: Array) -> Array:
        trained, times = self._sigmas, self._times(self.steps).round().astype(int)
        ends = times - len(trained) // self.steps
        sigmas = np.where(ends >= 0, trained[ends], 0.0 if self.schedule.ends_at_zero else trained[0])
        for time, following in zip(times, sigmas, strict=True):
            x = noise * np.hypot(trained[time], 1)
            image = self._image(x, time, trained[time])
            clipped = image if (clip := self.schedule.clip) is None else image.clip(-clip, clip)
            noise = (clipped + (x - image) * (following / trained[time])) / np.hypot(following, 1)
        return noise

    def dpm(self, noise: Array) -> Array:
        """DPM-Solver++ of the second order, which extrapolates from the image of the step before."""
        times = self._times(self.steps) if self.schedule.spacing == "trailing" else self._times(self.steps + 1)[:-1]
        times, sigmas = self._levels(times.round(), are_whole=True)
        x, earlier = noise * np.hypot(sigmas[0], 1), None
        for step, (time, (sigma, following)) in enumerate(zip(times, pairwise(sigmas), strict=True)):
            aim = image = self._image(x, time, sigma)
            is_plain_end = step == len(times) - 1 and (self.schedule.ends_at_zero or self.steps < 15)
            if earlier is not None and not is_plain_end and sigmas[step - 1] != sigma:
                aim = image + (image - earlier) * (np.log(sigma / following) / np.log(sigmas[step - 1] / sigma) / 2)
            x, earlier = _towards(aim, x, sigma, following), image
        return np.asarray(x / np.hypot(sigmas[-1], 1))

    @property
    def _sigmas(self) -> Array:
        signal: Array = np.array(self.diffusion.signal).clip(min=2**-24)
        return np.asarray(np.sqrt(1 / signal - 1))

    def _times(self, count: int) -> Array:
        """The latest first."""
        trained, schedule = len(self.diffusion.signal), self.schedule
        if schedule.spacing == "leading":
            return (np.arange(count)[::-1] * (trained // count) + schedule.offset).clip(max=trained - 1)
        if schedule.spacing == "trailing":
            return (trained - np.arange(count) * (trained / count)).round() - 1
        return np.linspace(0, trained - 1, count)[::-1]

    def _levels(self, times: Array, are_whole: bool) -> tuple[Array, Array]:
        """The times, and their sigmas with the last step's end."""
        trained = self._sigmas
        sigmas = np.interp(times, range(len(trained)), trained)
        if self.schedule.karras:
            ends = (trained[::-1] if are_whole else sigmas)[[0, -1]] ** (1 / _KARRAS_POWER)
            sigmas = np.linspace(ends[0], ends[1], len(times)) ** _KARRAS_POWER
            times = np.interp(np.log(sigmas), np.log(trained), range(len(trained)))
        return times.round() if are_whole else times, np.append(sigmas, 0 if self.schedule.ends_at_zero else trained[0])

    def _image(self, x: Array, time: float, sigma: float) -> Array:
        """What the network takes `x` for, without its noise."""
        scale = np.hypot(sigma, 1)
        output = self.predict(x / scale, time)
        if self.diffusion.predicts == "v_prediction":
            return np.asarray(x / scale**2 - output * (sigma / scale))
        return x - sigma * output if self.diffusion.predicts == "epsilon" else output


def _towards(image: Array, x: Array, sigma: float, following: float) -> Array:
    return np.asarray(image + (x - image) * (following / sigma))


SCHEDULERS: dict[str, Callable[[Denoising, Array], Array]] = {
    "euler": Denoising.euler,
    "ddim": Denoising.ddim,
    "dpm++": Denoising.dpm,
}
