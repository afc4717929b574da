"""Arithmetic on open sizes means what it would on numbers, however it is simplified."""

import operator
import random

import pytest

from accelc.engines.tvm.sizes import FormulaWriter, OpenAxis, OpenSizeError, bounds, larger, smaller
from accelc.runtime.tensors import AxisRange

AXES = [OpenAxis("a", AxisRange(1, 9), 3), OpenAxis("b", AxisRange(4, 40), 16), OpenAxis("c", AxisRange(), 7)]
OPERATIONS = [(each, each) for each in (operator.add, operator.sub, operator.mul)] + [(smaller, min), (larger, max)]


def formula(draw, depth, positive=False):
    """A size, and the function of the axes that it should be."""
    if depth == 0 or draw.random() < 0.15:
        number, axis = draw.randint(1, 12), draw.choice(AXES)
        return draw.choice([(number, lambda _: number), (axis.size, operator.itemgetter(axis.name))])
    dividing = not positive and draw.random() < 0.4
    choices = [(each, each) for each in (operator.floordiv, operator.mod)] if dividing else OPERATIONS
    symbolic, plain = draw.choice([pair for pair in choices if not positive or pair[0] is not operator.sub])
    (left, first), (right, second) = formula(draw, depth - 1, positive), formula(draw, depth - 1, positive or dividing)
    return symbolic(left, right), lambda sizes: plain(first(sizes), second(sizes))


def test_stored_formulas_give_what_plain_arithmetic_gives_and_stay_within_their_bounds():
    draw = random.Random(0)
    for _ in range(600):
        size, plain = formula(draw, 3)
        writer = FormulaWriter(AXES)
        number, (low, high) = writer(size), bounds(size)
        for _ in range(8):
            sizes = {"a": draw.randint(1, 9), "b": draw.randint(4, 40), "c": draw.randint(1, 1000)}
            assert low <= writer.formulas().for_sizes(sizes)(number) == plain(sizes) <= high, (size, sizes)


def test_sizes_that_are_equal_by_their_making_compare_equal():
    a, b, _ = (axis.size for axis in AXES)
    assert a * b * 12 // (3 * a) == 4 * b
    assert ((b + 1) // 2 + 1) // 2 == (b + 3) // 4
    assert a * 64 % 16 == 0


def test_a_question_whose_answer_varies_is_an_error():
    a, b, _ = (axis.size for axis in AXES)
    assert a < 10 <= b + 6
    with pytest.raises(OpenSizeError):
        _ = a < b
