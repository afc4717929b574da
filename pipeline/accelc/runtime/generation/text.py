"""Between text and tokens: prompts and chats on the way in, and whole characters on the way out."""

import json
from collections.abc import Generator, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ..errors import InputError, advice, message_of
from .description import Language

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_LONGEST_TOKEN = 256
"""In characters. A text that would be too long even in such tokens is not worth tokenizing."""


class TooLongError(InputError):
    """A prompt does not fit in the context."""


class Vocabulary:
    def __init__(self, language: Language, tokenizer: "Tokenizer | None") -> None:
        self._language, self._tokenizer = language, tokenizer
        if tokenizer:
            tokenizer.no_truncation()
            tokenizer.no_padding()

    def tokens_of(self, prompt: object, most: int, context: int) -> list[int]:
        items = prompt.ravel().tolist() if isinstance(prompt, np.ndarray) and prompt.ndim else prompt
        if isinstance(prompt, str):
            tokens = self._encoded(prompt, context, is_whole=False)
        elif isinstance(items, Sequence) and items and all(isinstance(item, Mapping) for item in items):
            tokens = self._encoded(self._chat(items), context, is_whole=True)
        elif isinstance(items, list | tuple | range) and all(isinstance(item, Integral) for item in items):
            if isinstance(prompt, np.ndarray) and len(items) != prompt.shape[-1]:
                raise InputError("A generator takes one prompt at a time.")
            tokens = list(map(int, items))
        else:
            problem = (
                f"The prompt must be a text, a list of chat messages or a list of token ids, and is {prompt!r:.60}."
            )
            raise InputError(problem, 'A message looks like {"role": "user", "content": "Hello"}.')
        if len(tokens) > most:
            raise _too_long(f"{len(tokens):,} tokens", context)
        if stray := [token for token in tokens if not 0 <= token < self._language.vocabulary]:
            raise InputError(f"The model has no token {stray[0]}: its ids are 0 to {self._language.vocabulary - 1}.")
        if not tokens and self._language.start is None:
            raise InputError("The prompt is empty, and the model has no token to begin with.")
        return tokens or [self._language.start or 0]

    def pieces(self, tokens: Iterable[int], end: float = np.inf) -> Generator[str, None, tuple[str, list[int]]]:
        """The text as it becomes certain; and then all of it, with its tokens. Those from `end` on stand for none."""
        if (tokenizer := self._tokenizer) is None:
            return "", list(tokens)
        from tokenizers.decoders import DecodeStream

        stream, text, seen = DecodeStream(skip_special_tokens=True), "", []
        for token in tokens:
            seen.append(token)
            if token < end and (piece := stream.step(tokenizer, token)):
                text += piece
                yield piece
        if rest := tokenizer.decode([token for token in seen if token < end])[len(text) :]:  # an unfinished character
            yield rest
        return text + rest, seen

    def require_tokenizer(self) -> "Tokenizer":
        if self._tokenizer is None:
            hint = advice("Give token ids, or compile it with --tokenizer.", "Give token ids.")
            raise InputError("This model came without a tokenizer, and so takes and gives no text.", hint)
        return self._tokenizer

    def _encoded(self, text: str, context: int, is_whole: bool) -> list[int]:
        """A text that `is_whole` has its special tokens already."""
        if len(text) > context * _LONGEST_TOKEN:
            raise _too_long(f"{len(text):,} characters", context)
        return list(self.require_tokenizer().encode(in_unicode(text), add_special_tokens=not is_whole).ids)

    def _chat(self, messages: Sequence[Mapping[str, Any]]) -> str:
        from jinja2 import TemplateError

        if self._language.chat_template is None:
            raise InputError("This model has no chat template.", "Give it a text to continue.")
        for number, message in enumerate(messages, 1):
            if not isinstance(message.get("role"), str) or not {"content", "tool_calls"} & message.keys():
                raise InputError(f"Message {number} needs a 'role' and a 'content'.")
        try:
            names = self._language.special_tokens
            return str(self._template.render(messages=messages, add_generation_prompt=True, tools=None, **names))
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refuses these messages: {message_of(error)}") from error

    @cached_property
    def _template(self) -> Any:
        """With what Transformers offers templates, which come from strangers and so stay in a sandbox."""
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        sandbox.add_extension("jinja2.ext.loopcontrols")
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        functions = {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self._language.chat_template or "", functions)


def in_unicode(text: str) -> str:
    """A command line in another encoding brings bytes that stand for no character."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The prompt is not valid Unicode at character {error.start + 1}.") from error
    return text


def _too_long(size: str, context: int) -> TooLongError:
    return TooLongError(
        f"The prompt has {size}, and the context holds {context:,} tokens, with the reply.",
        advice("Shorten it, or compile the model with a larger --context.", "Shorten it."),
    )
