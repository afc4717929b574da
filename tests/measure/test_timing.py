import itertools

import numpy as np
import pytest

from accelc import EngineError
from accelc.measure.statistics import percentile_ms, speedup
from accelc.measure.timing import Race, warm_up


def test_warming_up_lasts_until_times_stop_falling():
    times = itertools.chain([1.0, 0.5, 0.1], itertools.repeat(0.01))
    assert warm_up(lambda calls: [next(times)] * calls) == 0.01


def test_competitors_take_turns_in_alternating_order():
    order = []
    race = Race({name: lambda calls, name=name: order.append(name) or [0.001] * calls for name in "ab"})
    race.run(1)
    order.clear()
    race.run(3)
    assert "".join(order) == "baabba"


def test_a_competitor_that_fails_leaves_no_times_and_the_rest_go_on():
    turns = itertools.count()

    def fragile(calls):
        if next(turns) > 3:
            raise EngineError("device removed")
        return [0.001] * calls

    race = Race({"fragile": fragile, "sound": lambda calls: [0.002] * calls})
    race.run(5)
    assert (list(race.rounds), list(race.failures), len(race.rounds["sound"])) == (["sound"], ["fragile"], 5)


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
