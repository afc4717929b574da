"""Inputs that are unlike the samples, on which exports and engines are known to go wrong."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import onnx_ir as ir

from accelc.graph.analysis import index_limits
from accelc.graph.edits import constant
from accelc.runtime.noise import NOISE
from accelc.runtime.tensors import Array, Arrays, Sample

_MOST_INPUTS_WITH_A_NAN = 4
_PADDED_SHARE = 3 / 8
_HIDES = -1e4
"""At or below this, a mask that is added to scores hides them."""
_SIZING_OPERANDS = {
    "AffineGrid": (1,), "ConstantOfShape": (0,), "Expand": (1,), "OneHot": (1,), "Pad": (1,), "Range": (0, 1, 2),
    "Reshape": (1,), "Resize": (2, 3), "Tile": (1,),
}  # fmt: skip
_FEWEST_PIXEL_VALUES = 8
_GAP_TO_NO_DATA = 20


def unusual_inputs(samples: Sequence[Sample], model: ir.Model) -> dict[str, dict[str, Array]]:
    """By their kind, in words. They have the first sample's shapes, and depend on nothing but the arguments."""
    base = _livelier(samples)
    given = {name: array for name, array in base.items() if array.size and name != NOISE}
    limits = {name: limit for name, limit in index_limits(model).items() if name in given}
    masks = [name for name in given if name not in limits and _is_mask(name, samples)]
    # A size of a hundred times the usual, or of NaN, could take all the machine's memory or time.
    free = {
        str(value.name): given[str(value.name)] for value in model.graph.inputs
        if value.name in given and value.name not in limits and not _decides_sizes(value)
    }  # fmt: skip
    floats = {name: array for name, array in free.items() if array.dtype.kind == "f" and name not in masks}
    integers = [name for name, array in free.items() if array.dtype.kind in "iu" and not is_named_mask(name)]
    with np.errstate(over="ignore"):
        changes: dict[str, Arrays] = {
            "a mask padded on the left": {name: _padded(given[name], "left") for name in masks},
            "a mask padded on the right": {name: _padded(given[name], "right") for name in masks},
            "a mask that hides everything": {name: _padded(given[name], "whole") for name in masks},
            "values a hundred times larger": {name: array * 100 for name, array in floats.items()},
            "values a hundred times smaller": {name: array / 100 for name, array in floats.items()},
            "zeros": {name: np.zeros_like(array) for name, array in floats.items()},
            "negative values": {name: -np.abs(array) for name, array in floats.items()},
            "the first and last rows of a table": {
                name: _alternating(given[name], limit - 1, 0) for name, limit in limits.items()
            },
            "integers at the ends of their range": {
                name: _alternating(given[name], np.iinfo(given[name].dtype).max, np.iinfo(given[name].dtype).min)
                for name in integers
            },
        }
    for name, array in islice(floats.items(), _MOST_INPUTS_WITH_A_NAN):
        changes[f"a NaN in {name!r}"] = {name: _with_nan(array)}
    return {
        kind: base | {name: np.asarray(array, base[name].dtype, order="C") for name, array in changed.items()}
        for kind, changed in changes.items() if changed
    }  # fmt: skip


def is_named_mask(name: str) -> bool:
    return "mask" in name.lower()


def has_no_data_pixels(inputs: Arrays) -> bool:
    """Whether an image has pixels that are not finite, or that lie far from all the others, as -9999 does."""
    for name, array in inputs.items():
        if array.ndim >= 3 and array.dtype.kind in "fi" and not is_named_mask(name):
            sizes = np.unique(np.abs(array, dtype=np.float32))
            upper = sizes[len(sizes) // 2 :]
            has_gap = len(sizes) >= _FEWEST_PIXEL_VALUES and (upper[1:] / _GAP_TO_NO_DATA > upper[:-1]).any()
            if has_gap or not np.isfinite(sizes).all():
                return True
    return False


def _livelier(samples: Sequence[Sample]) -> dict[str, Array]:
    """The first sample's inputs. An example of zeros or ones would show little, so another stands in for it."""
    inputs = dict(samples[0].inputs)
    for name, array in inputs.items():
        if array.dtype.kind == "f" and array.size and (array == array.flat[0]).all() and not is_named_mask(name):
            others = (sample.inputs[name] for sample in samples[1:] if sample.inputs[name].shape == array.shape)
            inputs[name] = next(others, array)
    return inputs


def _is_mask(name: str, samples: Sequence[Sample]) -> bool:
    arrays = [sample.inputs[name] for sample in samples]
    if arrays[0].dtype.kind not in "biuf" or not arrays[0].ndim:
        return False
    is_binary = all(((array == 0) | (array == 1)).all() for array in arrays)
    return is_named_mask(name) or is_binary or (_is_added(arrays[0]) and bool(arrays[0].any()))


def _is_added(mask: Array) -> bool:
    return mask.dtype.kind == "f" and bool(((mask == 0) | (mask <= _HIDES)).all())


def _padded(mask: Array, side: str) -> Array:
    """Nothing says whether true shows or hides. A token sees itself, and elsewhere most of an example is shown."""
    is_square = mask.ndim > 1 and mask.shape[-1] == mask.shape[-2]
    if _is_added(mask):
        shown, hidden = 0.0, mask.min() or -np.inf
    else:
        is_from_a_tokenizer = mask.dtype.kind in "iu" and mask.any()  # a short text is mostly padding
        shown = bool(mask.flat[0] if is_square else is_from_a_tokenizer or np.count_nonzero(mask) * 2 >= mask.size)
        hidden = not shown
    padded = mask.copy() if is_square else np.full_like(mask, shown)
    count = max(1, round(_PADDED_SHARE * mask.shape[-1]))
    if side == "whole":
        padded[0 if mask.ndim > (2 if is_square else 1) else ...] = hidden
    else:
        padded[..., slice(count) if side == "left" else slice(-count, None)] = hidden
    return padded


def _alternating(array: Array, first: int, second: int) -> Array:
    return np.resize(np.array([first, second], object).astype(array.dtype), array.shape)


def _with_nan(array: Array) -> Array:
    """In the middle of the first row of a batch, so that the other rows show whether it leaks."""
    changed = array.copy()
    changed[tuple(size // 2 * (axis > 0) for axis, size in enumerate(array.shape))] = np.nan
    return changed


def _decides_sizes(start: ir.Value) -> bool:
    for node, index in _uses_downstream(start):
        turns = constant(node.inputs[0]) if node.op_type == "Loop" else 0
        if index in _SIZING_OPERANDS.get(node.op_type, ()) or turns is None or turns > 1 << 20:
            return True
    return False


def _uses_downstream(start: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Of its values, and not merely of its shape."""
    pending, seen = [start], {start}
    while pending:
        for usage in pending.pop().uses():
            if usage.node.op_type not in ("Shape", "Size"):
                yield usage
                pending += [value for value in usage.node.outputs if value not in seen]
                seen.update(usage.node.outputs)
