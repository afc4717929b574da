"""Language models: a decoder that continues its prompt, or that answers what an encoder made of it."""

import warnings
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from ..errors import AccelcWarning, InputError
from ..tensors import Array, Arrays
from . import sampling
from .description import Language
from .parts import Decoder, Part
from .requests import Reply
from .sampling import Sampler
from .text import Vocabulary


class Writer:
    kind, options = "a language model", sampling.OPTIONS

    def __init__(self, language: Language, vocabulary: Vocabulary, decoder: Decoder, encoder: Part | None) -> None:
        self._language, self._vocabulary, self._decoder, self._encoder = language, vocabulary, decoder, encoder

    def start(self, prompt: object, options: Mapping[str, Any]) -> Generator[str, None, Reply]:
        if prompt is None:
            raise InputError("A language model needs a prompt.")
        context = self._decoder.context
        tokens = self._vocabulary.tokens_of(prompt, context - (self._encoder is None), context)
        return self._write(tokens, Sampler(self._language.sampling, options))

    def logits(self, prompt: object, source: object) -> Array:
        if (source is None) != (self._encoder is None):
            needs = "needs" if source is None else "has no use for"
            raise InputError(f"This model has {'an' if source is None else 'no'} encoder, and so {needs} a source.")
        context = self._decoder.context
        tokens = self._vocabulary.tokens_of(prompt, context, context)
        encoded = None if source is None else self._encoded(self._vocabulary.tokens_of(source, context, context))
        return self._decoder.all_logits(tokens, encoded)

    def _write(self, prompt: list[int], sampler: Sampler) -> Generator[str, None, Reply]:
        source = self._encoded(prompt)
        first = prompt if source is None else [self._language.start or 0]
        reused = self._decoder.reusable(first, source)
        text, tokens = yield from self._vocabulary.pieces(sampler.continuation(self._decoder, first, source))
        if sampler.finish == "context":
            message = f"The reply is cut short, since the context of {self._decoder.context:,} tokens is full."
            warnings.warn(message, AccelcWarning, stacklevel=4)
        return Reply(text, tokens, finish=sampler.finish, prompt_tokens=len(prompt), reused_tokens=reused)

    def _encoded(self, tokens: list[int]) -> Arrays | None:
        return self._encoder.run(np.array([tokens])) if self._encoder else None
