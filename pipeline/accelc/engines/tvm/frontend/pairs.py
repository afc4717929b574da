"""Has large products of floats take most of their terms in pairs, by Winograd's identity for inner products:

    a·w + b·x = (a + x)·(b + w) - a·b - w·x

The last two terms belong to a row or a column alone, so two additions take the place of a multiplication. That gains
where the adders would otherwise be idle. The sums are accurate only if their parts are of a size, so the weights are
balanced here, and each row of the left factor is when it comes.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from accelc.runtime.tensors import Array

from ..ops import Convolution, MatrixProduct, Pairs
from ..sizes import is_open
from .network import Launch, LoweredNetwork
from .views import View

_FEWEST_ROWS, _SHORTEST_SIDE, _FEWEST_WEIGHTS = 32, 64, 2**14
"""With fewer, the product waits for its weights, its epilogue or the balancing, and not for the multipliers."""
_NEGLIGIBLE = 1e-30
_NEXT_TO_ZERO = 2.0**-10
"""Of the usual size of a weight."""
_SHARE_OF_ZEROS = 1 / 16
"""With more in a column, as after pruning or in a bank of filters, few rows would be fit for pairs."""


def pair_products(network: LoweredNetwork) -> None:
    balanced = cache(_balanced)  # bands and slices share their weights
    replaced = dict[Launch, Launch | None]()
    for launch in network.launches:
        op = launch.op
        if isinstance(op, MatrixProduct | Convolution) and _gains(op) and (found := balanced(launch.weights)):
            pairs, table = found
            replaced[launch] = replace(launch, op=replace(op, arithmetic=pairs), tensors=(*launch.tensors, table))
    network.substitute(replaced)


def _gains(op: MatrixProduct | Convolution) -> bool:
    if isinstance(op, Convolution):
        return not op.suits_winograd and _gains(op.as_product(op.window.strides))
    if op.right or op.arithmetic or op.batch.size != 1 or is_open(op.rows.size, op.depth.size, op.columns):
        return False
    is_in_vectors = op.depth.strides[-1] == 1 and op.depth.shape[-1] % Pairs.RUN == 0
    has_many_weights = (
        min(op.depth.size, op.columns) >= _SHORTEST_SIDE and op.depth.size * op.columns >= _FEWEST_WEIGHTS
    )
    return bool(is_in_vectors and has_many_weights and op.rows.size >= _FEWEST_ROWS)


def _balanced(weights: View) -> tuple[Pairs, View] | None:
    """With the operator's last tensor. None for weights that are sparse, or are not all finite."""
    matrix = np.ascontiguousarray(weights.array()).reshape(-1, weights.shape[-1])
    sizes = np.abs(matrix)
    if not np.isfinite(sizes.max()):
        return None
    of_terms = np.einsum("kn,n->k", sizes, _inverse(sizes.mean(axis=0))) / matrix.shape[1]
    sizes *= _inverse(of_terms)[:, None]
    of_columns = sizes.mean(axis=0)
    zeros = np.count_nonzero(of_terms > _NEGLIGIBLE) - np.count_nonzero(sizes > _NEXT_TO_ZERO * of_columns, axis=0)
    if (most_zeros := zeros.max(initial=0, where=of_columns > _NEGLIGIBLE)) > _SHARE_OF_ZEROS * len(matrix):
        return None
    # With mixed signs, the products within a row cancel even if it is all positive, and the sums stay small.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(matrix))
    pairs = Pairs(signs * _inverse(of_terms), _inverse(of_columns))
    np.multiply(matrix, pairs.term_factors[:, None], out=sizes)
    runs = np.multiply(sizes, pairs.column_factors, out=sizes).reshape(-1, Pairs.RUN, matrix.shape[1])
    own = sum(np.einsum("rn,rn->n", runs[:, first], runs[:, first + 1], dtype=float) for first in Pairs.FIRSTS)
    table = [signs * _restoring(of_terms), _restoring(of_columns), own, [most_zeros]]
    return pairs, View.of(np.concatenate(table, dtype=np.float32))


def _inverse(sizes: Array) -> Array:
    return np.asarray(1 / np.maximum(sizes, _NEGLIGIBLE), np.float32)


def _restoring(sizes: Array) -> Array:
    """Undoes `_inverse`. Weights that are all zero give an exact zero."""
    return np.asarray(np.maximum(sizes, _NEGLIGIBLE) * (sizes > 0))
