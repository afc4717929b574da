"""A slice of ONNX's node tests. benchmarks/tvm_node_tests.py runs them all."""

import random
from copy import copy
from dataclasses import replace

import pytest

from onnx_node_tests import REFUSED, RIGHT, WRONG, node_tests

pytestmark = pytest.mark.xdist_group("node tests")  # each process takes seconds to make them


def named(name):
    return next(test for test in node_tests() if test.name == name)


def test_a_seeded_slice_is_right_or_refused_by_name(workshop):
    outcomes = {test.name: test.outcome(workshop) for test in random.Random(0).sample(node_tests(), 60)}
    assert not {name: detail for name, (outcome, detail) in outcomes.items() if outcome == WRONG}
    assert sum(outcome == RIGHT for outcome, _ in outcomes.values()) >= 40


def test_a_result_that_differs_counts_as_wrong(workshop):
    test = named("relu")
    case = copy(test.case)
    case.data_sets = [(given, [-array for array in expected]) for given, expected in case.data_sets]
    assert (test.outcome(workshop)[0], replace(test, case=case).outcome(workshop)[0]) == (RIGHT, WRONG)


@pytest.mark.parametrize(("name", "operator"), [("nonzero_example", "NonZero"), ("if", "If"), ("div_int8", "Div")])
def test_a_refusal_names_its_operator(workshop, name, operator):
    outcome, message = named(name).outcome(workshop)
    assert outcome == REFUSED
    assert operator in message
