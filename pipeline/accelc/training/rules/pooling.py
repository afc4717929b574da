"""Pooling, as a reduction over patches: WebGPU has neither MaxPool's indices nor MaxUnpool."""

from dataclasses import replace
from functools import reduce as fold

import numpy as np

from accelc.training.algebra import along, equal, reduce, take, total
from accelc.training.rules.base import Call, definition_of
from accelc.training.rules.windows import Window, batch_first, batch_last
from accelc.training.symbols import Tensor, constant, with_gradient

_LOWEST = float(np.finfo(np.float32).min)


@definition_of("MaxPool")
def _max_pool(call: Call) -> Tensor:
    window = _window(call)
    patches = take(batch_last(call[0]), 1, window.table, padding=_LOWEST)
    top = reduce("ReduceMax", patches, [1])
    # Among equals the first gets the whole gradient, as in PyTorch.
    claims = equal(patches, top) * along(constant(np.arange(len(window.table), 0, -1)), 1, 4)
    y = with_gradient(top, [patches], lambda g: [equal(claims, reduce("ReduceMax", claims, [1])) * g])
    return batch_first(y, window.small, call[0].shape[0])


@definition_of("AveragePool")
def _average_pool(call: Call) -> Tensor:
    window = _window(call)
    counts = []
    for axis, (at, size) in enumerate(zip(window.coordinates, window.large, strict=True)):
        start, stop = 0, size
        if call.get("count_include_pad"):  # though not what only `ceil_mode` adds
            after = call.get("pads", [0] * 2 * len(window.large))[len(window.large) + axis]
            start, stop = at.min(), at.max() + 1 if call.get("auto_pad", "").startswith("SAME") else size + after
        counts.append(((at >= start) & (at < stop)).sum(axis=0))
    shares = along(constant(1 / fold(np.multiply.outer, counts)), 2, 4)
    y = total(take(batch_last(call[0]), 1, window.table), [1]) * shares
    return batch_first(y, window.small, call[0].shape[0])


def _window(call: Call) -> Window:
    window = Window.of(call, call[0].shape[2:], call.unchanged().shape[2:], tuple(call.get("kernel_shape")))
    # Under `ceil_mode` engines drop a stop that starts in the padding, though this opset's shape inference counts it.
    stops = [int((at[0] < size).sum()) for at, size in zip(window.coordinates, window.large, strict=True)]
    return replace(window, small=tuple(stops))
