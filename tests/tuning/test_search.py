"""The tuner against real ONNX Runtime, with faults and delays injected where a test needs to know who should win."""

import json
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import accelc
import faulty_engines
from accelc import AccelcWarning, CheckError
from accelc.engines.base import Candidate, Space, Tweak
from accelc.measure import arena
from accelc.runtime.devices import cpu_device
from accelc.sources.options import SourceOptions
from accelc.sources.source import open_source
from accelc.targets.base import Backend, Route, Survey, Target
from accelc.tuning import search
from accelc.tuning.logs import Logs
from accelc.tuning.options import TuningOptions
from accelc.tuning.tuner import Tuner
from accelc.workers.interpreter import Interpreter
from toolkit import save_dense

FAULTY = Interpreter("faulty", (sys.executable, faulty_engines.__file__))
SLOW = {"delay": 0.03}
FAST = {"delay": 0}


def export_of(path):
    with closing(open_source(path, None, SourceOptions())) as source:
        return source.exports[0]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return export_of(save_dense(tmp_path_factory.mktemp("model") / "dense.onnx"))


def tune(export, default, *tweaks, rival=None, device=None, **options):
    spaces = [Space(Candidate("cpu", "ort", "cpu", settings=default), tuple(map(Tweak, tweaks)))]
    spaces += [rival] if rival else []
    routes = [Route("ort", space.default.provider, (), lambda *_, space=space: space) for space in spaces]
    backends = tuple(Backend(route, device or cpu_device(), FAULTY) for route in routes)
    survey = Survey(Target("cpu", tuple(routes), Candidate("cpu", "ort", "cpu")), backends, ())
    options = TuningOptions(**{"budget": 3600} | options)
    return (
        Tuner("dense", export, None, Path.cwd(), Logs(options.logs, options.fresh), options)
        .variants_for(survey)[0]
        .variant
    )


def logged():
    return [json.loads(line) for path in Path("tuning_logs").rglob("*.jsonl") for line in path.read_text().splitlines()]


def losers(variant):
    return [*variant.measurements.finalists, *variant.measurements.eliminated]


def test_a_clearly_faster_candidate_wins_and_tweaks_build_on_it(export):
    variant = tune(export, SLOW, FAST, {"delay": 0.06, "after": 1})
    assert variant.settings == FAST
    assert variant.measurements.winner.over_default.low > 1
    assert [(loser.label, loser.median_ms is not None) for loser in losers(variant)] == [
        ("default", True),
        ("delay=0.06, after=1", False),
    ]


def test_the_default_stays_when_a_logged_lead_does_not_hold_up(export):
    tune(export, FAST, SLOW)
    (path,) = Path("tuning_logs").rglob("*.jsonl")
    path.write_text("".join(json.dumps(record | {"speedup": 9.0}) + "\n" for record in logged()))
    variant = tune(export, FAST, SLOW)
    assert variant.settings == FAST
    assert variant.measurements.finalists[0].over_default.high < 1


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ({"fault": "segfault"}, "failed", "died with"),
        ({"fault": "removed", "after": 5}, "failed", "887A0005"),
        ({"fault": "wrong"}, "wrong", "output 'a'"),
        ({"fault": "wrong", "after": 6}, "wrong", "output 'a'"),
    ],
)
def test_a_faulty_candidate_costs_only_itself(export, fault, status, words):
    variant = tune(export, SLOW, FAST | fault)
    assert variant.settings == SLOW
    (loser,) = losers(variant)
    assert (loser.status, loser.median_ms) == (status, None)
    assert words in loser.reason


def test_a_chattering_driver_does_no_harm(export):
    assert tune(export, {"fault": "chatter"}).status == "tuned"


def test_a_hang_is_logged_and_not_tried_again_under_the_same_deadline(export):
    for _ in range(2):
        (loser,) = losers(tune(export, FAST, {"fault": "hang"}, trial_timeout=8))
        assert "--trial-timeout" in loser.reason
    assert [record["status"] for record in logged()] == ["ok", "timeout", "ok"]


@pytest.mark.parametrize("fault", [{"fault": "segfault"}, {"fault": "removed", "after": 10, **SLOW}])
def test_another_engine_takes_over_when_the_default_fails(export, fault):
    variant = tune(export, fault, rival=Space(Candidate("cpu", "ort", "rival")))
    assert variant.provider == "rival"
    assert [loser.status for loser in losers(variant)] == ["failed"]


