import itertools
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest

from accelc import EngineError
from accelc.measure.rounds import Rounds, percentile_ms, speedup, warm_up
from accelc.support import timing
from accelc.support.timing import _seconds_of_others as real_seconds_of_others
from toolkit import wait_until


def test_warming_up_lasts_until_times_stop_falling():
    times = itertools.chain([1.0, 0.5, 0.1], itertools.repeat(0.01))
    assert warm_up(lambda calls: [next(times)] * calls) == 0.01


def test_all_take_turns_in_alternating_order():
    order = []
    rounds = Rounds({name: lambda calls, name=name: order.append(name) or [0.001] * calls for name in "ab"})
    rounds.run(1)
    order.clear()
    rounds.run(3)
    assert "".join(order) == "baabba"


def test_one_that_fails_leaves_no_times_and_the_rest_go_on():
    turns = itertools.count()

    def fragile(calls):
        if next(turns) > 3:
            raise EngineError("device removed")
        return [0.001] * calls

    rounds = Rounds({"fragile": fragile, "sound": lambda calls: [0.002] * calls})
    rounds.run(5)
    assert (list(rounds.times), list(rounds.failures), len(rounds.times["sound"])) == (["sound"], ["fragile"], 5)


def drifting(seed, *costs):
    random = np.random.default_rng(seed)
    drift = random.uniform(1, 3, size=(15, 1))
    return [(cost * drift * random.lognormal(0, 0.05, size=(15, 9))).tolist() for cost in costs]


def test_a_small_gain_is_seen_through_a_large_drift():
    ratio = speedup(*drifting(0, 1.0, 1.1))
    assert 1.05 < ratio.low <= ratio.value <= ratio.high < 1.15


def test_equals_are_seldom_told_apart():
    assert sum(speedup(*drifting(seed, 1.0, 1.0)).low > 1 for seed in range(100)) <= 6


def test_percentiles_are_over_all_calls():
    assert percentile_ms([[0.001, 0.002], [0.003]], 50) == pytest.approx(2)


def test_a_turn_that_another_program_disturbs_is_taken_again(neighbour):
    calls, load = itertools.count(), [0]

    def timer(count):
        load[0] = 2 * os.cpu_count() if next(calls) in (3, 5) else 0
        return [0.5 if load[0] else 0.001] * count

    def burst():  # it ends once it has been seen
        seen, load[0] = load[0], 0
        return seen

    neighbour(burst)
    rounds = Rounds({"a": timer}, patience=600)
    rounds.run(4)
    assert ({seconds for turn in rounds.times["a"] for seconds in turn}, rounds.busy) == ({0.001}, False)
    assert (len(rounds.times["a"]), next(calls)) == (4, 8)


@pytest.mark.parametrize(("patience", "busy"), [(0.05, True), (None, False)])
def test_a_program_that_never_pauses_is_reported_and_not_waited_out(neighbour, patience, busy):
    neighbour(lambda: 2 * os.cpu_count())
    rounds = Rounds({"a": lambda calls: [0.001] * calls}, patience)
    rounds.run(3)
    assert (len(rounds.times["a"]), rounds.busy) == (3, busy)


@pytest.mark.parametrize("is_ours", [True, False])
def test_only_other_programs_count_as_load(monkeypatch, is_ours):
    """The system's own count is replaced by the spinner's, since other tests are running too."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as child:
        spinner = psutil.Process(child.pid)
        monkeypatch.setattr(timing, "WORKERS", {child.pid} if is_ours else set())
        monkeypatch.setattr(timing, "usable_processors", lambda: [0])
        monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [spinner.cpu_times()])
        before, spun = real_seconds_of_others(), spinner.cpu_times().user
        wait_until(lambda: spinner.cpu_times().user > spun + 1)
        others = real_seconds_of_others() - before
        child.kill()
    assert (others > 0.5) != is_ours


def test_without_alternation_each_takes_its_turns_in_one_go():
    order = []
    timers = {key: lambda calls, key=key: order.append(key) or [1.0] * calls for key in "ab"}
    (timing := Rounds(timers, alternates=False)).run(3)
    assert (order, [len(timing.times[key]) for key in "ab"]) == (sorted(order), [3, 3])
