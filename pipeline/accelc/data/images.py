"""Turns image files into a model's input.

The preprocessing is a mapping with these keys: `crop_fraction` (the share of the resized image that is kept, at its
centre), `keep_aspect`, `interpolation`, and `scale`, `mean` and `std`, for `(pixel * scale - mean) / std`.
`shape` gives the sizes of the input's dynamic axes.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from accelc.data.files import refuse_placeholder
from accelc.runtime.errors import AccelcWarning, InputError, UnavailableError, message_of
from accelc.runtime.tensors import Array, TensorSpec
from accelc.support.memory import require_memory

IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}

_MODES = {1: "L", 3: "RGB"}
_USUAL_SIDE = 224


def read_images(files: Sequence[Path], spec: TensorSpec, preprocessing: Mapping[str, Any]) -> Array:
    usual = preprocessing.get("shape") or [_USUAL_SIDE] * len(spec.shape)
    shape = [size if isinstance(size, int) else int(other) for size, other in zip(spec.shape, usual, strict=True)]
    channels_last = len(shape) == 4 and shape[1] not in _MODES and shape[3] in _MODES
    if len(shape) != 4 or not (channels_last or shape[1] in _MODES):
        raise InputError(f"{files[0]} is an image, and the model's input is not one: {spec}.", "Give an .npz file.")
    channels, height, width = (shape[3], *shape[1:3]) if channels_last else shape[1:]
    require_memory(f"Reading {len(files)} images", 3 * len(files) * channels * height * width * 4)
    pixels = np.stack([_pixels(file, _MODES[channels], height, width, preprocessing) for file in files])
    if spec.dtype.kind == "f":
        if "scale" not in preprocessing:
            warnings.warn(
                "The model does not say how it wants images, so they are only resized and scaled to 0..1. If it needs "
                "more, prepare them yourself and give an .npz file.", AccelcWarning, 2,
            )  # fmt: skip
        mean, std = (np.array(preprocessing.get(key, plain), np.float32) for key, plain in (("mean", 0), ("std", 1)))
        pixels = (pixels * np.float32(preprocessing.get("scale", 1 / 255)) - mean) / std
    return np.ascontiguousarray(pixels if channels_last else pixels.transpose(0, 3, 1, 2), spec.dtype)


def scale_before(factors: Array) -> float:
    """The `scale` for a model that begins by multiplying its input by `factors`, to bring it to about 0..1 or ±2."""
    factor = float(np.abs(factors).mean())
    return 1 / 255 if factor > 1 / 8 else 1.0 if factor > 1 / 2048 else 65535 / 255


def vet_image(file: Path) -> None:
    """Refuses a file that is no image, by its header alone."""
    with _opened(file):
        pass


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        from PIL import Image
    except ImportError as error:
        raise UnavailableError("Reading images needs Pillow.", "Run: pip install pillow") from error
    refuse_placeholder(file)
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image: {message_of(error)}") from error


def _pixels(file: Path, mode: str, height: int, width: int, preprocessing: Mapping[str, Any]) -> Array:
    with _opened(file) as opened:
        from PIL import Image, ImageOps

        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):  # which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert(mode)
    fraction = preprocessing.get("crop_fraction", 1.0)
    size = (max(width, int(width / fraction)), max(height, int(height / fraction)))
    if preprocessing.get("keep_aspect"):
        zoom = max(size[0] / image.width, size[1] / image.height)
        size = (max(size[0], int(image.width * zoom)), max(size[1], int(image.height * zoom)))
    image = image.resize(size, Image.Resampling[preprocessing.get("interpolation", "bilinear").upper()])
    left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
    return np.asarray(image.crop((left, top, left + width, top + height))).reshape(height, width, -1)
