"""Sums, means and extremes. One that runs over the batch leaves out the rows that fill up a short batch."""

import math
from collections.abc import Sequence

from accelc.training.algebra import equal, expand, reduce, total
from accelc.training.rules.base import Call, Scene, Shares, definition_of, gradient_of
from accelc.training.symbols import Tensor, apply, detached, elementwise, first, operands, reshape


def real_total(tensor: Tensor, axes: Sequence[int], rows: Tensor | None) -> Tensor:
    if rows is None or 0 not in axes:
        return total(tensor, axes)
    return total(total(tensor, [axis for axis in axes if axis]) * rows, [0])


def real_count(tensor: Tensor, axes: Sequence[int], rows: Tensor | None) -> Tensor | int:
    """How many values each sum of `real_total` has."""
    if rows is None or 0 not in axes:
        return math.prod(tensor.shape[axis] for axis in axes)
    return reshape(total(rows, [0]), ()) * math.prod(tensor.shape[axis] for axis in axes if axis)


def real_mean(tensor: Tensor, axes: Sequence[int], rows: Tensor | None) -> Tensor:
    return real_total(tensor, axes, rows) / real_count(tensor, axes, rows)


@definition_of("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
@definition_of("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp")
def _reduction(call: Call) -> Tensor:
    x = call[0]
    every_axis = () if call.get("noop_with_empty_axes") else range(x.rank)
    axes = [axis % x.rank for axis in call.known(1) or every_axis]
    if x.dtype.kind != "f":
        return call.unchanged()
    return reshape(_reduced(call.operator, x, axes, call.scene), call.unchanged().shape)


def _reduced(operator: str, x: Tensor, axes: Sequence[int], scene: Scene) -> Tensor:
    rows = scene.real_rows(x)
    match operator:
        case "ReduceSum":
            return real_total(x, axes, rows)
        case "ReduceMean":
            return real_mean(x, axes, rows)
        case "ReduceL1":
            return real_total(elementwise("Abs", x), axes, rows)
        case "ReduceSumSquare":
            return real_total(x * x, axes, rows)
        case "ReduceL2":
            squares = real_total(x * x, axes, rows)
            is_zero = equal(squares, 0)  # where the root has no slope
            return elementwise("Sqrt", squares + is_zero) - is_zero
        case "ReduceLogSumExp":
            top = detached(reduce("ReduceMax", x, axes))
            return elementwise("Log", real_total(elementwise("Exp", x - top), axes, rows)) + top
        case _:
            return reduce(operator, x, axes)


@definition_of("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Tensor:
    operator = "ReduceMax" if call.operator == "GlobalMaxPool" else "ReduceMean"
    return _reduced(operator, call[0], range(2, call[0].rank), call.scene)


@gradient_of("ReduceSum")
def _(y: Tensor, g: Tensor) -> Shares:
    return [expand(g, first(y).shape)]


@gradient_of("ReduceMax", "ReduceMin")
def _(y: Tensor, g: Tensor) -> Shares:
    """Ties share the gradient, as in `torch.amax`."""
    winners = equal(first(y), y)
    return [winners * (g / total(winners, [axis for axis, size in enumerate(y.shape) if size == 1]))]


@gradient_of("CumSum")
def _(y: Tensor, g: Tensor) -> Shares:
    backwards = y.attributes | {"reverse": 1 - y.attributes.get("reverse", 0)}
    return [apply("CumSum", g, operands(y)[1], **backwards)]
