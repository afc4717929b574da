"""Puts a detector's results in the order of its reference, since engines break ties between scores differently."""

import numpy as np

from .tensors import Array, Arrays

_BOX_COLUMNS = range(4, 8)
"""Four coordinates, perhaps with a score, a class and an image's number."""


def in_order_of(actual: Arrays, expected: Arrays) -> dict[str, Array]:
    """A detection is a row of boxes, and the same row of each output that has as many. It moves as a whole."""
    ordered = dict(actual)
    alike = {name: array for name, array in expected.items() if name in actual and actual[name].shape == array.shape}
    for rows in {array.shape[:-1] for array in alike.values() if _holds_boxes(array)}:
        names = [name for name, array in alike.items() if array.shape[: len(rows)] == rows]
        ordered |= {name: actual[name].copy() for name in names}
        for image in np.ndindex(rows[:-1]):
            order = _matching(*(_table([side[name][image] for name in names]) for side in (actual, expected)))
            for name in names:
                ordered[name][image] = actual[name][image][order]
    return ordered


def _holds_boxes(array: Array) -> bool:
    return array.dtype.kind == "f" and array.ndim in (2, 3) and array.shape[-1] in _BOX_COLUMNS and array.size > 0


def _table(arrays: list[Array]) -> Array:
    """Without masks and other wide outputs, which would only slow the matching."""
    columns = (array.reshape(len(array), -1) for array in arrays if array.dtype.kind in "fiu")
    return np.nan_to_num(np.hstack([part for part in columns if part.shape[1] <= _BOX_COLUMNS[-1]], dtype=np.float32))


def _matching(actual: Array, expected: Array) -> Array:
    """For each expected row, the nearest that is left."""
    scales = np.abs(expected).max(axis=0) + np.finfo(np.float32).tiny
    left, order = np.arange(len(actual)), []
    for row in expected:
        with np.errstate(over="ignore"):
            nearest = (np.abs(actual[left] - row) / scales).sum(axis=1).argmin()
        order.append(left[nearest])
        left = np.delete(left, nearest)
    return np.array(order)
