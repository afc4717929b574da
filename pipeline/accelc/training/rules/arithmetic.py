"""Elementwise arithmetic. In these rules `y` is the result, and `g` its gradient."""

import math
from functools import partial, reduce

from accelc.training.algebra import above, as_float, equal
from accelc.training.rules.base import GRADIENTS, OperatorCall, Shares, definition_of, gradient_of
from accelc.training.symbols import Tensor, detached, element_type, elementwise, first, operands

GRADIENTS.update(
    Add=lambda y, g: [g, g],
    Sub=lambda y, g: [g, -g],
    Mul=lambda y, g: [g * factor for factor in reversed(operands(y))],
    Div=lambda y, g: [share := g / operands(y)[1], -(share * y)],
    Neg=lambda y, g: [-g],
    Abs=lambda y, g: [g * (above(first(y), 0) - above(0, first(y)))],
    Reciprocal=lambda y, g: [-(g * y * y)],
    Sqrt=lambda y, g: [g / (y * 2)],
    Exp=lambda y, g: [g * y],
    Log=lambda y, g: [g / first(y)],
    Sin=lambda y, g: [g * elementwise("Cos", first(y))],
    Cos=lambda y, g: [-(g * elementwise("Sin", first(y)))],
    Erf=lambda y, g: [g * elementwise("Exp", -(first(y) * first(y))) * (2 / math.sqrt(math.pi))],
    Cast=lambda y, g: [elementwise("Cast", g, to=element_type(first(y)))],
)


@definition_of("Floor", "Ceil", "Round", "Sign")
def _steps(call: OperatorCall) -> Tensor:
    return detached(call.unchanged())


@definition_of("Cast")
def _cast(call: OperatorCall) -> Tensor:
    return call[0] if call.get("to") == element_type(call[0]) else call.unchanged()


@definition_of("Mod")
def _remainder(call: OperatorCall) -> Tensor:
    if call[0].dtype.kind != "f":
        return call.unchanged()
    quotient = call[0] / call[1]
    whole = elementwise("Floor", elementwise("Abs", quotient)) * (1 - above(0, quotient) * 2)
    return call[0] - detached(whole) * call[1]


@definition_of("Pow")
def _power(call: OperatorCall) -> Tensor:
    """GPUs raise to a power through a logarithm, which a negative base does not have."""
    base, exponent = call[0], call[1].value
    if exponent is not None and exponent.size == 1 and exponent.ndim <= base.rank and exponent.item() in (1, 2, 3, 4):
        return reduce(Tensor.__mul__, [base] * int(exponent.item()))
    return call.unchanged()


@gradient_of("Pow")
def _(y: Tensor, g: Tensor) -> Shares:
    base, exponent = operands(y)
    exponent = exponent if exponent.dtype == base.dtype else as_float(exponent)
    return [g * exponent * elementwise("Pow", base, exponent - 1), g * y * elementwise("Log", base + equal(base, 0))]


@definition_of("Sum", "Mean", "Min", "Max")
def _of_several(call: OperatorCall) -> Tensor:
    pairwise = partial(elementwise, call.operator if call.operator in ("Min", "Max") else "Add")
    result: Tensor = reduce(pairwise, [call[index] for index in range(len(call.inputs))])
    return result / len(call.inputs) if call.operator == "Mean" else result


@gradient_of("Min", "Max")
def _(y: Tensor, g: Tensor) -> Shares:
    left, right = (equal(operand, y) for operand in operands(y))
    shared = g / (left + right)
    return [shared * left, shared * right]


@gradient_of("Where")
def _(y: Tensor, g: Tensor) -> Shares:
    return [None, elementwise("Where", first(y), g, 0), elementwise("Where", first(y), 0, g)]
