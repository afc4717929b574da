"""Refuses a batch that a device would get wrong without a word."""

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from ..errors import InputError
from ..tensors import Array, TensorSpec, format_shape
from .recipe import LABELS
from .record import Training


def checked_batch(
    batch: Mapping[str, npt.ArrayLike], specs: Sequence[TensorSpec], training: Training
) -> dict[str, Array]:
    """Any number of rows is let through where every input leads with the batch."""
    expected = f"A batch has {'; '.join(map(str, specs))}."
    if not isinstance(batch, Mapping):
        raise InputError(f"A batch goes in a dict, by name; given {type(batch).__name__}.", expected)
    names = [spec.name for spec in specs]
    problems = [f"{name!r} is missing" for name in names if name not in batch]
    problems += [f"{name!r} is not an input" for name in batch if name not in names]
    if problems:
        raise InputError(f"Wrong inputs: {', '.join(problems)}.", expected)
    arrays = {name: np.asarray(batch[name], order="C") for name in names}
    rows = arrays[names[0]].shape[:1]
    for spec in specs:
        array = arrays[spec.name]
        shape = (*rows, *spec.shape[1:]) if has_rows(specs, training.batch) and any(rows) else spec.shape
        if (array.shape, array.dtype) != (shape, spec.dtype):
            raise InputError(
                f"Input {spec.name!r} should be {spec.dtype} {format_shape(shape)}, "
                f"and is {array.dtype} {format_shape(array.shape)}."
            )
        if problem := out_of_range(spec.name, array, training):
            raise InputError(f"Input {problem}.")
    return arrays


def has_rows(specs: Sequence[TensorSpec], batch: int) -> bool:
    return all(spec.shape[:1] == (batch,) for spec in specs)


def out_of_range(name: str, array: Array, training: Training, first_row: int = 0) -> str | None:
    """Describes the first value that is no class, no row of its table, or no probability."""
    if classes := training.classes_of(name):
        wrong = (array < 0) | (array >= classes.count)
        wrong = wrong if classes.ignored is None else wrong & (array != classes.ignored)
        allowed = f"the model has {classes.count} classes, 0 to {classes.count - 1}"
    elif name == LABELS and training.recipe.loss == "bce":
        wrong, allowed = (array < 0) | (array > 1), "bce takes labels from 0 to 1"
    elif limit := training.index_limits.get(name):
        wrong, allowed = (array < 0) | (array >= limit), f"the table that it indexes has {limit} rows"
    else:
        return None
    if not wrong.any():
        return None
    row = first_row + int(np.nonzero(np.atleast_1d(wrong))[0][0])
    return f"{name!r} is out of range: it has {array[wrong][0]} in row {row}, and {allowed}"
