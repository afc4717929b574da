"""A folder with a folder of images for each class. Classes are numbered by their names' order, as in torchvision."""

import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from accelc.data.images import read_images
from accelc.data.samples import image_files
from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array, TensorSpec
from accelc.runtime.training.recipe import LABELS, Training
from accelc.training.data.arrays import FORMATS
from accelc.training.data.base import Data


class ImageData(Data):
    def __init__(
        self, path: Path, specs: Sequence[TensorSpec], training: Training, preprocessing: Mapping[str, Any],
        classes: Sequence[str],
    ) -> None:  # fmt: skip
        folders = sorted(item.name for item in path.iterdir() if item.is_dir() and not item.name.startswith("."))
        found = {name: files for name in folders if (files := image_files(path / name))}
        if not found:
            raise InputError(f"{path} holds neither .npy files nor folders of images.", FORMATS)
        by_name = {spec.name: spec for spec in specs}
        if len(specs) != 2 or LABELS not in by_name or math.prod(map(int, by_name[LABELS].shape[1:])) != 1:
            raise InputError(
                f"Each image in {path} has one label, and this model trains on {'; '.join(map(str, specs))}.",
                "Give an .npz file, or a folder of .npy files.",
            )
        self.path, self.classes, self._preprocessing = path, tuple(classes or found), preprocessing
        if unknown := [name for name in found if name not in self.classes]:
            raise InputError(f"{path} has the class {unknown[0]!r}, which the training images do not.")
        most = 2 if training.recipe.loss == "bce" else known.count if (known := training.classes_of(LABELS)) else None
        if most and len(self.classes) > most:
            raise InputError(f"The labels are out of range: {path} has {len(found)} classes, and the model has {most}.")
        labels = by_name.pop(LABELS)
        (self._input,) = by_name.values()
        self._files = [file for files in found.values() for file in files]
        self.rows = len(self._files)
        numbers = np.repeat([*map(self.classes.index, found)], [*map(len, found.values())])
        self._labels = numbers.astype(labels.dtype).reshape(-1, *map(int, labels.shape[1:]))
        self.checksum = zlib.crc32(self._labels.data)
        self.read(np.array([0]))  # refuses a model that takes no images
        for row, file in enumerate(self._files):
            try:
                Image.open(file).close()  # which reads only its header
            except (OSError, ValueError, Image.DecompressionBombError):
                self.read(np.array([row]))  # says what is wrong with it

    def read(self, rows: Array) -> dict[str, Array]:
        images = read_images([self._files[row] for row in rows], self._input, self._preprocessing)
        return {self._input.name: images, LABELS: self._labels[rows]}
