"""What an artifact offers where accelc is not installed: its `run.py`, and the `load` of its wheel."""

import argparse
import io
import os
import sys
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from . import loading
from .arrays import as_inputs, read_named
from .errors import AccelcError, CheckError, InputError, file_errors, needing_packages
from .files import write_arrays, write_output
from .generation import loading as generation
from .generation.command import Command
from .generation.description import Generation
from .generation.generator import Generator
from .inputs.folders import count_skipped, files_under
from .inputs.predictions import describe_outputs, outputs_report
from .inputs.samples import Samples, from_images, from_texts
from .inputs.text import Text, read_lines
from .manifest import Manifest, read_manifest, verify_files
from .session import Session, run_all
from .tensors import format_shape
from .training import loading as training
from .training.trainer import Trainer

PathLike = str | os.PathLike[str]
ALIASES = {"directml": "dml", "hip": "rocm", "cl": "opencl"}
_GENERATION_OPTIONS: dict[str, tuple[type, str]] = {
    "seed": (int, "makes the result repeatable"),
    "max_tokens": (int, "stop after so many new tokens"),
    "temperature": (float, "0 takes the likeliest token"),
    "top_k": (int, "sample from only so many of the likeliest"),
    "top_p": (float, "sample from the likeliest that add up to this"),
    "repetition_penalty": (float, "above 1, repeats become rarer"),
    "audio": (Path, "a clip to transcribe"),
    "language": (str, "the clip's, such as de"),
    "steps": (int, "of denoising"),
    "guidance": (float, "how much the prompt counts for an image"),
    "negative_prompt": (str, "what the image should not show"),
    "scheduler": (str, "euler, ddim or dpm++"),
}


def load(
    folder: Path,
    target: str | None = None,
    precision: str | None = None,
    *,
    threads: int | None = None,
    strict: bool = False,
) -> Session:
    name, index = _split(target)
    return loading.load(
        folder, name, precision and precision.lower(), threads=threads, strict=strict, device_index=index
    )


def load_trainer(
    folder: Path, target: str | None = None, batch: int | None = None, precision: str | None = None
) -> Trainer:
    name, index = _split(target)
    return training.load_trainer(folder, name, batch, precision, device_index=index)


def load_generator(
    folder: Path,
    target: str | None = None,
    precision: str | None = None,
    *,
    threads: int | None = None,
    strict: bool = False,
) -> Generator:
    name, index = _split(target)
    precision = precision and precision.lower()
    return generation.load_generator(folder, name, precision, threads, strict=strict, device_index=index)


def _split(target: str | None) -> tuple[str | None, int | None]:
    name, colon, index = (target or "").lower().partition(":")
    if colon and not index.isdecimal():
        raise InputError(f"The device index in {target!r} is not a whole number.")
    return ALIASES.get(name, name) or None, int(index) if colon else None


def prepare(
    folder: PathLike, *, image: PathLike | Sequence[PathLike] | None = None, text: str | Sequence[Text] | None = None
) -> Samples:
    """Its `arrays` are the model's inputs, for `run_all`."""
    folder = Path(folder)
    with file_errors(), needing_packages():
        if text is not None and image is None:
            return from_texts(
                "the text", [text] if isinstance(text, str) else list(text), folder, read_manifest(folder)
            )
        if image is None or text is not None:
            raise InputError("Give either an image or a text.")
        return from_images(
            [*map(Path, [image] if isinstance(image, str | os.PathLike) else image)], read_manifest(folder)
        )


def check(folder: PathLike, target: str | None = None, precision: str | None = None, strict: bool = False) -> str:
    """Raises unless every file is whole, and what `load` would take gives the stored results. Says what ran."""
    folder, (name, index) = Path(folder), _split(target)
    with file_errors(), ExitStack() as stack:
        manifest, precision = read_manifest(folder), precision and precision.lower()
        # Git and editors change the line ends of text, and pip compiles the Python.
        verify_files(folder, manifest, (each for each in manifest.files if not each.endswith((".md", ".py", ".txt"))))
        opener, lines = loading.Opener(folder.absolute(), manifest, loading.in_this_process, index, strict=strict), []
        if manifest.model.generation:
            best = list(generation.open_parts(opener, name, precision).values())
        else:
            best = list(loading.open_best(opener, loading.matching(manifest, name, precision), name is None))
        for opened in best:
            stack.callback(opened.function.close)
        for opened in best:
            variant, verdict = opened.variant, opener.verdict(opened.function, opened.variant)
            ran = f"{opened.plan.engine} on {variant.target} ({opened.device.label}), in {variant.precision},"
            ran = f"The {part}: {ran}" if (part := manifest.export_of(variant).part) else ran
            if verdict and verdict.problem:
                raise CheckError(f"{ran} gives a wrong result: {verdict.problem}.")
            lines.append(f"{ran} is right to {verdict.error:.1g}." if verdict else f"{ran} loads. It has no samples.")
    return "\n".join(["The files are whole.", *lines])


