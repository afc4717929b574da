"""Varies the images of a training batch at random."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accelc.runtime.errors import InputError, did_you_mean
from accelc.runtime.inputs.images import image_form
from accelc.runtime.tensors import Array, Arrays, TensorSpec
from accelc.runtime.training.recipe import LABELS

_KINDS = ("flip", "crop")
_LONGEST_SHIFT = 1 / 8
"""Of a side: 4 pixels of 32, as is usual."""


@dataclass(frozen=True)
class Augmenter:
    kinds: Collection[str]
    name: str
    channels_first: bool

    @classmethod
    def of(cls, kinds: Collection[str], specs: Sequence[TensorSpec], preprocessing: Mapping[str, Any]) -> "Augmenter":
        if stray := next((kind for kind in kinds if kind not in _KINDS), None):
            raise InputError(f"--augment cannot be {stray!r}.", did_you_mean(stray, _KINDS))
        images = [(spec, form) for spec in specs if spec.name != LABELS and (form := image_form(spec, preprocessing))]
        if len(images) != 1 or sum(len(spec.shape) > 2 for spec in specs) != 1:
            raise InputError("--augment is for a model that takes one image, and whose labels do not lie in it.")
        ((spec, form),) = images
        return cls(kinds, spec.name, form.channel_axis == 1)

    def varied(self, batch: Arrays, random: np.random.Generator) -> dict[str, Array]:
        images = np.moveaxis(batch[self.name], 1, -1) if self.channels_first else batch[self.name]
        rows, columns = (self._places(len(images), size, random) for size in images.shape[1:3])
        if "flip" in self.kinds:
            columns = np.where(random.random((len(images), 1)) < 0.5, columns[:, ::-1], columns)
        varied = images[np.arange(len(images))[:, None, None], rows[:, :, None], columns[:, None, :]]
        return {**batch, self.name: np.moveaxis(varied, -1, 1) if self.channels_first else varied}

    def _places(self, count: int, size: int, random: np.random.Generator) -> Array:
        """For each image, where along one side each new pixel comes from. Beyond an edge, the image is mirrored."""
        most = int(size * _LONGEST_SHIFT) * ("crop" in self.kinds)
        return np.pad(np.arange(size), most, "reflect").take(
            random.integers(2 * most + 1, size=(count, 1)) + np.arange(size)
        )
