"""Which engine won must not change what an application sees. Every route is held to this, on one graph."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from accelc.runtime.errors import InputError, OutOfRangeError
from accelc.support.files import copy_files
from conformance import in_worker
from conformance.models import Case, ints, on_cpu

CASE = Case.parse(
    """(float[1, 2, 4, 4] x, int64[2] ids, int64[50, 1] picks, int64[1, 2] pairs, int64[50, 1] places, int64[1, 1] rows,
        int64[2] steps, float[2] amounts, int64[2] counts)
    => (scores, signs, embedded, picked, paired, placed, rowed, stepped, binned, squares, remainders) {
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        active = Relu(pooled)
        scores = Softmax(active)
        signs = Sign(x)
        column = Unsqueeze(ids, one)
        embedded = Gather(table, column)
        picked = GatherElements<axis = 1>(table, picks)
        paired = GatherND(table, pairs)
        placed = ScatterElements<axis = 1>(table, places, news)
        rowed = ScatterND(table, rows, row)
        later = Add(steps, one)
        stepped = Gather(table, later)
        size = Abs(amounts)
        bins = Cast<to = 7>(size)
        binned = Gather(table, bins)
        squares = Mul(counts, counts)
        remainders = Mod(squares, seven)
    }""",
    table=(50, 8), news=(50, 1), row=(1, 8), one=ints(1), seven=ints(7),
)  # fmt: skip
ORDINARY = CASE.feeds()
STRAYS = [
    ("Gather", {"ids": ints(3, 9999)}),
    ("Gather", {"ids": ints(-51, 3)}),
    ("GatherElements", {"picks": np.full((50, 1), 8)}),
    ("Gather(ND)?", {"pairs": ints([3, 8])}),  # which some engines get as a Gather
    ("Gather(ND)?", {"pairs": ints([-(10**9), 0])}),
    ("ScatterElements", {"places": np.full((50, 1), 10**9)}),
    ("ScatterND", {"rows": ints([50])}),
    ("Gather", {"steps": ints(0, 49)}),
    ("Gather", {"amounts": np.array([1, 1e9], np.float32)}),
]


@pytest.fixture(scope="module")
def built(any_rig):
    return any_rig.build(CASE)


@pytest.fixture(scope="module")
def runner(any_rig, built):
    with any_rig.start(*built) as loaded:
        yield loaded


def test_an_index_out_of_range_is_an_error_that_names_its_operator(runner):
    for operator, changed in STRAYS:
        with pytest.raises(OutOfRangeError, match=f"^{operator} was given"):
            runner.run(ORDINARY | changed)
    CASE.assert_right(runner.run(ORDINARY), ORDINARY)


def test_indices_at_the_ends_of_their_range_are_taken(runner):
    ends = {"ids": np.array([-50, 49], np.longlong), "picks": np.full((50, 1), -8), "pairs": ints([49, -8])}
    feeds = ORDINARY | ends | {"places": np.full((50, 1), -1), "rows": ints([-50]), "steps": ints(-51, 48)}
    CASE.assert_right(runner.run(feeds), feeds)


@pytest.mark.parametrize("count", [5001, 2**20 + 1, 2**31 + 1], ids=["25 bits", "41 bits", "63 bits"])
def test_large_integers_are_exact_or_an_error(runner, count):
    feeds = ORDINARY | {"counts": ints(3, count)}
    try:
        outputs = runner.run(feeds)
    except InputError as error:
        outputs = error.message
    if isinstance(outputs, str):
        assert "bits, which" in outputs
    else:
        assert (outputs["squares"].tolist(), outputs["remainders"].tolist()) == ([9, count**2], [2, count**2 % 7])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_and_infinity_reach_the_outputs_that_see_them_and_no_others(runner, value):
    expected = on_cpu(CASE.proto, ORDINARY)
    expected["scores"][0, 1, 0], expected["signs"][0, 1, 0, 0] = np.nan, np.sign(value)
    x = ORDINARY["x"].copy()
    x[0, 1, 0, 0] = value
    for name, array in runner.run(ORDINARY | {"x": x}).items():
        np.testing.assert_allclose(array, expected[name], 1e-4, 1e-4, err_msg=name)


def test_each_of_several_threads_gets_its_own_result_or_error(runner):
    all_feeds = [CASE.feeds(seed) | (STRAYS[seed][1] if seed % 2 else {}) for seed in range(len(STRAYS))]
    results = runner.loaded.call(in_worker.call_in_threads, all_feeds)
    assert [type(result) for result in results[1::2]] == [OutOfRangeError] * 4
    for outputs, feeds in zip(results[::2], all_feeds[::2], strict=True):
        CASE.assert_right(outputs, feeds)


@pytest.fixture
def scenario(any_rig, built, tmp_path):
    if sys.platform != "linux" or any_rig.route.interpreter.command:
        pytest.skip("This is for an engine in this Python, on Linux.")
    copy_files(built[1], tmp_path)
    (tmp_path / "call.pickle").write_bytes(pickle.dumps((built[0], ORDINARY, on_cpu(CASE.proto, ORDINARY))))

    def run(name, *launcher):
        command = [*launcher, sys.executable, Path(__file__).with_name("in_process.py"), name, tmp_path]
        done = subprocess.run(command, capture_output=True, text=True, timeout=40, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run


def test_the_child_of_a_fork_runs_loads_closes_and_ends_and_its_parent_goes_on(any_rig, scenario):
    in_child = "right" if any_rig.route.target == "cpu" else "refused"
    assert scenario("fork") == ["right", in_child, in_child, "0", in_child, "0", in_child, "0", "right"]


def test_openvinos_threads_have_ended_by_the_time_of_a_fork(any_rig, scenario):
    if any_rig.route.provider == "openvino":
        assert scenario("threads_at_forks", "env", "OPENBLAS_NUM_THREADS=1") == [
            "right",
            "2",
        ]  # this one, and the caller's
    else:
        pytest.skip("Other engines make their threads anew in the child.")


def test_no_thread_leaves_the_processors_that_it_is_allowed(any_rig, scenario):
    if any_rig.route.target != "cpu":
        pytest.skip("A GPU's driver places its own threads.")
    first = str(min(os.sched_getaffinity(0)))
    assert scenario("affinity", "taskset", "-c", first) == ["right", first]
