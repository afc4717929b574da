"""Tries a training step on batches that are unlike its samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array, Arrays, Sample


def unusual_steps(
    batches: Mapping[str, Arrays], rows: int, step_on: Callable[[Arrays], Sample | str]
) -> Iterator[tuple[str, Sample | str]]:
    """For each kind, the framework's step as a sample if the export agrees with it, and else what is wrong.

    `step_on` raises `InputError` if the framework itself refuses a batch, or its results are not finite.
    """
    finite = {kind: batch for kind, batch in batches.items() if not any(map(_has_nan, batch.values()))}
    # Steps are slow, so the kinds first share one batch.
    with suppress(InputError):
        if (mixed := _mixed(list(finite.values()), rows)) and isinstance(step := step_on(mixed), Sample):
            yield f"a batch that mixes {'; '.join(finite)}", step
            return
    for kind, batch in finite.items():
        with suppress(InputError):
            yield kind, step_on(batch)


def _mixed(batches: Sequence[Arrays], rows: int) -> dict[str, Array] | None:
    """A row from each in turn. None unless they all fit."""
    if not 0 < len(batches) <= rows or any(array.shape[:1] != (rows,) for array in batches[0].values()):
        return None
    turns = [divmod(row, len(batches)) for row in range(rows)]
    return {name: np.stack([batches[kind][name][row] for row, kind in turns]) for name in batches[0]}


def _has_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())