def main(folder: Path) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        with file_errors():
            manifest = read_manifest(folder)
            model = manifest.model.generation
            asked = _parser(generates=model is not None).parse_args()
            if asked.check:
                print(check(folder, asked.target, asked.precision, asked.strict))
            elif model:
                _generate(folder, model, asked)
            else:
                print(_run(folder, manifest, asked))
    except AccelcError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    return 0


def _parser(generates: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Runs this model.")
    source = parser.add_mutually_exclusive_group(required=not generates)
    if generates:
        source.add_argument("prompt", nargs="?", help="a text to continue, answer or draw; by default, standard input")
        parser.add_argument("--chat", action="store_true", help="use the chat template; without a prompt, line by line")
        for name, (kind, meaning) in _GENERATION_OPTIONS.items():
            parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=meaning)
    else:
        source.add_argument(
            "--inputs", type=Path, help="an .npz file, an image or a folder of them, or a .txt file of lines"
        )
        source.add_argument("--text", action="append", help="a text; repeatable")
    source.add_argument("--check", action="store_true", help="check the files, and the results of the stored samples")
    out = "a file for the text, or a PNG for the image" if generates else "an .npz file for the outputs"
    parser.add_argument("-o", "--out", type=Path, help=out)
    parser.add_argument("-t", "--target", help="exactly this target, such as cpu or dml:1")
    parser.add_argument("--precision", help="exactly this precision")
    parser.add_argument("--threads", type=int, help="how many to use on the CPU")
    parser.add_argument("--strict", action="store_true", help="fail in the place of any fallback")
    return parser


def _generate(folder: Path, model: Generation, asked: argparse.Namespace) -> None:
    def show(done: int, total: int) -> None:
        print(f"Step {done} of {total}", end="\r" if sys.stderr.isatty() and done < total else "\n", file=sys.stderr)

    options = {name: getattr(asked, name) for name in _GENERATION_OPTIONS}
    command = Command(model, asked.prompt, asked.chat, asked.out, options)
    with load_generator(folder, asked.target, asked.precision, threads=asked.threads, strict=asked.strict) as generator:
        command.run(generator, sys.stdout, show)


def _run(folder: Path, manifest: Manifest, asked: argparse.Namespace) -> str:
    inputs, out = asked.inputs, asked.out
    if out and inputs and out.exists() and out.samefile(inputs):
        raise InputError(f"The outputs would overwrite the inputs in {inputs}.", "Choose another file with -o.")
    with load(folder, asked.target, asked.precision, threads=asked.threads, strict=asked.strict) as session:
        samples = _read(inputs, folder, manifest, session) if inputs else prepare(folder, text=asked.text)
        outputs = run_all(session, samples.arrays)
    if out is None:
        return outputs_report(describe_outputs(session, outputs, manifest.model, samples, out), outputs, samples, False)
    with write_output(out) as partial:
        write_arrays(partial, outputs)
    written = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in outputs.items())
    return f"{session.engine} on {session.target} ({session.device}) wrote {written} to {out}"


def _read(path: Path, folder: Path, manifest: Manifest, session: Session) -> Samples:
    with needing_packages():
        if path.suffix.lower() == ".txt":
            return from_texts(path, read_lines(path), folder, manifest)
        if path.exists() and path.suffix.lower() not in (".npz", ".npy") and not zipfile.is_zipfile(path):
            from .inputs.images import images_among

            if images := images_among(files := files_under(path), path):
                count_skipped(path, files, images, "images")
                return from_images(images, manifest)
    return Samples(as_inputs(path, read_named(path, [spec.name for spec in session.inputs]), session.inputs))
