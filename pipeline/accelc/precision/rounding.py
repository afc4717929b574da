"""Rounds a matrix to blocks of a few bits, so that its products with typical inputs change as little as may be.

Each weight's error is made up for by those that are rounded after it, as in GPTQ (Frantar and others, 2022).
"""

import threading

import numpy as np

from accelc.graph.blocks import BLOCK, BlockWeights
from accelc.runtime.tensors import Array

_REACHES = {8: (127.0,), 4: (-7.5, -8.0, -8.4, -8.8, -9.3, 7.0, 7.4)}
"""The steps on which a block's largest weight may fall. Beyond the last step, it is cut off for the others' sake."""
_DAMPING = 0.02
_TERMS_AT_A_TIME = 64
_WEIGHTS_AT_A_TIME = 1 << 16
"""So many stay in the cache while each scale is tried."""
_FACTORING = threading.Lock()
"""That holds a wide layer's moments six times over, and uses all cores by itself."""


class Rounder:
    """For the matrices that multiply one input."""

    def __init__(self, moments: Array | None = None, rows: int = 0) -> None:
        """`moments` is the sum of the outer products of so many `rows` of it. Without them, no error is made up for."""
        self._importance = self._order = self._carry = None
        if moments is None or not np.isfinite(moments).all() or not np.median(powers := moments.diagonal()):
            return
        # The fewer the rows, the more of what seems to go together does so only by chance.
        damping = (_DAMPING + len(powers) / rows / 4) * (powers + np.median(powers)) / 2
        self._importance = np.sqrt(powers + damping).reshape(-1, BLOCK)
        self._order = np.argsort(-powers)
        backwards = self._order[::-1]
        with _FACTORING:
            self._carry = _unit_factor(moments[np.ix_(backwards, backwards)].astype(np.float64), damping[backwards])

    def rounded(self, weights: Array, bits: int) -> BlockWeights:
        """`weights` has the axes (column, term)."""
        half, band = 1 << bits - 1, max(1, _WEIGHTS_AT_A_TIME // weights.shape[1])
        steps, scales = np.empty(weights.shape, np.uint8), np.empty((len(weights), weights.shape[1] // BLOCK), "f")
        for rows in (slice(start, start + band) for start in range(0, len(weights), band)):
            blocks = np.ascontiguousarray(weights[rows]).reshape(-1, scales.shape[1], BLOCK)
            scales[rows] = self._scales(blocks, bits)
            steps[rows] = _steps(blocks, scales[rows, :, None], half).reshape(len(blocks), -1) + half
        if self._order is not None:
            steps[:, self._order] = self._compensated(weights.T[self._order], scales.T.copy(), half).T
        packed = steps if bits == 8 else steps[:, ::2] | steps[:, 1::2] << 4
        return BlockWeights(packed.reshape(*scales.shape, -1), scales.astype(np.float16), bits)

    def _scales(self, blocks: Array, bits: int) -> Array:
        low, high = blocks.min(axis=2), blocks.max(axis=2)
        largest = np.where(-low > high, low, high)
        tried = np.array([_storable(largest / reach) for reach in _REACHES[bits]])
        if len(tried) == 1:
            return np.asarray(tried[0])
        costs = []
        for scales in tried[..., None]:
            errors = _steps(blocks, scales, 1 << bits - 1) * scales - blocks
            errors *= 1 if self._importance is None else self._importance
            costs.append(np.einsum("cbt,cbt->cb", errors, errors))
        return np.asarray(np.take_along_axis(tried, np.argmin(costs, axis=0)[None], axis=0)[0])

    def _compensated(self, terms: Array, scales: Array, half: int) -> Array:
        """`terms` has a row for each, in the order in which they are rounded, and is left holding their errors."""
        assert self._order is not None
        assert self._carry is not None
        steps = np.empty(terms.shape, np.uint8)
        for start in range(0, len(terms), _TERMS_AT_A_TIME):
            band = slice(start, start + _TERMS_AT_A_TIME)
            for term, aim in enumerate(terms[band] + self._carry[band, :start] @ terms[:start], start):
                scale = scales[self._order[term] // BLOCK]
                chosen = _steps(aim + self._carry[term, start:term] @ terms[start:term], scale, half)
                steps[term], terms[term] = chosen + half, terms[term] - chosen * scale
        return steps


def _unit_factor(moments: Array, damping: Array) -> Array:
    moments[np.diag_indices_from(moments)] += damping
    factor = np.linalg.cholesky(moments)[::-1, ::-1]
    factor /= factor.diagonal().copy()
    return np.ascontiguousarray(factor.T, np.float32)


def _steps(weights: Array, scales: Array, half: int) -> Array:
    return np.asarray(np.rint(weights / scales).clip(-half, half - 1))


def _storable(scales: Array) -> Array:
    """The next larger that fp16 holds, and the upper half of an fp32 too. Kernels then need only a shift to read it."""
    halves = (np.abs(scales) + 2.0**-24).astype(np.float16).view(np.uint16)
    return np.copysign(((halves + 7) & 0xFFF8).view(np.float16).astype(np.float32), scales)
