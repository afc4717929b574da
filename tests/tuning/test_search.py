"""The tuner against real ONNX Runtime, with faults and delays injected where a test needs to know who should win."""

import json
import logging
import os
import re
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import accelc
import faulty_engines
from accelc import AccelcWarning, CheckError
from accelc.engines.base import Candidate, KernelRecord, Route, Space, Tweak
from accelc.engines.ort.engine import OrtEngine
from accelc.measure import trials
from accelc.runtime.devices import cpu_device
from accelc.runtime.runner import Plan
from accelc.sources.options import SourceOptions
from accelc.sources.source import open_source
from accelc.targets.registry import CPU
from accelc.targets.survey import Survey
from accelc.training.options import TrainingOptions
from accelc.training.source import open_training
from accelc.tuning import builds, final, search
from accelc.tuning.builds import Builder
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


def space(provider, settings, *tweaks, **more):
    route = Route("cpu", "ort", provider, device=cpu_device(), interpreter=FAULTY)
    return Space(route, Candidate("cpu", "ort", provider, settings=settings), tuple(map(Tweak, tweaks)), **more)


def tune(export, default, *tweaks, rivals=(), device=None, **options):
    spaces = {each.route.provider: each for each in (space("cpu", default, *tweaks), *rivals)}
    survey = Survey(CPU, tuple(replace(each.route, device=device or cpu_device()) for each in spaces.values()))
    options = TuningOptions(**{"budget": 3600} | options)
    with patch.object(OrtEngine, "space", lambda _, route, *__: replace(spaces[route.provider], route=route)):
        tuner = Tuner("dense", export, None, Path.cwd(), Logs(options.logs, options.fresh), options)
        return tuner.variants_for(survey)[0].variant


def logged(final=False):
    paths = Path("tuning_logs/cpu").glob("*.jsonl")
    records = (json.loads(line) for path in paths for line in path.read_text().splitlines())
    return [record for record in records if final in (None, record["final"])]


def forge(provider, keep_final=False, **changes):
    """Makes the logs say otherwise of what the search measured."""
    records = [
        record | changes if record["candidate"]["provider"] == provider and not record["final"] else record
        for record in logged(None if keep_final else False)
    ]
    (path,) = Path("tuning_logs/cpu").glob("*.jsonl")
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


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
    forge("cpu", speedup=9.0)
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
    variant = tune(export, fault, rivals=[space("rival", {})])
    assert variant.provider == "rival"
    assert [loser.status for loser in losers(variant)] == ["failed"]


def test_a_setting_may_mend_a_wrong_default(export):
    assert tune(export, {"fault": "wrong"}, {"fault": "none"}).settings == {"fault": "none"}


def test_when_everything_is_wrong_the_check_fails_and_names_the_node(export):
    with pytest.raises(CheckError, match=r"(?s)Wrong result: output 'a'.*diverges is \S+ \(Gemm\)"):
        tune(export, {"fault": "wrong"})


def test_an_engine_far_behind_gets_no_tweaks(export):
    tune(export, FAST, rivals=[space("rival", SLOW, {"after": 1})])
    assert [record["candidate"]["settings"] for record in logged()] == [FAST, SLOW]


def test_an_engine_that_trails_loses_its_turn_once_its_tweaks_have_gained_nothing(export, monkeypatch):
    monkeypatch.setattr(search, "_IN_REACH", 0.0)
    monkeypatch.setattr(search, "_LOSS_OF_FAITH", 0.9)
    tune(export, FAST, rivals=[space("rival", SLOW, {"delay": 0.09}, {"after": 1})])
    assert [record["candidate"]["settings"] for record in logged()] == [FAST, SLOW, {"delay": 0.09}]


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


def test_trials_that_do_not_fit_together_take_turns_in_memory(export):
    route = Route("cpu", "ort", "cpu", device=replace(cpu_device(), memory=1), interpreter=FAULTY)
    built = route, route.default, "", Plan("ort", "cpu", export.graph.name), export.graph.files
    with trials.Trials(export, 1e-4, 60) as small:
        first = small.start(*built)
        before = first.runner
        small.start(*built)
        assert len(first.time(2)) == 2
        assert first.runner is not before


