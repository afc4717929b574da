"""What `accelc generate` and a pack's `run.py` both do with their arguments."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from ..errors import InputError, needing_packages
from ..files import write_output
from .description import Generation
from .generator import Generator, Stream
from .requests import Reply
from .text import TooLongError

_MOST_CHARACTERS = 1 << 26


@dataclass(frozen=True)
class Command:
    """Refuses what it can before any model is loaded."""

    model: Generation | None
    prompt: str | None
    chat: bool
    out: Path | None
    options: dict[str, Any]

    def __post_init__(self) -> None:
        out, model, audio = self.out, self.model or Generation(), self.options.get("audio")
        if self.chat and (model.speech or model.diffusion):
            raise InputError("--chat is for language models.")
        if self.chat and model.language and model.language.chat_template is None:
            raise InputError("This model has no chat template.", "Leave --chat out, and give it a text to continue.")
        if model.speech and audio is None:
            raise InputError("A speech model needs a clip.", "Give one with --audio FILE.")
        if out is not None and out.is_dir():
            raise InputError(f"{out} is a folder.", "Give -o the name of a file.")
        if out is not None and model.diffusion and out.suffix.lower() != ".png":
            raise InputError(f"The image is a PNG, and cannot be named {out}.", "End its name in .png.")
        if out is not None and audio and out.exists() and audio.exists() and out.samefile(audio):
            raise InputError(f"The transcript would overwrite the clip {audio}.", "Choose another file with -o.")

    def run(self, generator: Generator, screen: TextIO | None, progress: Callable[[int, int], None]) -> dict[str, Any]:
        """Shows the text as it comes, and gives a description of the last reply."""
        assert self.model
        if self.out is not None:
            self.out.parent.mkdir(parents=True, exist_ok=True)  # if it cannot be, this is the time to learn so
        if self.model.diffusion:
            return self._described(generator, *self._draw(generator, screen, progress))
        replies: list[Reply] = []
        for reply in self._replies(generator, screen):
            replies.append(reply)
            texts = (each.text.strip() if self.model.speech else each.text for each in replies)
            if self.out is not None:
                with write_output(self.out) as partial:
                    partial.write_bytes("".join(f"{text}\n" for text in texts).encode())
        return self._described(generator, replies[-1] if replies else Reply(), self.out)

    def _draw(
        self, generator: Generator, screen: TextIO | None, progress: Callable[[int, int], None]
    ) -> tuple[Reply, Path]:
        with needing_packages():
            from PIL import Image

        reply = generator.generate(self._given_or_piped(generator), **self.options, progress=progress)
        assert reply.image is not None
        names = (Path(f"image{f'-{number}' * (number > 1)}.png") for number in count(1))
        out = self.out or next(name for name in names if not name.exists())
        with write_output(out) as partial:
            Image.fromarray(reply.image).save(partial, "PNG")
        if screen:
            print(f"Wrote {out}, with the seed {reply.seed}.", file=screen)
        return reply, out

    def _replies(self, generator: Generator, screen: TextIO | None) -> Iterator[Reply]:
        if self.chat and self.prompt is None:
            yield from self._conversation(generator, screen)
        elif self.chat:
            yield _shown(generator.stream([{"role": "user", "content": self.prompt}], **self.options), screen)
        else:
            yield _shown(generator.stream(self._given_or_piped(generator), **self.options), screen)

    def _given_or_piped(self, generator: Generator) -> str | None:
        if self.prompt is not None or not generator.takes_prompt or sys.stdin.isatty():
            return self.prompt
        return sys.stdin.read(_MOST_CHARACTERS).removesuffix("\n") or None

    def _conversation(self, generator: Generator, screen: TextIO | None) -> Iterator[Reply]:
        """At a terminal, Ctrl-C takes back only the turn that is under way, and so does a turn that is too long."""
        messages: list[dict[str, str]] = []
        while line := _next_line():
            if not line.strip():
                continue
            asked = [*messages, {"role": "user", "content": line.strip()}]
            try:
                reply = _shown(generator.stream(asked, **self.options), screen)
            except (KeyboardInterrupt, TooLongError) as error:
                if not sys.stdin.isatty():
                    raise
                print(error, file=sys.stderr)
            else:
                messages = [*asked, {"role": "assistant", "content": reply.text}]
                yield reply

    @staticmethod
    def _described(generator: Generator, reply: Reply, out: Path | None) -> dict[str, Any]:
        ran = {
            name: getattr(generator, name) for name in ("target", "device", "engine", "provider", "precision", "tuned")
        }
        return ran | {name: value for name, value in vars(reply).items() if name != "image"} | {"out": out and str(out)}


def _next_line() -> str:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline(_MOST_CHARACTERS)


def _shown(stream: Stream, screen: TextIO | None) -> Reply:
    try:
        for piece in stream:
            if screen:
                print(piece, end="", file=screen, flush=True)
    finally:
        if screen:
            print(file=screen, flush=True)
    return stream.reply
