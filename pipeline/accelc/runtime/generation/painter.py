"""Diffusion: from a seed, and a prompt if the model takes one, to an image."""

import secrets
import warnings
from collections.abc import Generator, Mapping
from itertools import count
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import AccelcWarning, EngineError, InputError, did_you_mean
from ..tensors import Array
from .description import DENOISER, IMAGE_DECODER, TEXT_ENCODER, Diffusion
from .parts import Part
from .requests import Reply
from .schedulers import SCHEDULERS, Denoising
from .text import in_unicode

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_STEPS, _GUIDANCE = 50, 7.5
"""As in diffusers."""
_MOST_CHARACTERS = 100_000
_DRAWN_TOGETHER = 16


class Painter:
    def __init__(self, diffusion: Diffusion, tokenizer: "Tokenizer | None", parts: Mapping[str, Part]) -> None:
        self._diffusion, self._tokenizer, self._parts = diffusion, tokenizer, parts
        self.kind = "a diffusion model" + " without a text encoder" * (tokenizer is None)
        self.options = ("steps", "seed", "scheduler", "progress", *["guidance", "negative_prompt"] * bool(tokenizer))

    def start(self, prompt: object, options: Mapping[str, Any]) -> Generator[str, None, Reply]:
        schedules, trained = self._diffusion.schedules, len(self._diffusion.signal)
        if (name := str(options.get("scheduler", next(iter(schedules)))).lower()) not in schedules:
            raise InputError(f"There is no scheduler {name!r}.", did_you_mean(name, schedules))
        if options.get("steps", 1) >= trained:
            raise InputError(f"steps must be below {trained}, the number that the model was trained with.")
        if self._tokenizer is None and prompt not in (None, ""):
            raise InputError("This diffusion model has no text encoder, and so takes no prompt.")
        texts = (options.get("negative_prompt", ""), prompt) if self._tokenizer else ()
        return self._paint([self._tokens_of(text) for text in texts], name, options)

    def logits(self, prompt: object, source: object) -> Array:
        raise InputError("A diffusion model has no logits.")

    def _paint(self, prompts: list[Array], scheduler: str, options: Mapping[str, Any]) -> Generator[str, None, Reply]:
        denoiser, steps, done = self._parts[DENOISER], options.get("steps", _STEPS), count(1)
        seed, progress = options.get("seed", secrets.randbits(32)), options.get("progress", lambda *_: None)
        progress(0, steps)
        texts = [self._parts[TEXT_ENCODER].result(tokens) for tokens in prompts]

        def predict(x: Array, time: float) -> Array:
            if texts:
                free, guided = denoiser.result(np.concatenate([x, x]), np.array([time]), np.concatenate(texts))
                output = free + max(1, options.get("guidance", _GUIDANCE)) * (guided - free)
            else:
                (output,) = denoiser.result(x, np.array([time]))
            progress(next(done), steps)
            return np.asarray(output[None])

        noise = noise_of(seed, (1, *map(int, denoiser.signature.inputs[0].shape[1:])))
        way = Denoising(self._diffusion, self._diffusion.schedules[scheduler], steps, predict)
        result = SCHEDULERS[scheduler](way, noise)
        (image,) = self._parts[IMAGE_DECODER].result(result) if IMAGE_DECODER in self._parts else result
        if not np.isfinite(image).all():
            raise EngineError("The image's pixels are not numbers.", "If the model is in fp16, use another precision.")
        pixels = np.broadcast_to(((image / 2 + 0.5).clip(0, 1) * 255).round(), (3, *image.shape[1:]))
        yield from ()
        return Reply(image=np.ascontiguousarray(pixels.transpose(1, 2, 0), np.uint8), seed=int(seed))

    def _tokens_of(self, text: object) -> Array:
        if not isinstance(text, str) or self._tokenizer is None:
            raise InputError("A diffusion model with a text encoder needs a text for its prompt.")
        if len(text) > _MOST_CHARACTERS:
            raise InputError(f"The prompt has {len(text):,} characters, and the most is {_MOST_CHARACTERS:,}.")
        length = int(self._parts[TEXT_ENCODER].signature.inputs[0].shape[1])
        encoding = self._tokenizer.encode(in_unicode(text))
        if encoding.overflowing:
            message = f"The prompt is cut to the {length} tokens that the text encoder takes."
            warnings.warn(message, AccelcWarning, stacklevel=5)
        encoding.pad(length, pad_id=(self._tokenizer.padding or {}).get("pad_id", 0))
        return np.array([encoding.ids])


def noise_of(seed: int, shape: tuple[int, ...]) -> Array:
    """What `torch.randn` draws on a CPU, so that a seed gives the image that it gives in diffusers."""
    twister, size = np.random.RandomState(seed % 2**32), max(prod(shape), _DRAWN_TOGETHER)

    def normals(groups: int) -> Array:
        bits = twister.randint(2**32, size=groups * _DRAWN_TOGETHER, dtype=np.uint32) & 0xFFFFFF
        lengths, angles = (bits / 2**24).reshape(groups, 2, -1).transpose(1, 0, 2)
        points = np.sqrt(-2 * np.log(1 - lengths)) * np.exp(2j * np.pi * angles)
        return np.hstack([points.real, points.imag]).ravel()

    noise = np.resize(normals(size // _DRAWN_TOGETHER), size)
    if rest := size % _DRAWN_TOGETHER:
        twister.randint(2**32, size=rest, dtype=np.uint32)
        noise[-_DRAWN_TOGETHER:] = normals(1)
    return np.resize(noise, shape)
