"""Whisper: from sound of any length to text, a window at a time."""

import warnings
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..errors import AccelcWarning, InputError, did_you_mean
from ..tensors import Array, Arrays
from . import sampling
from .description import Language, Speech
from .parts import Decoder, Part
from .requests import Reply
from .sampling import Sampler
from .sound import samples_of, spectrogram
from .text import Vocabulary


class Transcriber:
    kind, options = "a speech model", ("audio", "language", *sampling.OPTIONS)

    def __init__(
        self, language: Language, speech: Speech, vocabulary: Vocabulary, decoder: Decoder, encoder: Part
    ) -> None:
        self._language, self._speech, self._vocabulary = language, speech, vocabulary
        self._decoder, self._encoder = decoder, encoder
        self._first_timestamp = speech.no_timestamps + 1

    def start(self, prompt: object, options: Mapping[str, Any]) -> Generator[str, None, Reply]:
        if prompt is not None or "audio" not in options:
            raise InputError("A speech model takes audio, and no prompt.")
        codes, code = self._speech.languages or ("en",), str(options.get("language", "")).lower() or None
        if code not in (None, *codes):
            raise InputError(f"The model knows no language {code!r}.", did_you_mean(code or "", codes))
        levels = spectrogram(samples_of(options["audio"], self._speech.rate), self._speech)
        return self._transcribe(levels, code, Sampler(self._language.sampling, options))

    def logits(self, prompt: object, source: object) -> Array:
        if source is None:
            raise InputError("This model has an encoder, and so needs a source: a sound file, or its samples.")
        tokens = self._vocabulary.tokens_of(prompt, self._decoder.context, self._decoder.context)
        levels = spectrogram(samples_of(source, self._speech.rate), self._speech)
        return self._decoder.all_logits(tokens, self._encoded(levels, 0))

    def _transcribe(self, levels: Array, code: str | None, sampler: Sampler) -> Generator[str, None, Reply]:
        speech, source, prompt = self._speech, self._encoded(levels, 0), [self._language.start or 0]
        if speech.languages:
            scores = self._decoder.next_logits(prompt, source)
            code = code or max(speech.languages, key=lambda each: scores[speech.languages[each]])
            prompt += [speech.languages[code], *filter(None, [speech.transcribe])]
        if levels.shape[1] > speech.frames:
            tokens = self._in_windows(levels, source, prompt, sampler)
        else:
            tokens = self._words(sampler.continuation(self._decoder, [*prompt, speech.no_timestamps], source))
        text, kept = yield from self._vocabulary.pieces(tokens, end=self._first_timestamp)
        if sampler.finish == "context":
            message = f"Some words may be missing, since the context of {self._decoder.context} tokens became full."
            warnings.warn(message, AccelcWarning, stacklevel=4)
        return Reply(text, kept, finish=sampler.finish, language=code or "en")

    def _in_windows(self, levels: Array, source: Arrays, prompt: list[int], sampler: Sampler) -> Iterator[int]:
        """Two timestamps in a row end a segment. One that a window's end cuts off is heard again in the next."""
        frame, first, is_cut_short = 0, self._first_timestamp, False
        while frame < levels.shape[1]:
            source = self._encoded(levels, frame) if frame else source
            tokens = list(self._words(sampler.continuation(self._decoder, prompt, source, self._keep_time)))
            are_times = [token >= first for token in tokens]
            ends = [place for place, pair in enumerate(pairwise(are_times)) if all(pair)]
            passed = self._speech.frames
            if ends and are_times[-2:] != [False, True] and sampler.finish != "max_tokens":
                tokens, passed = tokens[: ends[-1] + 2], (tokens[ends[-1]] - first) * self._speech.frames_in_a_tick
            is_cut_short |= sampler.finish == "context" and passed == self._speech.frames
            yield from tokens
            if sampler.finish == "max_tokens":
                return
            if (most := sampler.settings.max_tokens) is not None:
                sampler.settings = replace(sampler.settings, max_tokens=most - len(tokens))
            frame += passed
        sampler.finish = "context" if is_cut_short else "stop"

    def _keep_time(self, logits: Array, new: list[int]) -> None:
        """Each segment lies between two timestamps, and time moves on."""
        speech, first = self._speech, self._first_timestamp
        times = [token for token in new if token >= first]
        follows_time = bool(new) and new[-1] >= first
        has_just_ended = follows_time and len(new) > 1 and new[-2] < first
        logits[speech.no_timestamps] = -np.inf
        if has_just_ended:
            logits[: min(self._language.sampling.stops)] = -np.inf
        elif follows_time:
            logits[first:] = -np.inf
        if times:
            logits[first : times[-1] + (not has_just_ended)] = -np.inf
        if not new and speech.latest_first_tick is not None:
            logits[first + speech.latest_first_tick + 1 :] = -np.inf
        if not new or np.logaddexp.reduce(logits[first:]) > logits[:first].max():
            logits[:first] = -np.inf

    def _words(self, tokens: Iterator[int]) -> Iterator[int]:
        return (token for token in tokens if token not in self._language.sampling.stops)

    def _encoded(self, levels: Array, frame: int) -> Arrays:
        window = levels[:, frame : frame + self._speech.frames]
        return self._encoder.run(np.pad(window, ((0, 0), (0, self._speech.frames - window.shape[1])))[None])