def test_a_setting_may_mend_a_wrong_default(export):
    assert tune(export, {"fault": "wrong"}, {"fault": "none"}).settings == {"fault": "none"}


def test_when_everything_is_wrong_the_check_fails_and_names_the_node(export):
    with pytest.raises(CheckError, match=r"(?s)Wrong result: output 'a'.*diverges is \S+ \(Gemm\)"):
        tune(export, {"fault": "wrong"})


def test_an_engine_far_behind_gets_no_tweaks(export):
    tune(export, FAST, rival=Space(Candidate("cpu", "ort", "rival", settings=SLOW), (Tweak({"after": 1}),)))
    assert [record["candidate"]["settings"] for record in logged()] == [FAST, SLOW]


def test_a_larger_budget_goes_on_and_a_repeat_searches_nothing(export):
    assert [loser.status for loser in losers(tune(export, SLOW, FAST, budget=0))] == ["skipped"]
    for options in ({}, {}, {"budget": 0}):
        assert tune(export, SLOW, FAST, **options).settings == FAST
    assert [record["candidate"]["settings"] for record in logged()].count(FAST) == 1
    assert tune(export, SLOW, FAST, budget=0, fresh=True).settings == SLOW


def test_a_fine_tuned_model_reuses_results_but_another_driver_or_shape_does_not(export, tmp_path):
    tune(export, SLOW, FAST)
    assert tune(export_of(save_dense(tmp_path / "tuned.onnx", seed=5)), SLOW, FAST, budget=0).settings == FAST
    assert tune(export_of(save_dense(tmp_path / "wide.onnx", batch=3)), SLOW, FAST, budget=0).settings == SLOW
    assert tune(export, SLOW, FAST, budget=0, device=replace(cpu_device(), driver="new")).settings == SLOW


def test_caches_travel_in_the_variant(export):
    assert list(tune(export, {"caches": "sound"}).files) == ["kernels"]


def test_caches_that_do_not_load_are_left_out(export):
    with pytest.warns(AccelcWarning, match="cache is unreadable"):
        assert tune(export, {"caches": "poisoned"}).files == {}


def test_competitors_that_do_not_fit_together_take_turns_in_memory(export):
    plan = arena.Plan("ort", "cpu", export.graph.name)
    entry = arena.Entry(plan, export.graph.files, FAULTY, replace(cpu_device(), memory=1))
    with arena.Arena(export.samples, 1e-4, 60) as small:
        first = small.admit(entry)
        before = small.runner(first)
        small.admit(entry)
        assert len(first.time(2)) == 2
        assert small.runner(first) is not before


def test_a_model_too_large_to_hold_twice_is_tuned_without_its_framework(monkeypatch):
    monkeypatch.setattr(arena, "_LARGEST_BYTES_IN_COMPANY", 1000)
    (variant,) = accelc.compile(save_dense("dense.onnx"), target="cpu", engine="ort", budget=0).variants
    assert (variant.status, variant.measurements.framework) == ("tuned", None)


def test_a_hang_costs_its_share_of_the_budget_and_not_the_rest(export, monkeypatch):
    monkeypatch.setattr(search, "_PATIENCE", 0)
    monkeypatch.setattr(search.Search, "_spent", lambda _: -3600)  # so that only the hang meets a limit
    variant = tune(export, FAST, {"fault": "hang"}, budget=4)
    assert [(loser.status, "raise --budget" in loser.reason) for loser in losers(variant)] == [("failed", True)]


def test_no_ratio_is_called_the_defaults_when_the_default_did_not_run(export):
    for budget in (3600, 0):
        variant = tune(export, {"fault": "wrong"}, {"fault": "none"}, budget=budget)
        assert (variant.settings, variant.measurements.winner.over_default) == ({"fault": "none"}, None)


def test_an_engine_whose_default_is_wrong_gets_its_remedy(export):
    rival = Space(Candidate("cpu", "ort", "other", settings={"fault": "wrong"}), remedy=Tweak({"fault": "none"}))
    assert tune(export, {"fault": "wrong"}, rival=rival, budget=0).settings == {"fault": "none"}
