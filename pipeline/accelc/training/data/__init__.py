"""Training data, read a batch at a time."""

from collections.abc import Sequence
from pathlib import Path

from accelc.runtime.errors import InputError
from accelc.runtime.manifest import ModelInfo
from accelc.runtime.tensors import TensorSpec
from accelc.runtime.training.recipe import Training
from accelc.training.data.arrays import FORMATS, ArrayData, holds_arrays
from accelc.training.data.base import Data
from accelc.training.data.images import ImageData

__all__ = ["Data", "open_data"]


def open_data(
    path: Path, specs: Sequence[TensorSpec], training: Training, model: ModelInfo, classes: Sequence[str] = ()
) -> Data:
    """Raises `InputError` for all that can be known to be wrong without reading every sample.

    `classes` are those of the training images, by which held-out ones must be numbered too.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.", FORMATS)
    if path.is_dir() and not holds_arrays(path):
        return ImageData(path, specs, training, model.preprocessing, classes)
    return ArrayData(path, specs, training)
