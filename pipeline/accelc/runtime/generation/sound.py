"""From a sound file to the spectrogram that a speech model reads."""

import os
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..inputs.files import refuse_placeholder
from ..tensors import Array
from .description import Speech

_BLOCK_SAMPLES, _BLOCK_FRAMES = 1 << 20, 512
_QUIETEST, _DECADES = 1e-10, 8
"""The spectrogram has logarithms of powers, which reach so far below the loudest."""
_LOUDEST = 16.0
"""Full scale is 1. Samples far beyond that are integers in disguise."""


def samples_of(audio: object, rate: int) -> Array:
    """In one channel, at that rate."""
    if isinstance(audio, str | os.PathLike):
        samples, name = _read(Path(audio), rate), str(audio)
    else:
        samples, name = np.asarray(audio), "The audio"
        if samples.ndim != 1 or samples.dtype.kind != "f":
            problem = f"The audio must be a file's path, or floats along one axis, at {rate} Hz."
            raise InputError(f"{problem} It is {samples.dtype} {list(samples.shape)}.")
    if not samples.size:
        raise InputError(f"{name} holds no sound.")
    if not max(samples.max(), -samples.min()) <= _LOUDEST:
        raise InputError(f"{name} has samples that are not numbers, or that lie far outside -1 to 1.")
    return samples.astype(np.float32, copy=False)


def _read(path: Path, rate: int) -> Array:
    import soundfile
    import soxr

    if not path.exists():
        raise InputError(f"{path} does not exist.")
    refuse_placeholder(path)
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            resampler = soxr.ResampleStream(file.samplerate, rate, 1)
            blocks = iter(lambda: file.read(_BLOCK_SAMPLES, "float32", always_2d=True).mean(axis=1).tobytes(), b"")
            parts = [resampler.resample_chunk(np.frombuffer(block, np.float32)) for block in blocks]
    except soundfile.LibsndfileError as error:
        hint = "Save it as WAV, FLAC, MP3 or Ogg."
        raise InputError(f"{path} cannot be read as sound: {error.error_string}", hint) from error
    return np.concatenate([*parts, resampler.resample_chunk(np.empty(0, np.float32), last=True)])


def spectrogram(samples: Array, speech: Speech) -> Array:
    """With the axes (filter, frame). Silence fills a short clip up to what the encoder takes."""
    frames, half = max(speech.frames, len(samples) // speech.hop), speech.window // 2
    filled = np.pad(np.pad(samples, (0, max(0, frames * speech.hop - len(samples)))), half, "reflect")
    heard = min(frames, (len(samples) + half) // speech.hop + 1)
    windows = np.lib.stride_tricks.sliding_window_view(filled, speech.window)[:: speech.hop][:heard]
    hann, powers = np.hanning(speech.window + 1)[:-1].astype(np.float32), np.zeros((len(speech.filters), frames), "f")
    for start in range(0, heard, _BLOCK_FRAMES):
        spectra = np.square(np.abs(np.fft.rfft(windows[start : start + _BLOCK_FRAMES] * hann))).T.copy()
        for row, mel in zip(powers[:, start : start + spectra.shape[1]], speech.filters, strict=True):
            # `matmul` would wake a library's own threads, which then spin beside the kernels'.
            weights = np.array(mel.weights, np.float32)
            np.einsum("f,ft->t", weights, spectra[mel.first : mel.first + len(weights)], out=row)
    levels = np.log10(powers.clip(min=_QUIETEST))
    return np.asarray(levels.clip(min=levels.max() - _DECADES) / 4 + 1)
