"""What a generator's reduced precisions are made on and judged by: the user's text or clips, or its own words."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accelc.generation import caches, descriptions
from accelc.generation.parts import on_arrays
from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.generation.description import DECODER, ENCODER
from accelc.runtime.generation.sound import samples_of, spectrogram
from accelc.runtime.generation.steps import step_inputs
from accelc.runtime.inputs.files import open_text
from accelc.runtime.inputs.folders import files_under
from accelc.runtime.tensors import Array
from accelc.sources.export import Calibration

_PIECE, _SOURCE_PIECE = 256, 64
"""In tokens."""
_FEWEST_PIECES, _MOST_PIECES, _MOST_HELD_OUT = 4, 37, 4
_FEWEST_TOKENS = 256
_MOST_MEGABYTES = 32
_CHARACTERS_FOR_A_TOKEN = 8
"""More than any text needs."""
_MOST_LOGITS, _MOST_SOURCE_BYTES = 1 << 23, 1 << 30
"""For one piece, and for all of them."""
_SOUNDS = (".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav")


def for_parts(model: Any, context: int, path: Path | None, tokenizer: Any) -> dict[str, Calibration]:
    torch.manual_seed(0)
    if path is None:
        how = "rounded without calibration" if model.config.is_encoder_decoder else "calibrated on text that it writes"
        message = f"The model is {how}, and judged on no real data. --calibration gives it some."
        warnings.warn(message, AccelcWarning, stacklevel=2)
    if not model.config.is_encoder_decoder:
        length = min(_PIECE, context)
        pieces = _pieces(path, tokenizer, length) if path else _own_words(model, length)
        return {DECODER: _divided([_step(model, piece) for piece in pieces])}
    if path is None:
        return {}
    if model.main_input_name == "input_ids":
        sources = [{"input_ids": np.array([each])} for each in _pieces(path, tokenizer, min(_SOURCE_PIECE, context))]
    else:
        sources = [{"input_features": levels[None]} for levels in _clips(path, model)]
    steps: list[dict[str, Array]] = []
    for source in sources:
        steps.append(_step(model, _answer(model, source, context)) | on_arrays(partial(caches.encode, model), source))
        if len(steps) >= _FEWEST_PIECES and len(steps) * sum(x.nbytes for x in steps[0].values()) > _MOST_SOURCE_BYTES:
            break
    return {DECODER: _divided(steps), ENCODER: _divided(sources[: len(steps)])}


def _divided(batches: list[dict[str, Array]]) -> Calibration:
    held = min(_MOST_HELD_OUT, len(batches) // 3)
    return Calibration(batches[held + 1 :], batches[held : held + 1], batches[:held])


def _step(model: Any, tokens: Sequence[int]) -> dict[str, Array]:
    apart = -(-len(tokens) * len(model.get_output_embeddings().weight) // _MOST_LOGITS)
    return step_inputs(tokens, 0, range(0, len(tokens), apart))


def _pieces(path: Path, tokenizer: Any, most: int) -> list[list[int]]:
    """From all over the text, with no token in common. Each has the special tokens that any text gets."""
    if tokenizer is None:
        raise InputError("--calibration is a text, and the model has no tokenizer.", "Give one with --tokenizer.")
    text = "\n".join(map(_text_of, _files(path, (".md", ".txt"), "text")))
    stretch = min(_CHARACTERS_FOR_A_TOKEN * most, max(1, len(text) // _FEWEST_PIECES))
    starts = np.random.default_rng(0).permutation(len(text) // stretch)[:_MOST_PIECES] * stretch
    texts = dict.fromkeys(text[start : start + stretch] for start in starts)
    pieces = [tokenizer(each, truncation=True, max_length=most).input_ids for each in texts]
    if len(pieces) < _FEWEST_PIECES or sum(map(len, pieces)) < min(_FEWEST_TOKENS, _FEWEST_PIECES * most):
        raise InputError(f"{path} has too little different text to calibrate on.", "Give 80 kB or more of prose.")
    return pieces


def _text_of(path: Path) -> str:
    with open_text(path, _MOST_MEGABYTES) as stream:
        return "\n".join(filter(None, map(str.strip, stream)))


def _clips(path: Path, model: Any) -> list[Array]:
    """Each as long as the encoder takes."""
    speech, windows = descriptions.speech_of(model), list[Array]()
    length = speech.frames * speech.hop
    for file in _files(path, _SOUNDS, "sound")[:_MOST_PIECES]:
        samples = samples_of(file, speech.rate)
        starts = range(0, len(samples), length)[: _MOST_PIECES - len(windows)]
        windows += [spectrogram(samples[start : start + length], speech) for start in starts]
    if len(windows) < _FEWEST_PIECES:
        raise InputError(f"Calibration needs {_FEWEST_PIECES} clips or more, and {path} has {len(windows)}.")
    return windows


def _files(path: Path, suffixes: Sequence[str], kind: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := [file for file in files_under(path) if file.suffix.lower() in suffixes]):
        raise InputError(f"{path} has no files of {kind}.", f"Those end in {', '.join(suffixes)}.")
    return files


def _own_words(model: Any, length: int) -> list[list[int]]:
    """Sampled freely, from the token that begins a text and another at random."""
    tokens = torch.randint(len(model.get_output_embeddings().weight), (_MOST_PIECES, 2))
    if (first := model.generation_config.bos_token_id) is not None:
        tokens[:, 0] = first
    cache, new = None, tokens
    while tokens.shape[1] < length:
        outputs = model(input_ids=new, cache=cache, use_cache=True)
        cache, new = outputs.cache, outputs.logits[:, -1].softmax(-1).multinomial(1)
        tokens = torch.cat([tokens, new], 1)
    return list(tokens.tolist())


def _answer(model: Any, source: dict[str, Array], context: int) -> list[int]:
    """Whisper's own `generate` would leave out the tokens that it begins with."""
    from transformers import GenerationMixin

    inputs = {name: torch.tensor(array) for name, array in source.items()}
    tokens = GenerationMixin.generate(model, **inputs, max_new_tokens=min(_SOURCE_PIECE, context - 1), num_beams=1)
    return list(tokens[0].tolist())
