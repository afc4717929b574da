"""Reads a user's samples as an artifact takes them."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from accelc.data.cutting import are_rows, whole_samples
from accelc.data.samples import Reader
from accelc.data.scaling import Scaling
from accelc.runtime.errors import InputError
from accelc.runtime.inputs.samples import Samples, longest, tokenizer_of
from accelc.runtime.manifest import Manifest
from accelc.runtime.memory import require_memory
from accelc.runtime.tensors import Signature


def read_for_run(path: Path, folder: Path, manifest: Manifest, scaling: Scaling) -> Samples:
    """Its arrays are fit for `run_all`."""
    inputs, preprocessing = manifest.inputs, scaling.applied_to(manifest.model.preprocessing, manifest.inputs)
    tokenizer_of(folder, manifest)
    reader = Reader(Signature(inputs, manifest.outputs, manifest.ranges), preprocessing, folder, longest(manifest))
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
