"""`accelc generate`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import accelc
from accelc.cli.command import Flags, keywords
from accelc.cli.options import ArtifactPath, OnePrecision, OneTarget, Strict, Threads
from accelc.cli.output import OutputFlags, console


@dataclass(frozen=True)
class TextFlags(Flags):
    title = "Text"

    max_tokens: Annotated[int | None, Option(metavar="N", help="Stop after so many new tokens.")] = None
    temperature: Annotated[
        float | None, Option(metavar="X", help="0 takes the likeliest token.", show_default="the model's")
    ] = None
    top_k: Annotated[int | None, Option(metavar="N", help="Sample from only so many of the likeliest.")] = None
    top_p: Annotated[float | None, Option(metavar="X", help="Sample from the likeliest that add up to this.")] = None
    repetition_penalty: Annotated[float | None, Option(metavar="X", help="Above 1, repeats become rarer.")] = None


@dataclass(frozen=True)
class SpeechFlags(Flags):
    title = "Speech"

    audio: Annotated[Path | None, Option(metavar="FILE", help="A clip to transcribe: WAV, FLAC, MP3 or Ogg.")] = None
    language: Annotated[str | None, Option(metavar="CODE", help="Such as de.", show_default="detected")] = None


@dataclass(frozen=True)
class PictureFlags(Flags):
    title = "Images"

    steps: Annotated[int | None, Option(metavar="N", help="Of denoising.", show_default="50")] = None
    guidance: Annotated[float | None, Option(metavar="X", help="How much the prompt counts.", show_default="7.5")] = (
        None
    )
    negative_prompt: Annotated[str | None, Option(metavar="TEXT", help="What the image should not show.")] = None
    scheduler: Annotated[
        str | None, Option(metavar="NAME", help="euler, ddim or dpm++.", show_default="the pipeline's")
    ] = None


def generate(
    folder: ArtifactPath,
    prompt: Annotated[
        str | None,
        Argument(metavar="[PROMPT]", help="A text to continue, answer or draw.", show_default="standard input"),
    ] = None,
    *,
    chat: Annotated[bool, Option("--chat", help="Use the chat template. Without PROMPT, each line is a turn.")] = False,
    seed: Annotated[int | None, Option(metavar="N", help="Makes the result repeatable.")] = None,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="For the text, or the image.", show_default="image.png")
    ] = None,
    target: OneTarget = None,
    precision: OnePrecision = None,
    threads: Threads = None,
    strict: Strict = False,
    text: TextFlags,
    speech: SpeechFlags,
    picture: PictureFlags,
    output: OutputFlags,
) -> None:
    """Make text, a transcript or an image, with an artifact from `compile --generate`.

    Examples:
        accelc generate artifacts/SmolLM2-135M-Instruct-generate --chat
        accelc generate artifacts/distilgpt2-generate "Once upon a time" --max-tokens 50
        accelc generate artifacts/whisper-tiny-generate --audio talk.mp3 -o talk.txt
        accelc generate artifacts/sd-generate "a cat" --steps 20 --seed 0 -o cat.png
    """
    from accelc.artifact.archives import manifest_of
    from accelc.runtime.generation.command import Command

    with output.working():
        options = keywords(text, speech, picture) | {"seed": seed}
        command = Command(manifest_of(folder).model.generation, prompt, chat, out, options)
        with accelc.load_generator(folder, target, precision, threads, strict=strict) as generator, _bar() as progress:
            document = command.run(generator, None if output.as_json else sys.stdout, progress)
    output.result(document)


@contextmanager
def _bar() -> Iterator[Callable[[int, int], None]]:
    """It appears with its first step. A file gets a line for each."""
    from rich.progress import Progress

    bar = Progress(console=(errors := console(stderr=True)), transient=True)
    task = bar.add_task("Denoising")

    def advance(done: int, total: int) -> None:
        if errors.is_terminal:
            bar.update(task, completed=done, total=total)
            bar.start()
        elif done:
            errors.print(f"Step {done} of {total}")

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
