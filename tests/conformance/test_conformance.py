"""What every provider of every target must do. With the hardware, run: pytest --target T"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import accelc
from accelc.targets.registry import parse_target
from conformance import in_worker
from conformance.models import ATTENTION, CONVOLUTIONAL, DYNAMIC, HALF, RECURRENT


def test_a_convolutional_network_is_right_and_stays_on_the_device(rig):
    first, second = CONVOLUTIONAL.feeds(1), CONVOLUTIONAL.feeds(2)
    with rig.load(CONVOLUTIONAL) as runner:
        # Both come back only after the second call, which must not have touched the first one's result.
        earlier, later = runner.loaded.call(in_worker.run_twice, first, second)
        assert runner.cpu_nodes() == {}
    CONVOLUTIONAL.assert_right(earlier, first)
    CONVOLUTIONAL.assert_right(later, second)


def test_attention_is_right_and_stays_on_the_device(rig):
    with rig.load(ATTENTION) as runner:
        for seed in range(3):
            ATTENTION.assert_right(runner.run(ATTENTION.feeds(seed)), ATTENTION.feeds(seed))
        assert runner.cpu_nodes() == {}


def test_half_precision_is_right_and_stays_on_the_device(rig):
    if rig.space(HALF).default.target == "cpu":
        pytest.skip("Half precision is for GPUs.")
    with rig.load(HALF) as runner:
        HALF.assert_right(runner.run(HALF.feeds()), HALF.feeds(), bound=2e-2)
        assert runner.cpu_nodes() == {}


def test_calls_of_different_sizes_from_several_threads_get_their_own_results(rig):
    case = CONVOLUTIONAL if rig.space(DYNAMIC).compiler else DYNAMIC  # a compiler takes one size
    all_feeds = [case.feeds(seed, size=1 + seed % 2) for seed in range(12)]
    with rig.load(case) as runner:
        results = runner.loaded.call(in_worker.run_in_threads, all_feeds)
    for outputs, feeds in zip(results, all_feeds, strict=True):
        case.assert_right(outputs, feeds)


def test_models_of_one_process_run_side_by_side_and_outlive_each_other(rig):
    if rig.route.engine != "ort":
        pytest.skip("Only ONNX Runtime's sessions share their device's queue.")
    (plan, files), all_feeds = rig.build(CONVOLUTIONAL), [CONVOLUTIONAL.feeds(seed) for seed in range(17)]
    with rig.start(plan, files) as runner:
        results = runner.loaded.call(in_worker.run_side_by_side, plan, all_feeds[1:])
        last = runner.loaded.call(in_worker.outlive_a_newer_session, plan, all_feeds[0])
    for outputs, feeds in zip([last, *results], all_feeds, strict=True):
        CONVOLUTIONAL.assert_right(outputs, feeds)


def test_outputs_can_be_fed_back_on_the_device_and_stay_as_they_were(rig):
    feeds = RECURRENT.feeds()
    with rig.load(RECURRENT) as runner:
        steps = runner.loaded.call(in_worker.feed_back, feeds, 4)
    np.testing.assert_array_equal(steps[0], feeds["x"])
    for before, after in pairwise(steps):
        RECURRENT.assert_right({"y": after}, feeds | {"x": before})


def _with_all(space, wanted):
    candidate = space.default
    for tweak in filter(wanted, [*space.tweaks, *filter(None, [space.remedy])]):
        candidate = tweak.applied_to(candidate)
    short_search = {"beam_seconds": 2} if "beam_seconds" in candidate.settings else {}
    return replace(candidate, settings=candidate.settings | short_search)


def test_tweaks_are_right_and_so_is_a_start_from_what_they_saved(rig, tmp_path):
    candidate = _with_all(rig.space(CONVOLUTIONAL), lambda tweak: "graph_capture" not in tweak.settings)
    feeds = CONVOLUTIONAL.feeds()
    with rig.load(CONVOLUTIONAL, candidate) as runner:
        CONVOLUTIONAL.assert_right(runner.run(feeds), feeds)
        caches = runner.save_caches(tmp_path)
    if caches:
        with rig.load(CONVOLUTIONAL, candidate, caches) as runner:
            CONVOLUTIONAL.assert_right(runner.run(feeds), feeds)


def test_a_captured_graph_sees_each_calls_inputs(rig):
    space = rig.space(CONVOLUTIONAL)
    candidate = _with_all(space, lambda tweak: "graph_capture" in tweak.settings)
    if candidate == space.default:
        pytest.skip("This provider has no graph capture here.")
    if rig.is_under_wine:
        pytest.xfail("Wine gives Python's allocator another device than the session's.")
    with rig.load(CONVOLUTIONAL, candidate) as runner:
        for seed in range(5):  # providers record on the second or third call
            CONVOLUTIONAL.assert_right(runner.run(CONVOLUTIONAL.feeds(seed)), CONVOLUTIONAL.feeds(seed))


@pytest.mark.parametrize("place", [0, -1], ids=["first route", "last route"])
def test_a_compiled_artifact_loads_on_its_device(target, look_for, place):
    route = look_for(target).working[place]
    model = CONVOLUTIONAL.save("model.onnx")
    artifact = accelc.compile(
        model, target=target, engine=route.engine, provider=route.provider, budget=0, out="artifact"
    )
    (variant,) = artifact.manifest.variants
    assert (variant.status, variant.tuned_on, variant.cpu_nodes) == ("tuned", route.device, ())

    with accelc.load("artifact", target=target) as session:
        assert session.target == parse_target(target)[0].name
        CONVOLUTIONAL.assert_right(session.run(CONVOLUTIONAL.feeds()), CONVOLUTIONAL.feeds())
