"""`accelc doctor --full`, and its report."""

import getpass
import json
import platform
import runpy
import time
from dataclasses import replace
from pathlib import Path

import pytest

from accelc.conformance import checks, privacy, suite
from accelc.conformance.cases import CONVOLUTIONAL
from accelc.conformance.report import read_report
from accelc.runtime.errors import EngineError
from accelc.workers.worker import Worker
from toolkit import ROOT, in_process


@pytest.fixture
def only(monkeypatch):
    """Cuts the suite down to some checks, on ONNX Runtime alone, with one small network."""
    survey = suite.survey
    monkeypatch.setattr(suite, "survey", lambda *named: replace(found := survey(*named), routes=found.routes[:1]))
    monkeypatch.setattr(suite, "NETWORKS", {"small": lambda: CONVOLUTIONAL})
    monkeypatch.setattr(suite, "_TIMED_SECONDS", 0.01)
    return lambda **kept: monkeypatch.setattr(suite, "CHECKS", kept)


def test_the_report_has_each_check_and_a_time_and_reads_back_from_either_form(only):
    only(convolutions=checks.convolutions, half=checks.half_precision)
    printed = json.loads(in_process("doctor", "--full", "-t", "cpu", "-o", "a/report.md", "--json").stdout)
    Path("printed.json").write_text(json.dumps(printed), encoding="utf-16")
    report = read_report(Path("a/report.md"))
    assert report == read_report(Path("printed.json"))
    (route,) = report.routes
    assert [result.status for result in route.results.values()] == ["passed", "skipped", "passed"]
    assert route.results["small"].median_ms > 0
    assert "2 checks passed, 0 failed." in Path("a/report.md").read_text(encoding="utf-8")


def test_failures_of_every_kind_are_reported_without_a_name_or_a_path(only, tmp_path):
    def refused(rig):
        raise EngineError(f"<b>{getpass.getuser()} on {platform.node()} | cannot write {tmp_path / 'x.bin'}")

    def wrong(rig):
        with rig.load(CONVOLUTIONAL) as runner:
            CONVOLUTIONAL.assert_right(runner.run(CONVOLUTIONAL.feeds(1)), CONVOLUTIONAL.feeds(2))

    only(refused=refused, wrong=wrong, bug=lambda rig: {}["key"])
    printed = in_process("doctor", "--full", "-t", "cpu", "-o", "report.json", status=1).stdout
    (route,) = read_report(Path("report.json")).routes
    assert route.having("failed") == ["refused", "wrong", "bug"]
    assert route.results["refused"].reason == "<b><name> on <name> | cannot write <path>"
    assert "Not equal to tolerance" in route.results["wrong"].reason
    assert "<b>" not in printed


def test_a_hung_check_ends_with_the_time_and_the_rest_are_named_as_not_run(only, monkeypatch):
    def hangs(rig):
        with Worker(timeout=rig.timeout, not_after=rig.not_after) as worker:
            worker.call(time.sleep, 3600)

    only(hangs=hangs)
    monkeypatch.setattr(suite, "_SECONDS", 3)
    monkeypatch.setattr(suite, "_CHECKS_SHARE", 1)
    assert "0 checks passed, 0 failed, and 2 were not run" in in_process("doctor", "--full", "-t", "cpu").stdout


def test_a_named_target_that_does_not_work_is_reported_and_is_no_success(only, own_home):
    only()
    if suite.survey(*suite.parse_target("cuda")).working:
        pytest.skip("This machine has CUDA.")
    assert "| cuda | ort/cuda |" in in_process("doctor", "--full", "-t", "cuda", status=3).stdout


@pytest.mark.parametrize("arguments", [["-o", "report.md"], ["--full", "-o", "."], ["--full", "-t", "radeon"]])
def test_a_mistake_is_refused_before_any_check(only, arguments):
    only(never=lambda rig: pytest.exit("A check was run."))
    in_process("doctor", *arguments, status=2)


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ("Load failed: /opt/rocm/lib/libhip.so: no such file", "Load failed: <path>: no such file"),
        (r"error 126 for C:\Users\Jane Doe\App Data\x.dll (missing)", "error 126 for <path> (missing)"),
        (r"cannot open 'D:\\My Models\\new one.onnx' now", "cannot open <path> now"),
        (r"on \\filer\share\a.onnx and", "on <path> and"),
        ("Its Python, /mnt/c/Users/J Smith/python.exe, has gone.", "Its Python, <path>, has gone."),
        ("see ~/cache/a.bin; or ../up/b.bin", "see <path>; or <path>"),
        ("clang -I/srv/team/include a.c", "clang <path> a.c"),
        ("home is /home/Zoë van Dijk today", "home is <path> today"),
        ("from https://mirror.corp.example/simple", "from <address>"),
        ("ZOE@studio-pc, studio-pc.lan and cache_zoe", "<name>@<name>, <name> and cache_<name>"),
        ("ort/dml lacks libcudnn.so.9, in 3 / 12 zoetropes", "ort/dml lacks libcudnn.so.9, in 3 / 12 zoetropes"),
    ],
)
def test_paths_addresses_and_names_are_taken_out_and_the_rest_is_kept(monkeypatch, said, kept):
    monkeypatch.setattr(platform, "node", lambda: "studio-pc.lan")
    monkeypatch.setattr(privacy, "_home", lambda: Path("/home/Zoë van Dijk"))
    for variable in ("USER", "LOGNAME", "USERNAME"):
        monkeypatch.setenv(variable, "zoe")
    assert privacy.scrubbed(said) == kept


def test_the_table_of_what_has_run_is_the_one_that_the_reports_give():
    script = runpy.run_path(ROOT / "scripts/what_has_run.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["page_from_reports"](), "Run scripts/what_has_run.py"
