"""Judges outputs against the source model's."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .detections import in_order_of
from .tensors import Array, Arrays, Sample, format_shape

DEFAULT_TOLERANCE = 1e-4
_FEWEST_VALUES_FOR_A_SCALE = 4
_NEXT_TO_NOTHING = 1e-5
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Verdict:
    error: float
    """The largest error, relative to the scale of its channel. It is infinite where no ratio makes sense."""
    problem: str | None = None
    """What is wrong, if the outputs did not pass."""


def check(
    run: Callable[[Arrays], Arrays], samples: Sequence[Sample], tolerance: float, unordered: bool = False
) -> Verdict:
    # Every result is gathered before any is judged, which exposes an engine that reuses its output buffers.
    results = [run(sample.inputs) for sample in samples]
    return compare(results, [sample.outputs for sample in samples], tolerance, unordered)


def compare(actual: Sequence[Arrays], expected: Sequence[Arrays], tolerance: float, unordered: bool = False) -> Verdict:
    """Compares outputs by name over several samples. Integers, types and shapes must match exactly.

    With `unordered`, detections may come in any order.
    """
    verdict = _compare_in_place(actual, expected, tolerance)
    if unordered and verdict.problem:
        reordered = _compare_in_place(list(map(in_order_of, actual, expected)), expected, tolerance)
        return min(verdict, reordered, key=lambda each: each.error)
    return verdict


def _compare_in_place(actual: Sequence[Arrays], expected: Sequence[Arrays], tolerance: float) -> Verdict:
    groups: dict[tuple[str, tuple[int, ...]], list[tuple[Array, Array]]] = defaultdict(list)
    for given, reference in zip(actual, expected, strict=True):
        for name, wanted in reference.items():
            if name not in given:
                return Verdict(math.inf, f"output {name!r} is missing")
            if (given[name].shape, given[name].dtype) != (wanted.shape, wanted.dtype):
                return Verdict(math.inf, f"output {name!r} is {_kind(given[name])}, and should be {_kind(wanted)}")
            groups[name, wanted.shape].append((given[name], wanted))
    peaks: dict[str, float] = defaultdict(float)  # over all sizes, since only one of them may have real samples
    for (name, _), pairs in groups.items():
        peaks[name] = max(peaks[name], *(_peak(wanted) for _, wanted in pairs))
    verdicts = []
    for (name, _), pairs in groups.items():
        results, references = map(np.stack, zip(*pairs, strict=True))
        verdicts.append(_compare_output(name, results, references, tolerance, peaks[name]))
    return max(verdicts, key=lambda verdict: (verdict.problem is not None, verdict.error), default=Verdict(0.0))


def weaknesses(samples: Sequence[Sample]) -> list[str]:
    """Says which reference outputs any engine would match, and so prove nothing."""
    found = []
    for name in samples[0].outputs:
        arrays = [sample.outputs[name] for sample in samples]
        if all(array.size == 0 for array in arrays):
            found.append(f"output {name!r} is empty")
        elif arrays[0].dtype.kind == "f" and not all(np.isfinite(array).all() for array in arrays):
            found.append(f"output {name!r} is not finite")
        elif len(arrays) > 1 and all(_hardly_differ(arrays[0], array) for array in arrays[1:]):
            found.append(f"output {name!r} is the same for every input")
        elif len(arrays) == 1 and arrays[0].size > 1 and (arrays[0] == arrays[0].flat[0]).all():
            found.append(f"output {name!r} is constant")
        elif arrays[0].dtype.kind == "f" and max(map(_peak, arrays)) < _NEXT_TO_NOTHING:
            found.append(f"output {name!r} is next to zero for every input, where engines round differently")
    return found


def _peak(array: Array) -> float:
    return float(np.abs(array).max(where=np.isfinite(array), initial=0)) if array.dtype.kind == "f" else 0.0


def _kind(array: Array) -> str:
    return f"{array.dtype} {format_shape(array.shape)}"


def _hardly_differ(first: Array, second: Array) -> bool:
    if first.shape != second.shape or first.dtype.kind != "f" or first.size == 0:
        return np.array_equal(first, second)
    return bool(np.abs(first - second).max() <= DEFAULT_TOLERANCE * np.abs(first).max())


def _compare_output(name: str, actual: Array, expected: Array, tolerance: float, peak: float) -> Verdict:
    """The first axis of both arrays runs over samples."""
    if expected.size == 0:
        return Verdict(0.0)
    if expected.dtype.kind == "f":
        errors = relative_errors(actual, expected, tolerance, peak)
    else:
        errors = np.where(actual == expected, 0.0, math.inf)
    worst = np.unravel_index(np.argmax(errors), errors.shape)
    error = float(errors[worst])
    if error <= tolerance:
        return Verdict(error)
    problem = f"output {name!r} is {actual[worst]!s} at {format_shape([*map(int, worst[1:])])}"
    problem += f" of sample {worst[0] + 1}, and should be {expected[worst]!s}"
    return Verdict(error, problem + (f" (error {error:.2g}, bound {tolerance:.2g})" if math.isfinite(error) else ""))


def relative_errors(actual: Array, expected: Array, tolerance: float, peak: float = 0.0) -> Array:
    """Each element's error, on the scale of its channel. `peak` is the output's largest value in other samples."""
    wide = np.promote_types(expected.dtype, np.float32)
    actual, expected = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
    finite = np.isfinite(expected)
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / _scales(np.where(finite, np.abs(expected), 0), tolerance, peak)
    errors[np.isnan(errors)] = math.inf
    errors[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
    return np.asarray(errors)


def _scales(magnitudes: Array, tolerance: float, peak: float) -> Array:
    """The size of each element's channel, so that small scores beside large coordinates are still seen.

    Nothing says which axis holds the channels, so every axis is tried, and the smallest scale stands.
    """
    largest = max(peak, float(magnitudes.max()))
    scales = np.full([1] * magnitudes.ndim, largest or 1.0, magnitudes.dtype)
    # Cancellation, and engines' approximate sigmoids, leave an error that does not shrink with the result.
    floor = _ROUNDING * max(largest, 1.0) / tolerance
    for axis in range(1, magnitudes.ndim):
        others = tuple(other for other in range(magnitudes.ndim) if other != axis)
        seen = np.count_nonzero(magnitudes, axis=others, keepdims=True)
        # A few values may all be small by chance, so the fewer there are, the more room their channel gets.
        channel = magnitudes.max(axis=others, keepdims=True) * (1 + 32 / np.maximum(seen, 1)) + floor
        scales = np.minimum(
            scales, np.where(seen >= _FEWEST_VALUES_FOR_A_SCALE, channel, math.inf).astype(scales.dtype)
        )
    return scales
