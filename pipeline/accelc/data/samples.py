"""Reads real samples: .npz and .npy files, ONNX test-data folders, images, text and tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from accelc.data import columns
from accelc.data.tables import TABLE_SUFFIXES, Table, read_table
from accelc.runtime.arrays import as_inputs, read_errors, read_named
from accelc.runtime.errors import InputError
from accelc.runtime.inputs.files import vet_arrays
from accelc.runtime.inputs.folders import count_skipped, files_under, is_hidden
from accelc.runtime.inputs.images import images_among, read_images
from accelc.runtime.inputs.samples import Samples
from accelc.runtime.inputs.text import (
    TOKENIZER,
    TOKENIZER_FILE,
    Text,
    has_token_input,
    load_tokenizer,
    read_lines,
    role_of,
    tokenize,
)
from accelc.runtime.tensors import Array, Signature, TensorSpec
from accelc.support.cache import cache_folder

_FORMATS = (
    "Give an .npz or .npy file, a folder of ONNX test data, or an image, a .txt or a .csv file, or a folder of those."
)
_TEXT_SUFFIX = ".txt"
_USUAL_TOKENS = 128


@dataclass(frozen=True)
class Reader:
    """Reads files for one model."""

    signature: Signature
    preprocessing: Mapping[str, Any]
    artifact: Path | None = None
    """Where the tokenizer lies, once the model is compiled."""
    for_text: Signature | None = None
    """Where `signature` stands for several, the one to pad and cut text for."""

    def read(self, path: Path) -> Samples:
        """A folder gives one kind of file. A warning counts the others."""
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        inputs, files = self.signature.inputs, files_under(path)
        if used := _test_data_among(files) if path.is_dir() else []:
            kind, samples = "ONNX test data", self._arrays(path)
        elif (used := _written_among(files, path)) and (self.takes_text or not images_among(files, path)):
            kind, samples = f"{used[0].suffix.lower()} files", self._written(path, used)
        elif used := images_among(files, path):
            if len(inputs) != 1:
                problem = f"Images feed a model with one input, and this has {len(inputs)}."
                raise InputError(problem, "Give an .npz file.")
            kind, samples = "images", Samples({inputs[0].name: read_images(used, inputs[0], self.preprocessing)}, used)
        else:
            return self._arrays(path)
        return replace(samples, skipped_files=count_skipped(path, files, used, kind))

    @property
    def takes_text(self) -> bool:
        return TOKENIZER in self.preprocessing or any(spec.name == "input_ids" for spec in self.signature.inputs)

    def tables(self, path: Path, tables: Sequence[Table], labels: Sequence[int] = ()) -> Samples:
        """`labels` are columns that the caller reads."""
        inputs, known = self.signature.inputs, tuple(self.preprocessing.get(columns.COLUMNS, ()))
        texts: list[Text] = []
        parts = []
        for table in tables:
            if self.takes_text and (used := columns.text_columns(table, labels)):
                texts += columns.texts_in(table, used)
            else:
                used = columns.number_columns(table, inputs, known, labels)
                parts.append(columns.numbers_in(table, used, inputs))
                known = known or columns.names_of(table, used)
            columns.say_unused(table, [*used, *labels])
        if texts and parts:
            raise InputError(f"Some tables in {path} have text, and others only numbers.")
        if texts:
            return self._tokenized(path, texts)
        with read_errors(path, "Its tables must have the same columns."):
            arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return Samples(arrays, columns=known)

    def _written(self, path: Path, files: Sequence[Path]) -> Samples:
        """Spreadsheets save tables as .txt too."""
        if files[0].suffix.lower() == _TEXT_SUFFIX and (self.takes_text or has_token_input(self.signature.inputs)):
            return self._tokenized(path, [line for file in files for line in read_lines(file)])
        return self.tables(path, [*map(read_table, files)])

    def _tokenized(self, path: Path, texts: Sequence[Text]) -> Samples:
        if TOKENIZER not in self.preprocessing:
            raise InputError(
                f"{path} is text, and the model came without a tokenizer.",
                f"Compile it with --tokenizer {TOKENIZER_FILE}, or give token ids in an .npz file.",
            )
        tokenizer = load_tokenizer((self.artifact or cache_folder()) / self.preprocessing[TOKENIZER])
        arrays, cut = tokenize(path, texts, self.for_text or self.signature, tokenizer)
        return Samples(arrays, texts=texts, tokenizer=tokenizer, truncated=cut)

    def _arrays(self, path: Path) -> Samples:
        inputs = self.signature.inputs
        arrays = as_inputs(path, _stored_arrays(path, [spec.name for spec in inputs]), inputs)
        if empty := [name for name, rows in arrays.items() if rows.shape[:1] == (0,)]:
            raise InputError(f"{path} has no samples for input {empty[0]!r}.")
        return Samples({name: np.atleast_1d(rows) for name, rows in arrays.items()})


def image_files(path: Path) -> list[Path]:
    """Empty if `path` holds arrays."""
    files = files_under(path)
    return [] if _test_data_among(files) else images_among(files, path)


def read_arrays(path: Path, names: Sequence[str]) -> dict[str, Array]:
    """For a model that has only the names of its arguments to go by. Text gives blank tokens of a usual length."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    files = files_under(path)
    if _test_data_among(files) or not (written := _written_among(files, path)):
        return _stored_arrays(path, names)
    if written[0].suffix.lower() == _TEXT_SUFFIX or "input_ids" in names:
        ids = "input_ids" if "input_ids" in names else names[0]
        masks = [name for name in names if role_of(name) == "mask"][:1]
        return {name: np.ones((1, _USUAL_TOKENS), np.int64) for name in (ids, *masks)}
    table, spec = read_table(written[0]), TensorSpec(names[0], ("rows", "columns"), np.dtype(np.float32))
    return columns.numbers_in(table, columns.number_columns(table, [spec]), [spec])


