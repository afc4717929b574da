"""Chooses each next token."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import AccelcWarning
from ..tensors import Array, Arrays
from .description import Sampling
from .parts import Decoder
from .requests import Finish

OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "seed")

Rule = Callable[[Array, list[int]], None]
"""Changes logits in place, given the tokens that are new so far."""


class Sampler:
    """The draws of one request."""

    def __init__(self, defaults: Sampling, options: Mapping[str, Any]) -> None:
        self.settings = replace(defaults, **{name: options[name] for name in OPTIONS[:-1] if name in options})
        if not self.settings.temperature and (idle := [name for name in ("top_k", "top_p") if name in options]):
            message = f"The temperature is 0, so the likeliest token is taken whatever {idle[0]} is."
            warnings.warn(message, AccelcWarning, stacklevel=4)
        self.finish: Finish = "stop"
        """Why the last `continuation` ended."""
        self._random = np.random.default_rng(options.get("seed"))

    def continuation(
        self, decoder: Decoder, prompt: list[int], source: Arrays | None = None, rule: Rule | None = None
    ) -> Iterator[int]:
        """Up to and with a stop token."""
        tokens, settings = list(prompt), self.settings
        while (count := len(tokens) - len(prompt)) != settings.max_tokens and len(tokens) < decoder.context:
            logits = decoder.next_logits(tokens, source)
            self._restrict(logits, tokens, count)
            if rule:
                rule(logits, tokens[len(prompt) :])
            tokens.append(self._draw(logits))
            yield tokens[-1]
            if tokens[-1] in settings.stops:
                self.finish = "stop"
                return
        self.finish = "max_tokens" if count == settings.max_tokens else "context"

    def _restrict(self, logits: Array, tokens: list[int], count: int) -> None:
        """`count` of the tokens are new."""
        settings, banned = self.settings, list(self.settings.suppressed)
        if (penalty := settings.repetition_penalty) != 1:
            logits[tokens] *= np.where(logits[tokens] < 0, penalty, 1 / penalty)
        if size := settings.no_repeat_ngram_size:
            runs = (tokens[start : start + size] for start in range(len(tokens) - size + 1))
            banned += [run[-1] for run in runs if run[:-1] == tokens[len(tokens) - size + 1 :]]
        banned += settings.stops * (count < settings.min_tokens) + settings.suppressed_first * (count == 0)
        logits[banned] = -np.inf
        if count == 0 and settings.forced_first is not None:
            logits[:], logits[settings.forced_first] = -np.inf, 0

    def _draw(self, logits: Array) -> int:
        settings = self.settings
        if not settings.temperature:
            return int(logits.argmax())
        kept = min(settings.top_k or len(logits), len(logits))
        tokens = np.argpartition(logits, -kept)[-kept:] if kept < len(logits) else np.arange(kept)
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens] - logits.max()).astype(np.float64) / settings.temperature)
        if settings.top_p < 1:
            order = np.argsort(-weights)
            order = order[: np.searchsorted(weights[order].cumsum(), settings.top_p * weights.sum()) + 1]
            tokens, weights = tokens[order], weights[order]
        bounds = np.where(weights < settings.min_p, 0, weights).cumsum()
        return int(tokens[np.searchsorted(bounds, self._random.random() * bounds[-1], side="right")])
