"""A loaded model that generates."""

from collections import abc, deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Self, Unpack

from ..errors import file_errors, needing_packages
from ..session import OpenVariant
from ..tensors import Array
from .description import DECODER, ENCODER, Generation
from .painter import Painter
from .parts import Decoder, Part
from .requests import Options, Prompt, Reply, given_options
from .text import Vocabulary
from .transcriber import Transcriber
from .writer import Writer

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Stream(Iterator[str]):
    """Text as it comes, in whole characters. Once it has ended, `reply` has all of it."""

    def __init__(self, pieces: abc.Generator[str, None, Reply]) -> None:
        self._pieces = pieces
        self.reply = Reply()

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.reply = end.value or self.reply
            raise


class Generator:
    """Makes text, a transcript or an image. Threads may share it, and take turns.

    Attributes:
        target, engine, provider, device, precision: What really runs its decoder, or its denoiser.
        tuned: False if any of its networks runs with default settings.
        context: The most tokens that a prompt and its reply can have together. None for a diffusion model.
        takes_prompt: False for a speech model, and for a diffusion model without a text encoder.
    """

    def __init__(self, model: Generation, tokenizer: "Tokenizer | None", opened: Mapping[str, OpenVariant]) -> None:
        main = opened[model.main_part]
        self.target, self.precision = main.variant.target, main.variant.precision
        self.engine, self.provider, self.device = main.plan.engine, main.plan.provider, main.device.label
        self.tuned = all(each.untuned_because is None for each in opened.values())
        self._parts = parts = {name: (Decoder if name == DECODER else Part)(each) for name, each in opened.items()}
        self.context: int | None = None
        self.takes_prompt = tokenizer is not None if model.diffusion else model.speech is None
        self._maker: Writer | Transcriber | Painter
        if model.diffusion:
            self._maker = Painter(model.diffusion, tokenizer, parts)
        elif model.language and isinstance(decoder := parts[DECODER], Decoder):
            self.context, vocabulary = decoder.context, Vocabulary(model.language, tokenizer)
            if model.speech:
                self._maker = Transcriber(model.language, model.speech, vocabulary, decoder, parts[ENCODER])
            else:
                self._maker = Writer(model.language, vocabulary, decoder, parts.get(ENCODER))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<accelc.Generator: {self.engine} on {self.target} ({self.device}), {self.precision}>"

    def generate(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> Reply:
        """Continues a text or token ids, answers a chat's messages, transcribes `audio`, or draws an image.

        A prompt that begins as the last one and its reply did, as a chat's next turn does, reuses what is cached.

        Args:
            max_tokens: The most new tokens. By default it goes on to a stop token, or the end of the context.
            temperature: 0 takes the likeliest token each time. This, `top_k`, `top_p` and `repetition_penalty` are as
                in Transformers, and are the model's own by default.
            seed: Makes sampling, or an image's noise, repeatable.
            audio: A sound file, or float samples at the model's rate.
            language: The clip's, such as "de". By default it is detected.
            steps, guidance, negative_prompt: As in diffusers; by default 50, 7.5 and none.
            scheduler: "euler", "ddim" or "dpm++". By default the pipeline's own.
            progress: Is called with the steps of an image that are done, and their total.

        Raises:
            InputError: The prompt, the clip or an option cannot be used. Nothing has been computed then.
        """
        deque(stream := self.stream(prompt, **options), maxlen=0)
        return stream.reply

    def stream(self, prompt: Prompt | None = None, **options: Unpack[Options]) -> Stream:
        """As `generate`, but gives the text piece by piece. It may be left unfinished."""
        with file_errors(), needing_packages():
            return Stream(self._maker.start(prompt, given_options(options, self._maker.options, self._maker.kind)))

    def logits(self, tokens: Prompt, source: object = None) -> Array:
        """The scores for what follows each token, from an empty cache, with the axes (token, vocabulary).

        A model with an encoder needs a `source` too: a prompt, or audio.
        """
        with file_errors(), needing_packages():
            return self._maker.logits(tokens, source)

    def close(self) -> None:
        """Frees the device now rather than when the generator is collected."""
        for part in self._parts.values():
            part.close()