def test_a_model_too_large_to_hold_twice_is_tuned_without_its_framework(monkeypatch):
    monkeypatch.setattr(trials, "_LARGEST_BYTES_IN_COMPANY", 1000)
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
    rival = space("other", {"fault": "wrong"}, remedy=Tweak({"fault": "none"}))
    assert tune(export, {"fault": "wrong"}, rivals=[rival], budget=0).settings == {"fault": "none"}


def test_so_does_one_that_the_logs_call_right(export):
    rival = space("other", FAST | {"fault": "wrong"}, remedy=Tweak({"fault": "none"}))
    tune(export, SLOW, rivals=[replace(rival, remedy=None)])
    forge("other", status="ok", speedup=9.0, interval=[9.0, 9.0])
    assert tune(export, SLOW, rivals=[rival]).settings == FAST | {"fault": "none"}


RIVALS = [space("best", FAST), space("middling", {"delay": 0.015})]


@pytest.mark.parametrize(("provider", "speedup"), [("middling", 1e6), ("best", 0.01)])
def test_one_false_sample_drops_no_engine_and_does_not_stay_the_truth(export, provider, speedup):
    tune(export, SLOW, rivals=RIVALS)
    forge(provider, speedup=speedup, interval=[speedup, speedup])
    assert tune(export, SLOW, rivals=RIVALS).provider == "best"
    latest = {record["candidate"]["provider"]: record["speedup"] for record in logged(None)}
    assert 1e6 > latest["best"] > latest["middling"] > 1


def test_an_engine_is_left_out_once_it_has_lost_twice_beyond_its_interval(export):
    timed = []
    for count in range(3):  # each run has a new tweak to try, which is too slow to take the lead
        tweaks = [{"delay": 0.01 + number / 1000} for number in range(count)]
        variant = tune(export, SLOW, rivals=[space("best", FAST, *tweaks), RIVALS[1]])
        timed.append({loser.provider: bool(loser.median_ms) for loser in losers(variant) if loser.provider != "best"})
    assert timed == [{"cpu": True, "middling": True}] * 2 + [{"cpu": True, "middling": False}]


def test_what_a_busy_machine_measured_is_measured_again_once_it_is_quiet(export, neighbour, monkeypatch):
    monkeypatch.setattr(search, "_SHARE_FOR_WAITING", 0)
    monkeypatch.setattr(final, "_SHARE_FOR_WAITING", 0)
    neighbour(lambda: 2 * os.cpu_count())
    for _ in range(2):
        with pytest.warns(AccelcWarning, match="Other programs kept using the processor"):
            assert tune(export, SLOW, FAST).measurements.busy
    forge("cpu", keep_final=True, seconds=3600)  # although the budget is spent
    neighbour(lambda: 0)
    for _ in range(2):
        assert not tune(export, SLOW, FAST).measurements.busy
    assert [record["busy"] for record in logged() if record["candidate"]["settings"] == FAST] == [True, False]


def test_progress_never_counts_past_the_budget(export, caplog):
    tune(export, SLOW, FAST)
    forge("cpu", seconds=12)
    with caplog.at_level(logging.INFO, "accelc.progress"):
        tune(export, SLOW, FAST, budget=5)
    assert "trying" in caplog.text
    assert not re.search(r"\d+ of 5 s", caplog.text)


def test_only_a_record_of_its_own_kernels_has_a_model_built_again(export):
    options = TuningOptions()
    compiler = faulty_engines.Compiler()
    compiling = Space(replace(CPU.routes[0], device=cpu_device()), CPU.routes[0].default, compiler=compiler)
    for kernel, records in (("another", 1), ("another", 1), ("own", 3), ("another", 3)):
        (logs := Logs(options.logs)).add_kernel("kind", KernelRecord(kernel, {}, 1.0))
        with pytest.warns(AccelcWarning, match=f"Built with {records} records"):
            Builder(export, Path.cwd(), logs, options).plan(compiling, compiling.default)


def test_a_comparison_that_the_search_agrees_with_is_kept_until_something_changes(export, tmp_path):
    first, again = (tune(export, SLOW, FAST).measurements for _ in range(2))
    assert (again.winner.median_ms, again.date, len(logged(final=True))) == (first.winner.median_ms, first.date, 1)
    tune(export, SLOW, FAST, fresh=True)
    tune(export_of(save_dense(tmp_path / "tuned.onnx", seed=5)), SLOW, FAST)
    assert len(logged(final=True)) == 3


