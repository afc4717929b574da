"""Tells the kind of a model file by its content, and explains why a file of a model or of weights cannot be used."""

import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import zip_longest
from pathlib import Path

from accelc.runtime.errors import InputError
from accelc.runtime.inputs.files import FETCH_AGAIN, refuse_placeholder
from accelc.runtime.tensors import format_shape


class FileKind(Enum):
    ONNX = auto()
    EXPORTED_PROGRAM = auto()
    TORCHSCRIPT = auto()
    PICKLE = auto()
    """What `torch.save` writes: weights, a checkpoint, or a whole module."""
    WEIGHTS = auto()
    KERAS = auto()
    HDF5 = auto()
    SAVED_MODEL = auto()
    FROZEN_GRAPH = auto()
    TFLITE = auto()
    TRANSFORMERS = auto()


Shapes = Mapping[str, tuple[int, ...]]

PIPELINE_FILE = "model_index.json"

_SHOWN_MISMATCHES = 6
_KINDS = (
    "accelc reads ONNX, .pt2, TorchScript, .keras, .h5 and .tflite files, frozen TensorFlow graphs, and SavedModel and "
    "Transformers folders."
)
# A TensorFlow graph starts with its first node's name and operator, serialised or as text.
_GRAPH_DEF = re.compile(rb'\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][\w./>-]+\x12|\s*node\s*\{\s*name: "')
# A serialised ONNX model starts with the tag of one of its fields: almost always the first, the IR version.
_ONNX_TAGS = b"\x08\x12\x1a\x22\x28\x32\x3a\x42"


def sniff(path: Path) -> tuple[FileKind, Path]:
    """Also gives the path to load, which for saved_model.pb is its folder."""
    try:
        if path.name == "saved_model.pb" and not _GRAPH_DEF.match(refuse_placeholder(path)):
            path = path.parent
        return _folder_kind(path) if path.is_dir() else _file_kind(path), path
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def weights_only(path: Path) -> InputError:
    return InputError(
        f"{path} holds weights only, without the model that they belong to.",
        f"Name the code that builds the model, and pass the file as: accelc compile file.py:name --weights {path}",
    )


def needs_trust(what: str) -> InputError:
    return InputError(f"{what} would run on this machine.", "If you trust its author, pass --trust.")


def _folder_kind(path: Path) -> FileKind:
    if (path / "saved_model.pb").is_file() or (path / "saved_model.pbtxt").is_file():
        return FileKind.SAVED_MODEL
    if (path / "config.json").is_file() or (path / PIPELINE_FILE).is_file():
        return FileKind.KERAS if (path / "model.weights.h5").is_file() else FileKind.TRANSFORMERS
    models = sorted(file for pattern in ("*.onnx", "*.keras", "*.pt2", "*.h5") for file in path.glob(pattern))
    raise InputError(f"{path} is a folder that is no model.", f"Did you mean {models[0]}?" if models else _KINDS)


def _file_kind(path: Path) -> FileKind:
    head = refuse_placeholder(path)
    if head.startswith(b"PK\x03\x04"):
        return _archive_kind(path)
    if head.startswith(b"\x89HDF\r\n\x1a\n"):
        return FileKind.HDF5
    if is_safetensors(head):
        return FileKind.WEIGHTS
    if head[4:8] == b"TFL3":
        return FileKind.TFLITE
    if head[0] == 0x80:
        return FileKind.PICKLE
    if _GRAPH_DEF.match(head):
        return FileKind.FROZEN_GRAPH
    if head[0] in _ONNX_TAGS[:1] or (head[0] in _ONNX_TAGS and path.suffix.lower() == ".onnx"):
        return FileKind.ONNX
    raise InputError(f"{path} is not a model that accelc knows{_text_in(head)}.", _KINDS)


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[4:8] == bytes(4)


def _archive_kind(path: Path) -> FileKind:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise InputError(f"{path} is an archive that is cut off or damaged.", FETCH_AGAIN) from error
    if names & {"archive_format", "serialized_exported_program.json"}:
        return FileKind.EXPORTED_PROGRAM
    if "data.pkl" in names:
        return FileKind.TORCHSCRIPT if "constants.pkl" in names else FileKind.PICKLE
    if {"config.json", "metadata.json"} <= names:
        return FileKind.KERAS
    raise InputError(f"{path} is a zip archive that is no model.", f"Unpack it first. {_KINDS}")


def _text_in(head: bytes) -> str:
    start = head[:60].decode(errors="replace").partition("\n")[0].strip()
    return f": it is text, starting {json.dumps(start)}" if start.isprintable() and "\ufffd" not in start else ""


def mismatches(model: Shapes, file: Shapes) -> list[str]:
    """How a file's weights differ from a model's."""
    problems = [
        f"{key} is {format_shape(file[key])} in the file and {format_shape(shape)} in the model"
        for key, shape in model.items()
        if file.get(key, shape) != shape
    ]
    missing = [f"{key} is not in the file" for key in model if key not in file]
    unknown = [f"{key} is not in the model" for key in file if key not in model]
    # In turn, so that the first few show both spellings of a renamed key.
    return problems + [problem for pair in zip_longest(missing, unknown) for problem in pair if problem]


def refuse_mismatches(path: Path, problems: Sequence[str]) -> None:
    if problems:
        shown, rest = problems[:_SHOWN_MISMATCHES], problems[_SHOWN_MISMATCHES:]
        more = [f"and {len(rest)} more"] if rest else []
        raise InputError("\n  ".join([f"The weights in {path} do not fit the model:", *shown, *more]))
