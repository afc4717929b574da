"""Writes that are all or nothing, and arrays and samples in `.npz` files."""

import os
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import numpy as np

from .partials import partial_beside
from .tensors import Array, Arrays, Sample


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_beside(path)
    try:
        yield partial
        with partial.open("rb+") as stream:
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename is None or str(partial) in (str(error.filename), str(error.filename2)):
            error.filename, error.filename2 = str(path), None  # the name that the user knows
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_output(path: Path) -> AbstractContextManager[Path]:
    """For a file that a user names. A link, a pipe or a device is written through, as a shell would, and stays."""
    if path.exists() and not path.is_file():
        return nullcontext(path)
    return atomic_write(path.resolve() if path.is_symlink() else path)


def write_arrays(path: Path, arrays: Arrays) -> None:
    # `np.savez` takes names as keyword arguments, where "file" would collide with its own.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.save(stream, array.astype(str) if array.dtype.hasobject else array, allow_pickle=False)


def write_samples(path: Path, samples: Sequence[Sample]) -> None:
    arrays: dict[str, Array] = {}
    for number, sample in enumerate(samples):
        arrays |= {f"{number}/inputs/{name}": array for name, array in sample.inputs.items()}
        arrays |= {f"{number}/outputs/{name}": array for name, array in sample.outputs.items()}
    write_arrays(path, arrays)


def read_samples(path: Path) -> tuple[Sample, ...]:
    samples: dict[str, Sample] = defaultdict(lambda: Sample({}, {}))
    with np.load(path) as arrays:
        for key, array in arrays.items():
            number, side, name = key.split("/", 2)
            getattr(samples[number], side)[name] = array.astype(object) if array.dtype.kind == "U" else array
    return tuple(samples.values())


def read_weights(path: Path) -> dict[str, Array]:
    """The arrays that an export's state starts from."""
    with np.load(path) as arrays:
        return dict(arrays)
