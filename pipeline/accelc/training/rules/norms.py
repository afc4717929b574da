"""Normalisation over the batch, a layer, a group or an instance."""

from collections.abc import Sequence

from accelc.training.algebra import along, mean, total
from accelc.training.rules.base import OperatorCall, Shares, definition_of
from accelc.training.rules.reductions import real_count, real_total
from accelc.training.symbols import Tensor, elementwise, reshape, with_gradient


@definition_of("BatchNormalization")
def _batch_norm(call: OperatorCall) -> Tensor:
    x, epsilon = call[0], call.get("epsilon", 1e-5)
    scale, shift, old_mean, old_variance = (along(call[index], 1, x.rank) for index in range(1, 5))
    if (momentum := call.context.momenta.get(call[3].name or "")) is None:
        return (x - old_mean) * (scale * _inverse_root(old_variance + epsilon)) + shift
    axes, rows = [0, *range(2, x.rank)], call.context.real_rows(x)
    count = real_count(x, axes, rows)
    centre = real_total(x, axes, rows) / count
    centred = x - centre
    squares = real_total(centred * centred, axes, rows)
    inverse = _inverse_root(squares / count + epsilon)
    gain = scale * inverse
    if call.context.unbiased and call.context.rows and x.size == x.shape[1] * call.context.rows.size:
        call.context.fewest_rows = 2  # one value has no variance
    _remember(call, 3, centre, momentum)
    _remember(call, 4, squares / (count - 1 if call.context.unbiased else count), momentum)

    def backward(g: Tensor) -> Shares:
        of_shift, of_scale = total(g, axes), total(g * centred, axes) * inverse
        weight = (gain * rows if rows else gain) / count
        return [g * gain - (centred * (weight * of_scale * inverse) + weight * of_shift), of_scale, of_shift]

    return with_gradient(centred * gain + shift, [x, scale, shift], backward)


def _remember(call: OperatorCall, index: int, seen: Tensor, momentum: float) -> None:
    """A layer that is called twice in a step updates its statistics twice."""
    updates = call.context.statistics.setdefault(str(call[index].name), [])
    old = updates[-1] if updates else call[index]
    updates.append(old * (1 - momentum) + reshape(seen, old.shape) * momentum)


@definition_of("LayerNormalization")
def _layer_norm(call: OperatorCall) -> Tensor:
    y = _standardised(call[0], range(call.axis(-1), call[0].rank), call.get("epsilon", 1e-5)) * call[1]
    return y + call[2] if call.optional(2) else y


@definition_of("InstanceNormalization")
def _instance_norm(call: OperatorCall) -> Tensor:
    """Group norm is exported as this too, between two reshapes."""
    x = call[0]
    y = _standardised(x, range(2, x.rank), call.get("epsilon", 1e-5))
    return y * along(call[1], 1, x.rank) + along(call[2], 1, x.rank)


def _standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    centred = x - mean(x, axes)
    inverse = _inverse_root(mean(centred * centred, axes) + epsilon)
    y = centred * inverse
    return with_gradient(y, [x], lambda g: [(g - mean(g, axes) - y * mean(g * y, axes)) * inverse])


def _inverse_root(x: Tensor) -> Tensor:
    return elementwise("Reciprocal", elementwise("Sqrt", x))