def test_a_comparison_that_contradicts_the_logs_is_made_again(export):
    tune(export, SLOW, rivals=RIVALS)
    forge("best", speedup=0.01, interval=[])
    counts = [len(logged(final=True)) for _ in range(3) if tune(export, SLOW, rivals=RIVALS).provider == "best"]
    assert counts[0] < counts[1] == counts[2]


def test_logs_under_a_graph_s_former_structure_still_count(export):
    tune(export, SLOW, FAST)
    graph = replace(export.graph, structure="other", former_structure=export.graph.structure)
    renamed = replace(export, functions={"main": replace(export.main(), graph=graph)})
    assert tune(renamed, SLOW, FAST, budget=0).settings == FAST


@pytest.mark.parametrize("status", ["timeout", "unfinished"])
def test_an_engine_that_ran_out_of_time_on_a_busy_machine_is_tried_again(export, status):
    tune(export, SLOW, rivals=RIVALS[:1])
    forge("best", status=status, busy=True, speedup=None, against=None, seconds=3600)
    assert tune(export, SLOW, rivals=RIVALS[:1]).provider == "best"


def test_a_second_measurement_that_runs_out_of_time_leaves_the_first_standing(export, monkeypatch):
    tune(export, SLOW, rivals=RIVALS[:1])
    forge("best", busy=True, seconds=3600)
    monkeypatch.setattr(search, "_SECONDS_TO_MEASURE_AGAIN", 0)
    monkeypatch.setattr(search, "_OVERRUN", 0)
    assert tune(export, SLOW, rivals=RIVALS[:1]).provider == "best"
    assert logged()[-1]["status"] == "unfinished"


def test_a_rewritten_graph_is_kept_for_the_next_run_with_the_weights_that_it_shares(export, monkeypatch):
    def folded():
        return Builder(export, Path.cwd(), Logs(Path()), TuningOptions()).graph(("fold",))

    first = folded()
    monkeypatch.setattr(builds, "Worker", None)
    assert (folded().files, first.weights) == (first.files, export.graph.weights)


def test_a_busy_final_comparison_does_not_overrule_quiet_results(export, neighbour, monkeypatch):
    tune(export, SLOW, rivals=RIVALS)
    forge("middling", speedup=1e6, interval=[1e6, 1e6])
    monkeypatch.setattr(final, "_SHARE_FOR_WAITING", 0)
    neighbour(lambda: 2 * os.cpu_count())
    with pytest.warns(AccelcWarning, match="Other programs"):
        assert tune(export, SLOW, rivals=RIVALS).provider == "middling"


@pytest.mark.parametrize(("fault", "words"), [("saturates", "a hundred times larger"), ("crashes on NaN", "SIGSEGV")])
def test_a_difference_on_unusual_inputs_costs_the_fastest_candidate(export, fault, words):
    variant = tune(export, SLOW, FAST | {"fault": fault})
    assert (variant.settings, variant.differences) == (SLOW, ())
    (dropped,) = (*variant.measurements.finalists, *variant.measurements.eliminated)
    assert dropped.status == "wrong"
    assert words in dropped.reason


def test_a_difference_is_mended_by_the_engine_s_remedy(export):
    rival = space("other", FAST | {"fault": "saturates"}, remedy=Tweak({"fault": "none"}))
    assert tune(export, SLOW, rivals=[rival]).settings == FAST | {"fault": "none"}


def test_a_training_step_s_candidates_are_tried_on_unusual_batches_too():
    model, clipping = torch.nn.Linear(4, 3), {"fault": "clips uploads"}
    with closing(open_training(model, torch.randn(8, 4), SourceOptions(), TrainingOptions(loss="mse"))) as source:
        (step,) = source.exports
    variant = tune(step, clipping, {"fault": "none"})
    assert (variant.settings, variant.differences) == ({"fault": "none"}, ())
    with pytest.warns(AccelcWarning, match=r"differs on a batch that mixes values a hundred times larger.*the loss"):
        assert tune(step, clipping).differences


def test_a_difference_that_every_candidate_has_is_reported_with_its_node(export):
    with pytest.warns(AccelcWarning, match=r"differs on values a hundred times larger.*Gemm"):
        (difference,) = tune(export, {"fault": "saturates"}).differences
    assert "Gemm" in difference.where
