"""Writes trained weights in a form that the source model loads."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from accelc.runtime.errors import InputError, UnavailableError
from accelc.runtime.files import write_arrays, write_output
from accelc.runtime.tensors import Arrays
from accelc.runtime.training.recipe import Training


def weights_writer(path: Path, training: Training) -> Callable[[Arrays], None]:
    """Refuses a name that it cannot write now, and not when the training is done."""
    write: Callable[[Path, Arrays], None]
    if path.is_dir():
        raise InputError(f"{path} is a folder, and -o names the file for the weights.")
    if path.name.lower().endswith(".weights.h5") and training.keras_datasets:
        if find_spec("h5py") is None:
            raise UnavailableError("Writing Keras's own format needs h5py.", "Run: pip install h5py")
        write = partial(_write_keras, training.keras_datasets)
    elif path.suffix.lower() in (".safetensors", ".npz"):
        write = write_arrays if path.suffix.lower() == ".npz" else _write_safetensors
    else:
        formats = ".safetensors, .npz or .weights.h5" if training.keras_datasets else ".safetensors or .npz"
        raise InputError(f"accelc cannot write this model's weights as {path.name}.", f"End the name in {formats}.")

    def write_whole(weights: Arrays) -> None:
        with write_output(path) as partial_file:
            write(partial_file, weights)

    return write_whole


def _write_safetensors(path: Path, weights: Arrays) -> None:
    import safetensors.numpy

    # Its own `save_file` reports a full disk with an error of its own, and makes a file that only its owner can read.
    path.write_bytes(safetensors.numpy.save(dict(weights), {"format": "pt"}))


def _write_keras(datasets: dict[str, str], path: Path, weights: Arrays) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        for dataset, name in datasets.items():
            file[dataset] = weights[name]
