"""Winograd's convolution for 3×3 filters, which trades most multiplications for additions and larger weights.

Each square patch of the image is transformed into as many points. Each point is then a matrix product over the
channels, and a patch's points are transformed back into a smaller square of results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import polynomial

from accelc.runtime.tensors import Array

from .ops import Convolution
from .shapes import Dims, ceil_div
from .tir import Expr, Writer

# Pairs of opposite points share their sums and differences; points near 1 in size keep rounding errors small.
_POINTS = {
    2: (0, 1, -1),
    3: (0, 1, -1, 0.5),
    4: (0, 0.625, -0.625, 1.5, -1.5),
    5: (0, 1, -1, 0.5, -0.5, 2),
    6: (0, 1, -1, 0.5, -0.5, 2, -2),
}


def patch_grid(op: Convolution, side: int) -> Dims:
    """The images, and the patches down and across each."""
    return op.window.image[0], *(ceil_div(places, side) for places in op.window.places)


@dataclass(frozen=True)
class Transforms:
    """The three matrices of F(m, 3), from Toom-Cook interpolation.

    The correlation of a signal d with a filter g is `results @ ((filters @ g) * (inputs @ d))`.
    """

    inputs: Array
    filters: Array
    results: Array


@cache
def transforms(side: int) -> Transforms:
    """The point at infinity comes last."""
    points = np.array(_POINTS[side], np.float64)
    others = [np.delete(points, position) for position in range(len(points))]
    inputs = [*(np.append(polynomial.polyfromroots(roots), 0) for roots in others), polynomial.polyfromroots(points)]
    scales = np.array([np.prod(point - roots) for point, roots in zip(points, others, strict=True)])
    filters = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], [0, 0, 1]])
    results = np.vstack([np.vander(points, side, increasing=True), np.eye(side)[-1]]).T
    return Transforms(np.array(inputs), filters, results)


def transform_inputs(code: Writer, side: int, values: Sequence[Expr]) -> list[Expr]:
    """Where all points come in opposite pairs, a pair's rows are the sum and difference of the same two halves."""
    matrix = transforms(side).inputs
    results = [dot(row, values) for row in matrix]
    for first, second in _opposites(side) if side % 2 == 0 else ():
        even, odd = (code.let(dot(matrix[first, start::2], values[start::2])) for start in (0, 1))
        results[first], results[second] = even + odd, even - odd
    return results


def transform_results(code: Writer, side: int, values: Sequence[Expr]) -> list[Expr]:
    """Even rows need only the sum of two opposite points' values, and odd rows their difference."""
    matrix = transforms(side).results.copy()
    even, odd = list(values), list(values)
    for first, second in _opposites(side):
        even[first], odd[first] = code.let(values[first] + values[second]), code.let(values[first] - values[second])
        matrix[:, second] = 0
    return [dot(row, odd if number % 2 else even) for number, row in enumerate(matrix)]


def _opposites(side: int) -> list[tuple[int, int]]:
    points = _POINTS[side]
    return [(points.index(point), points.index(-point)) for point in points if point > 0 and -point in points]


def dot(weights: Array, values: Sequence[Expr]) -> Expr:
    """Starts from a weight of 1 where there is one, so that each further term is a single instruction."""
    terms = sorted(((float(w), value) for w, value in zip(weights, values, strict=True) if w), key=lambda t: t[0] != 1)
    total = terms[0][1] * terms[0][0]
    for weight, value in terms[1:]:
        total = total - value if weight == -1 else value * weight + total
    return total
