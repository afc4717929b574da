"""What can be asked of a generator, and what it gives."""

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from ..errors import InputError, did_you_mean
from ..tensors import Array

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Array
"""A text, a chat's messages, or token ids."""
Finish = Literal["stop", "max_tokens", "context"]


class Options(TypedDict, total=False):
    """One that is left out, or is None, has the model's own default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    audio: str | os.PathLike[str] | Array | None
    language: str | None
    steps: int | None
    guidance: float | None
    negative_prompt: str | None
    scheduler: str | None
    progress: Callable[[int, int], object] | None


_NUMBERS: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_tokens": (Integral, lambda count: count >= 0, "a whole number from 0 up"),
    "temperature": (Real, lambda x: 0 <= x < math.inf, "a number from 0 up"),
    "top_k": (Integral, lambda count: count >= 0, "a whole number from 0 up"),
    "top_p": (Real, lambda x: 0 < x <= 1, "above 0, and at most 1"),
    "repetition_penalty": (Real, lambda x: 1e-3 <= x <= 1e3, "between 0.001 and 1,000"),
    "seed": (Integral, lambda seed: 0 <= seed < 2**64, "a whole number from 0 to 2^64 - 1"),
    "steps": (Integral, lambda count: count >= 1, "a whole number from 1 up"),
    "guidance": (Real, lambda x: 0 <= x < math.inf, "a number from 0 up"),
}


@dataclass(frozen=True)
class Reply:
    """What a generator made.

    Attributes:
        text, tokens: Only what is new. The tokens of a language model end with its stop token, if it reached one.
        image: As uint8, with the axes (height, width, 3).
        finish: Why the text ends: at a "stop" token, at "max_tokens", or at the end of the "context".
        language: The code of a clip's language.
        prompt_tokens, reused_tokens: How many the prompt has, and how many of those the cache held already.
        seed: The one that gives this image again.
    """

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    image: Array | None = field(default=None, repr=False)
    finish: Finish = "stop"
    language: str | None = None
    prompt_tokens: int = 0
    reused_tokens: int = 0
    seed: int | None = None


def given_options(options: Mapping[str, Any], taken: Collection[str], model: str) -> dict[str, Any]:
    """Those that are not None. Raises unless this kind of model takes each, with that value."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in Options.__annotations__:
            raise InputError(f"There is no option {name!r}.", did_you_mean(name, taken))
        if name not in taken:
            raise InputError(f"This is {model}, which has no use for {name}.", f"It takes: {', '.join(taken)}.")
        kind, fits, wanted = _NUMBERS.get(name, (object, lambda _: True, ""))
        if not (isinstance(value, kind) and fits(value)):
            raise InputError(f"{name} must be {wanted}, and is {value!r}.")
    return given
