"""Calls that overlap share the cores out, and a call that is alone has them all."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from accelc.runtime.kernels import pool


@pytest.fixture
def crew(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 4)
    return lambda threads: pool.Crew(SimpleNamespace(), threads)


def test_two_callers_come_to_run_side_by_side_and_one_gets_all_the_threads_back(crew):
    crew = crew(4)
    first = crew.take()
    with ThreadPoolExecutor() as other:
        waiting = other.submit(crew.take)
        with pytest.raises(TimeoutError):
            waiting.result(0.5)
        crew.give_back(first)
        together = [waiting.result(30), crew.take()]
    assert [each.threads for each in (first, *together)] == [4, 2, 2]
    for each in together:
        crew.give_back(each)
    assert crew.take().threads == 4


def test_calls_that_leave_cores_free_never_wait(crew):
    crew = crew(1)
    pools = [crew.take() for _ in range(4)]
    assert [each.threads for each in set(pools)] == [1] * 4
