"""Reads a user's samples as an artifact takes them."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from accelc.data.cutting import are_rows, whole_samples
from accelc.data.samples import Reader, Samples
from accelc.data.scaling import Scaling
from accelc.data.text import TOKENIZER
from accelc.runtime.errors import InputError
from accelc.runtime.manifest import Manifest, verify_files
from accelc.runtime.tensors import Signature
from accelc.support.memory import require_memory


def read_for_run(path: Path, folder: Path, manifest: Manifest, scaling: Scaling) -> Samples:
    """Its arrays are fit for `run_all`."""
    inputs, preprocessing = manifest.inputs, scaling.applied_to(manifest.model.preprocessing, manifest.inputs)
    if name := preprocessing.get(TOKENIZER):
        if name not in manifest.files:
            raise InputError(f"The tokenizer {name!r} is no file of {folder}.")
        verify_files(folder, manifest, [name])
    reader = Reader(Signature(inputs, manifest.outputs, manifest.ranges), preprocessing, folder, _longest(manifest))
    samples = reader.read(path)
    if are_rows(samples.arrays, inputs) and all(spec.shape for spec in inputs):
        row = sum(math.prod(size for size in spec.shape[1:] if isinstance(size, int)) for spec in manifest.outputs)
        rows = len(samples.arrays[inputs[0].name])
        require_memory(f"Holding the outputs for {rows:,} samples", 8 * rows * row, "Give fewer at a time.")
        return samples
    first, *others = whole = whole_samples(path, samples.arrays, inputs)
    for name in (name for name in first if whole[-1][name].shape != first[name].shape):
        raise InputError(f"{path}: input {name!r} ends within a sample, each of which has {len(first[name])} rows.")
    return replace(
        samples, arrays={name: np.stack([each[name] for each in whole]) for name in first} if others else first
    )


def _longest(manifest: Manifest) -> Signature:
    """Where it was compiled for several lengths, the one that cuts the least text."""
    signatures = [export.signature for export in manifest.exports]
    return max(signatures, key=lambda each: [math.inf if isinstance(n, str) else n for n in each.inputs[0].shape[1:]])
