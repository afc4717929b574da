"""What an artifact offers where accelc is not installed: its `run.py`, and the `load` of its wheel."""

import argparse
import io
import os
import sys
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from . import loading
from .arrays import as_inputs, read_named
from .errors import AccelcError, CheckError, InputError, UnavailableError, file_errors
from .files import atomic_write, write_arrays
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


def load_trainer(folder: Path, target: str | None = None, batch: int | None = None) -> Trainer:
    name, index = _split(target)
    return training.load_trainer(folder, name, batch, device_index=index)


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
    with file_errors(), _needing_packages():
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
    with file_errors():
        manifest = read_manifest(folder)
        # Git and editors change the line ends of text, and pip compiles the Python.
        verify_files(folder, manifest, (each for each in manifest.files if not each.endswith((".md", ".py", ".txt"))))
        opener, lines = loading.Opener(folder.absolute(), manifest, loading.in_this_process, index, strict=strict), []
        for opened in loading.open_best(
            opener, loading.matching(manifest, name, precision and precision.lower()), name is None
        ):
            with closing(opened.function):
                verdict = opener.verdict(opened.function, opened.variant)
            variant = opened.variant
            ran = f"{opened.plan.engine} on {variant.target} ({opened.device.label}), in {variant.precision},"
            if verdict and verdict.problem:
                raise CheckError(f"{ran} gives a wrong result: {verdict.problem}.")
            lines.append(f"{ran} is right to {verdict.error:.1g}." if verdict else f"{ran} loads. It has no samples.")
    return "\n".join(["The files are whole.", *lines])


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(description="Runs this model.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--inputs", type=Path, help="an .npz file, an image or a folder of them, or a .txt file of lines"
    )
    source.add_argument("--text", action="append", help="a text; repeatable")
    source.add_argument("--check", action="store_true", help="check the files, and the results of the stored samples")
    parser.add_argument("-o", "--out", type=Path, help="an .npz file for the outputs")
    parser.add_argument("-t", "--target", help="exactly this target, such as cpu or dml:1")
    parser.add_argument("--precision", help="exactly this precision")
    parser.add_argument("--threads", type=int, help="how many to use on the CPU")
    parser.add_argument("--strict", action="store_true", help="fail in the place of any fallback")
    asked = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        with file_errors():
            print(check(folder, asked.target, asked.precision, asked.strict) if asked.check else _run(folder, asked))
    except AccelcError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    return 0


def _run(folder: Path, asked: argparse.Namespace) -> str:
    inputs, out, manifest = asked.inputs, asked.out, read_manifest(folder)
    if out and inputs and out.exists() and out.samefile(inputs):
        raise InputError(f"The outputs would overwrite the inputs in {inputs}.", "Choose another file with -o.")
    with load(folder, asked.target, asked.precision, threads=asked.threads, strict=asked.strict) as session:
        samples = _read(inputs, folder, manifest, session) if inputs else prepare(folder, text=asked.text)
        outputs = run_all(session, samples.arrays)
    if out is None:
        return outputs_report(describe_outputs(session, outputs, manifest.model, samples, out), outputs, samples, False)
    with atomic_write(out) as partial:
        write_arrays(partial, outputs)
    written = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in outputs.items())
    return f"{session.engine} on {session.target} ({session.device}) wrote {written} to {out}"


def _read(path: Path, folder: Path, manifest: Manifest, session: Session) -> Samples:
    with _needing_packages():
        if path.suffix.lower() == ".txt":
            return from_texts(path, read_lines(path), folder, manifest)
        if path.exists() and path.suffix.lower() not in (".npz", ".npy") and not zipfile.is_zipfile(path):
            from .inputs.images import images_among

            if images := images_among(files := files_under(path), path):
                count_skipped(path, files, images, "images")
                return from_images(images, manifest)
    return Samples(as_inputs(path, read_named(path, [spec.name for spec in session.inputs]), session.inputs))


@contextmanager
def _needing_packages() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = {"PIL": "pillow"}.get(str(error.name), error.name)
        raise UnavailableError(
            f"Reading this input needs the package {package}.", f"Run: pip install {package}"
        ) from error
