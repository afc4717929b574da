"""Arrays by name in `.npz` files, and samples in one such file."""

import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .tensors import Array, Arrays, Sample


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