def _written_among(files: Sequence[Path], folder: Path) -> list[Path]:
    """The tables or the text files, whichever there are more of."""
    shown = [file for file in files if not is_hidden(file, folder)]
    kinds = ([file for file in shown if file.suffix.lower() in kind] for kind in (TABLE_SUFFIXES, (_TEXT_SUFFIX,)))
    return max(kinds, key=len)


def _test_data_among(files: Sequence[Path]) -> list[Path]:
    """One set of `input_N.pb` files, or several in folders of their own."""
    sets = {file.parent for file in files if file.name == "input_0.pb"}
    return [file for file in files if file.parent in sets and file.match("input_*.pb")]


def _stored_arrays(path: Path, names: Sequence[str]) -> dict[str, Array]:
    """Those of the named arrays that the file has. Arrays without names of their own are taken in order."""
    with read_errors(path, _FORMATS):
        if path.is_dir():
            return _test_data(path, names)
        vet_arrays(path, _FORMATS)
        return read_named(path, names)


def _test_data(folder: Path, names: Sequence[str]) -> dict[str, Array]:
    import onnx
    from google.protobuf.message import DecodeError

    everything = files_under(folder)
    if not (files := _test_data_among(everything)):
        problem = f"{folder} holds neither images, text, tables nor ONNX test data among its {len(everything):,} files."
        raise InputError(problem, _FORMATS)
    found: dict[str, list[Array]] = {}
    for file in files:
        try:
            tensor = onnx.load_tensor(file)
            array = onnx.numpy_helper.to_array(tensor, str(file.parent))
        except (DecodeError, TypeError, KeyError) as error:
            raise ValueError(f"{file.name} is not an ONNX tensor") from error
        position = int(file.stem.rpartition("_")[2])
        if tensor.name in names or position < len(names):
            found.setdefault(tensor.name if tensor.name in names else names[position], []).append(np.atleast_1d(array))
    return {name: np.concatenate(arrays) for name, arrays in found.items()}
