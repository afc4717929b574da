"""Turns image files into a model's input.

The preprocessing is a mapping with these keys: `crop_fraction` (the share of the resized image that is kept, at its
centre), `keep_aspect`, `interpolation`, and `scale`, `mean` and `std`, for `(pixel * scale - mean) / std`, where a
pixel runs from 0 to 255. `shape` gives the sizes of the input's dynamic axes.
"""

import struct
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import AccelcWarning, InputError, advice, message_of
from ..memory import require_memory
from ..tensors import Array, TensorSpec
from .files import refuse_placeholder
from .folders import is_hidden

USUAL_SCALE = 1 / 255

_MODES = {1: "L", 3: "RGB"}
_USUAL_SIDE = 224
# Pillow knows these by their headers, and leaves their pixels to other programs.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, NotImplementedError, struct.error, Image.DecompressionBombError)


class ImageForm(NamedTuple):
    channels: int
    height: int
    width: int
    channel_axis: int | None
    """In an array of several images."""


def images_among(files: Iterable[Path], folder: Path) -> list[Path]:
    """Those that are named as images, of which a damaged one is later refused, and those that prove to be images."""
    return [file for file in files if not is_hidden(file, folder) and _is_image(file)]


def image_form(spec: TensorSpec, preprocessing: Mapping[str, Any]) -> ImageForm | None:
    """None unless the input takes images. With three axes, it has colours and no batch, or is a batch of squares."""
    if len(spec.shape) not in (3, 4):
        return None
    sizes = _sizes(spec, preprocessing)
    for is_first, channels in ((True, sizes[-3]), (False, sizes[-1])):
        if channels in (_MODES if len(sizes) == 4 else (3,)):
            height, width = sizes[-2:] if is_first else sizes[-3:-1]
            return ImageForm(channels, height, width, 1 if is_first else 3)
    return ImageForm(1, sizes[1], sizes[2], None) if len(sizes) == 3 and sizes[1] == sizes[2] else None


def read_images(files: Sequence[Path], spec: TensorSpec, preprocessing: Mapping[str, Any]) -> Array:
    if (form := image_form(spec, preprocessing)) is None:
        raise InputError(f"{files[0]} is an image, and the model's input is not one: {spec}.", "Give an .npz file.")
    channels, height, width, axis = form
    require_memory(f"Reading {len(files)} images", 3 * len(files) * channels * height * width * 4)
    pixels = np.stack([_pixels(file, channels, height, width, preprocessing) for file in files])
    if spec.dtype.kind == "f":
        if "scale" not in preprocessing:
            warnings.warn(
                "The model does not say how it wants images, so they are only resized and scaled to 0..1."
                f"{advice(' If it needs otherwise, give --scale, --mean and --std.', '')}", AccelcWarning, 2,
            )  # fmt: skip
        mean, std = (np.array(preprocessing.get(key, plain), np.float32) for key, plain in (("mean", 0), ("std", 1)))
        pixels = (pixels * np.float32(preprocessing.get("scale", USUAL_SCALE)) - mean) / std
    elif pixels.dtype.kind == "f":
        pixels = pixels.round()
    return np.ascontiguousarray(pixels[..., 0] if axis is None else np.moveaxis(pixels, 3, axis), spec.dtype)


def scale_before(factors: Array) -> float:
    """The `scale` for a model that begins by multiplying its input by `factors`, to bring it to about 0..1 or ±2."""
    factor = float(np.abs(factors).mean())
    return USUAL_SCALE if factor > 1 / 8 else 1.0 if factor > 1 / 2048 else 65535 / 255


def vet_image(file: Path) -> None:
    """Refuses a file that is no image, by its header alone."""
    with _opened(file):
        pass


def _sizes(spec: TensorSpec, preprocessing: Mapping[str, Any]) -> list[int]:
    usual = preprocessing.get("shape") or [_USUAL_SIDE] * len(spec.shape)
    return [size if isinstance(size, int) else int(other) for size, other in zip(spec.shape, usual, strict=True)]


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_DECODED)


def _is_image(file: Path) -> bool:
    if Image.registered_extensions().get(file.suffix.lower()) in _formats():
        return True
    if not file.is_file():
        return False
    try:
        Image.open(file, formats=_formats()).close()
    except Image.DecompressionBombError:
        return True
    except _DAMAGE:
        return False
    return True


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    refuse_placeholder(file)
    try:
        with Image.open(file, formats=_formats()) as image:
            yield image
    except UnidentifiedImageError as error:
        raise InputError(f"{file} cannot be read as an image: it is in no format that Pillow knows.") from error
    except _DAMAGE as error:
        raise InputError(f"{file} cannot be read as an image: {message_of(error)}") from error


def _pixels(file: Path, channels: int, height: int, width: int, preprocessing: Mapping[str, Any]) -> Array:
    with _opened(file) as opened:
        if getattr(opened, "is_animated", False) and opened.format != "MPO":  # a camera's JPEG, with its preview
            warnings.warn(f"{file} has several frames, and only the first is read.", AccelcWarning, 2)
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith(("I", "F")):  # which `convert` would clip to 0..255
            levels = np.asarray(image, np.float32)
            image = Image.fromarray(levels * np.float32(255 / _white(file, opened, levels)))
        else:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB").convert(_MODES[channels])
    fraction = preprocessing.get("crop_fraction", 1.0)
    size = (max(width, int(width / fraction)), max(height, int(height / fraction)))
    if preprocessing.get("keep_aspect"):
        zoom = max(size[0] / image.width, size[1] / image.height)
        size = (max(size[0], int(image.width * zoom)), max(size[1], int(image.height * zoom)))
    image = image.resize(size, Image.Resampling[preprocessing.get("interpolation", "bilinear").upper()])
    left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
    pixels = np.asarray(image.crop((left, top, left + width, top + height))).reshape(height, width, -1)
    return np.broadcast_to(pixels.clip(0, 255), (height, width, channels))


def _white(file: Path, image: Image.Image, levels: Array) -> int:
    """Floats and 32-bit integers have no white of their own."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return 65535
    usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((white for white in usual if 0 <= levels.min() <= levels.max() <= white), None)
    if white is None:
        raise InputError(
            f"{file} has 32-bit pixels from {levels.min():g} to {levels.max():g}, which are no usual brightnesses.",
            "Scale them as the model needs, and give an .npz file.",
        )
    warnings.warn(f"{file} has 32-bit pixels, of which {white} is taken for white.", AccelcWarning, 2)
    return white
