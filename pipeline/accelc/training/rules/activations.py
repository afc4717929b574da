"""Activation functions. In these rules `y` is the result, and `g` its gradient."""

import math

from accelc.training.algebra import above, reduce, total
from accelc.training.rules.base import GRADIENTS, OperatorCall, Shares, definition_of, gradient_of
from accelc.training.symbols import Operand, Tensor, apply, elementwise, first, with_gradient

GRADIENTS.update(
    Relu=lambda y, g: [g * above(y, 0)],
    Sigmoid=lambda y, g: [g * y * (1 - y)],
    Tanh=lambda y, g: [g * (1 - y * y)],
    HardSigmoid=lambda y, g: [g * above(y, 0) * above(1, y) * y.attributes.get("alpha", 0.2)],
)


def _slope(x: Tensor, below_zero: Operand) -> Tensor:
    return above(x, 0) * (1 - below_zero) + below_zero


@gradient_of("LeakyRelu")
def _(y: Tensor, g: Tensor) -> Shares:
    return [g * _slope(first(y), y.attributes.get("alpha", 0.01))]


@definition_of("PRelu")
def _prelu(call: OperatorCall) -> Tensor:
    x, slope = call[0], call[1]
    negative = x - elementwise("Relu", x)
    return x + negative * (slope - 1)


@gradient_of("Elu")
def _(y: Tensor, g: Tensor) -> Shares:
    return [g * _slope(first(y), y + y.attributes.get("alpha", 1.0))]


@definition_of("Selu")
def _selu(call: OperatorCall) -> Tensor:
    return elementwise("Elu", call[0], alpha=call.get("alpha", 1.6732632)) * float(call.get("gamma", 1.050701))


@definition_of("Celu")
def _celu(call: OperatorCall) -> Tensor:
    alpha: float = call.get("alpha", 1.0)
    return elementwise("Elu", call[0] / alpha) * alpha


@definition_of("Clip")
def _clip(call: OperatorCall) -> Tensor:
    """At a bound itself there is no slope, as in PyTorch."""
    x, low, high = call[0], call.optional(1), call.optional(2)

    def backward(g: Tensor) -> Shares:
        return [g * (above(x, low) if low else 1) * (above(high, x) if high else 1)]

    return with_gradient(call.unchanged(), [x], backward)


@definition_of("Gelu")
def _gelu(call: OperatorCall) -> Tensor:
    x = call[0]
    if call.get("approximate") == "tanh":
        return x * elementwise("Sigmoid", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    below = elementwise("Erf", x / math.sqrt(2)) * 0.5 + 0.5
    density = elementwise("Exp", x * x * -0.5) / math.sqrt(2 * math.pi)
    return with_gradient(x * below, [x], lambda g: [g * (below + x * density)])


def softplus(x: Tensor) -> Tensor:
    y = elementwise("Relu", x) + elementwise("Log", elementwise("Exp", -elementwise("Abs", x)) + 1)
    return with_gradient(y, [x], lambda g: [g * elementwise("Sigmoid", x)])


@definition_of("Softplus")
def _softplus(call: OperatorCall) -> Tensor:
    return softplus(call[0])


@definition_of("Mish")
def _mish(call: OperatorCall) -> Tensor:
    return call[0] * elementwise("Tanh", softplus(call[0]))


@definition_of("Softsign")
def _softsign(call: OperatorCall) -> Tensor:
    return call[0] / (elementwise("Abs", call[0]) + 1)


@definition_of("HardSwish")
def _hard_swish(call: OperatorCall) -> Tensor:
    return call[0] * elementwise("HardSigmoid", call[0], alpha=1 / 6, beta=0.5)


@gradient_of("Softmax")
def _(y: Tensor, g: Tensor) -> Shares:
    return [y * (g - total(g * y, [y.attributes.get("axis", -1)]))]


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - reduce("ReduceMax", x, [axis])
    y = shifted - elementwise("Log", total(elementwise("Exp", shifted), [axis]))
    return with_gradient(y, [x], lambda g: [g - apply("Softmax", x, axis=axis) * total(g, [axis])])


@definition_of("LogSoftmax")
def _log_softmax(call: OperatorCall) -> Tensor:
    return log_softmax(call[0], call.axis(-1))
