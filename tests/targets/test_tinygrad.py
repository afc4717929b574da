import warnings
from dataclasses import replace
from pathlib import Path

import pytest

from accelc.conformance.cases import DYNAMIC, Case
from accelc.runtime.devices import Device
from accelc.runtime.errors import AccelcWarning, EngineError, UnavailableError
from accelc.targets.registry import OPENCL
from accelc.workers.interpreter import THIS_PYTHON
from accelc.workers.runner import find_devices
from conformance import in_worker
from conformance.rig import Rig
from target_options import missing


@pytest.fixture(scope="module")
def backend():
    try:
        return replace(OPENCL.routes[0], device=find_devices("tinygrad", "opencl")[0], interpreter=THIS_PYTHON)
    except UnavailableError as error:
        missing(error.message)


def test_a_start_from_saved_kernels_uses_their_schedules_and_neither_searches_nor_compiles(backend, tmp_path):
    rig, feeds = Rig(backend, tmp_path), DYNAMIC.feeds(size=4)
    candidate = rig.candidate(DYNAMIC, beam_seconds=3600)
    with rig.load(DYNAMIC, candidate) as runner:
        outputs, searches, compiled = runner.loaded.call(in_worker.watch_tinygrad, feeds)
        caches = runner.save_caches(tmp_path)
    DYNAMIC.assert_right(outputs, feeds)
    assert searches > 0
    assert compiled > searches

    with rig.load(DYNAMIC, candidate, caches) as runner:
        outputs, searches, compiled = runner.loaded.call(in_worker.watch_tinygrad, feeds)
        assert runner.loaded.call(in_worker.kernels_left_unscheduled) == 0
    DYNAMIC.assert_right(outputs, feeds)
    assert (searches, compiled) == (0, 0)


def test_a_search_times_on_the_chosen_device(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("POCL_DEVICES", "pthread pthread")
    rig, case = Rig(replace(backend, device=Device("", 1)), tmp_path), Case.parse("(float[4] x) => (y) { y = Exp(x) }")
    with rig.load(case, rig.candidate(case, beam_seconds=0.5)) as runner:
        assert runner.loaded.call(in_worker.devices_timed_on, case.feeds()) == {"CL:1"}


@pytest.mark.parametrize(
    ("fails", "is_told"),
    [(range(1), True), (range(1, 1000), True), (range(1, 1000, 2), False)],
    ids=["the default schedule", "all that it tries", "some schedules"],
)
def test_a_search_says_why_it_cannot_time_a_kernel_but_not_why_some_schedules_lose(backend, tmp_path, fails, is_told):
    rig, case = Rig(backend, tmp_path), Case.parse("(float[4] x) => (y) { y = Exp(x) }")
    with (
        rig.load(case, rig.candidate(case, beam_seconds=3600)) as runner,
        warnings.catch_warnings(record=True, action="always", category=AccelcWarning) as caught,
    ):
        case.assert_right(runner.loaded.call(in_worker.search_with_failures, case.feeds(), fails), case.feeds())
    told = "tinygrad cannot search 1 of 1 kernels, which stay untuned: the queue is full"
    assert [str(item.message) for item in caught] == [told] * is_told


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(float[2, 2] x) => (y) { y = Det(x) }", "has no operator Det"),
        ("(float[1] x, int64[1] size) => (y) { y = Expand(x, size) }", "Expand whose size"),
    ],
)
def test_what_it_cannot_run_or_would_run_wrongly_is_named(backend, text, words):
    with pytest.raises(EngineError, match=words), Rig(backend, Path.cwd()).load(Case.parse(text)):
        pass
