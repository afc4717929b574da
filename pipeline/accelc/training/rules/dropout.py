"""Dropout, stochastic depth and added noise, on the numbers of `accelc.training.noise`."""

import math

from accelc.runtime.training.recipe import SEED, SEED_LENGTH, SEED_MODULUS
from accelc.training.algebra import above, matmul, swapped
from accelc.training.noise import key_tables
from accelc.training.rules.base import OperatorCall, StepContext, definition_of
from accelc.training.symbols import Dims, Tensor, constant, elementwise, reshape


@definition_of("Dropout")
def _dropout(call: OperatorCall) -> Tensor:
    kept: float = 1 - call.known(1, 0.5) if call.known(2, False) else 1
    if kept in (0, 1):
        return call[0] * kept
    return call[0] * (above(kept, _uniform(call.context, call[0].shape)) / kept)


@definition_of("Bernoulli")
def _bernoulli(call: OperatorCall) -> Tensor:
    return above(call[0], _uniform(call.context, call[0].shape))


@definition_of("RandomUniform", "RandomUniformLike")
def _random_uniform(call: OperatorCall) -> Tensor:
    low, high = call.get("low", 0.0), call.get("high", 1.0)
    drawn: Tensor = _uniform(call.context, call.unchanged().shape) * (high - low)
    return drawn + low if low else drawn


@definition_of("RandomNormal", "RandomNormalLike")
def _random_normal(call: OperatorCall) -> Tensor:
    """By the Box-Muller transform."""
    shape, scale, mean = call.unchanged().shape, float(call.get("scale", 1.0)), float(call.get("mean", 0.0))
    radius = elementwise("Sqrt", elementwise("Log", 1 - _uniform(call.context, shape)) * -2)
    return radius * elementwise("Cos", _uniform(call.context, shape) * math.tau) * scale + mean


def _uniform(context: StepContext, shape: Dims) -> Tensor:
    seed = reshape(Tensor((SEED_LENGTH,), name=SEED), (-1, 1))
    rows, columns = (
        reshape(_fraction(matmul(constant(table.reshape(-1, SEED_LENGTH) / SEED_MODULUS), seed)), (-1, SEED_LENGTH))
        for table in key_tables(len(context.draws), shape)
    )
    context.draws.append(shape)
    return reshape(_fraction(matmul(rows * SEED_MODULUS, swapped(columns))), shape)


def _fraction(x: Tensor) -> Tensor:
    return x - elementwise("Floor", x)
