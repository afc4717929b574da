import json
from dataclasses import replace

import pytest


def stopped(status, **more):
    return {"status": status, "median_ms": None, "reason": "The GPU was reset.", **more}


@pytest.fixture
def compare(invoke, save):
    def compare(old, new, *options):
        done = invoke("compare", save("old.json", old), save("new.json", new), "--json", *options)
        return done.exit_code, [row["verdict"] for row in json.loads(done.stdout).get("rows", ())]

    return compare


@pytest.mark.parametrize(
    ("gpu_ms", "changes", "status", "verdict"),
    [
        (10.8, {}, 0, "same"),
        (12, {}, 1, "slower"),
        (12, {"noise": 0.3}, 0, "same"),
        (5, {}, 0, "faster"),
        (12, {"device": "A newer card"}, 1, "slower"),
        (10, stopped("failed"), 1, "broken"),
        (10, stopped("wrong"), 1, "broken"),
        (10, stopped("unavailable", device=None), 1, "broken"),
    ],
)
def test_only_a_move_beyond_noise_counts(compare, timed, gpu_ms, changes, status, verdict):
    assert compare(timed(1, 20, 10), timed(1, 20, gpu_ms, **changes)) == (status, ["same", verdict])


def test_rows_that_come_go_or_recover_are_no_regression(compare, timed):
    old, new = [*timed(1, 20, 10, **stopped("failed")), *timed(2, 20, 10)], [*timed(1, 20, 10), *timed(4, 20, 10)]
    assert compare(old, new) == (0, ["same", "mended", "added", "added", "removed", "removed"])


def test_a_model_that_no_longer_opens_is_broken(compare, timed):
    unopened = [replace(row, batch=0, shapes={}, engine="other", **stopped("failed")) for row in timed(1, 20, 10)]
    assert compare(timed(1, 20, 10), unopened) == (1, ["broken", "broken"])


@pytest.mark.parametrize(("every_device", "status", "verdict"), [(True, 1, "broken"), (False, 0, "removed")])
def test_a_gpu_that_has_vanished_is_broken_unless_it_was_left_out(invoke, timed, save, every_device, status, verdict):
    new = save("new.json", [replace(timed(1, 20, 10)[0], every_device=every_device)], finished=False)
    done = invoke("compare", save("old.json", timed(1, 20, 10)), new)
    words = " ".join(done.stdout.split())
    assert (done.exit_code, f"1 {verdict}" in words) == (status, True)
    assert "dml device Radeon none" in words
    assert "not finished" in words


def test_the_threshold_can_be_moved(compare, timed):
    assert compare(timed(1, 20, 10), timed(1, 20, 12), "--threshold", "30")[0] == 0


@pytest.mark.parametrize(("factor", "verdict"), [(1.2, "same"), (2, "slower")])
def test_drift_that_the_framework_shares_is_noise_up_to_a_point(compare, timed, factor, verdict):
    old, new = timed(1, 20, 10, target="cpu"), timed(1, 20 * factor, 10 * factor, target="cpu")
    assert compare(old, new)[1] == [verdict, verdict]


def test_two_cards_are_each_compared_with_themselves(compare, timed):
    fast, slow = timed(1, 20, 1, device="Fast")[1], timed(1, 20, 10, device="Slow")[1]
    assert compare([fast, slow], [slow, fast]) == (0, ["same", "same"])


def test_the_table_says_what_changed_in_the_machine(invoke, timed, save):
    new = timed(1, 20, 2.5, driver="21.8.1 [red]", versions={"onnxruntime-directml": "1.25"})
    new = [replace(row, machine=replace(row.machine, system="Windows 12")) for row in new]
    done = invoke("compare", save("old.json", timed(1, 20, 11)), save("new.json", new))
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert {"dml driver 21.5.2 21.8.1 [red]", "onnxruntime-directml 1.24 1.25"} < set(lines)
    assert "system Windows 11 Windows 12" in lines
    assert "4.40x" in done.stdout
    assert (lines[-1], done.exit_code) == ("No regression. Rows: 1 same, 1 faster.", 0)


def test_files_with_nothing_in_common_do_not_pass(compare, timed):
    assert compare(timed(1, 20, 10), timed(2, 20, 10)) == (2, [])
