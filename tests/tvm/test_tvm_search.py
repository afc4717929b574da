"""The search records only what is right, and goes on from its records."""

import json
import pickle
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from accelc.engines.base import KernelRecord, Tweak
from accelc.engines.tvm.cpu import Cpu
from accelc.engines.tvm.kernels.product import Product
from accelc.engines.tvm.lowering import lower
from accelc.engines.tvm.search import best_schedules
from accelc.runtime.devices import Device


@pytest.fixture
def dense(workshop):
    feeds = {"x": workshop.floats(3, 40)}
    return workshop.graph("p = MatMul(x, w) y = Relu(p)", feeds, {"w": workshop.floats(40, 30)}), feeds


def search(workshop, graph, known=(), seconds=300, most=None):
    """The records, as they come back from a log."""
    records = islice(workshop.space.compiler.search(graph, workshop.space.default, known, seconds), most)
    return [replace(record, schedule=json.loads(json.dumps(record.schedule))) for record in records]


def chosen(workshop, graph, records):
    schedules = best_schedules(lower(graph), Cpu.here(workshop.space.default.settings["threads"]), records)
    (schedule,) = (schedule for kernel, schedule in schedules.items() if kernel.effort)
    return schedule


def test_a_search_goes_on_from_its_records_until_nothing_is_left(workshop, dense):
    graph, feeds = dense
    first = search(workshop, graph, most=2)
    records = first + search(workshop, graph, first)
    assert len({json.dumps(record.schedule, sort_keys=True) for record in records}) == len(records) > 2
    assert all(record.seconds > 0 for record in records)
    assert search(workshop, graph, records) == []
    assert chosen(workshop, graph, records) == min(records, key=lambda record: record.seconds).schedule
    workshop.compare(graph, workshop.build(graph, records), feeds)


def test_machines_that_share_a_search_take_different_kernels(workshop):
    constants = {"first": workshop.floats(40, 30), "second": workshop.floats(30, 20)}
    graph = workshop.graph("p = MatMul(x, first) y = MatMul(p, second)", {"x": workshop.floats(3, 40)}, constants)
    searches = [workshop.space.compiler.search(graph, workshop.space.default, [], 300, (i, 2)) for i in range(2)]
    first, second = ({record.kernel for record in islice(records, 8)} for records in searches)
    assert len(first) == len(second) == 1
    assert first != second


def test_no_search_starts_without_time_to_build(workshop, dense):
    assert search(workshop, dense[0], seconds=1) == []


def test_no_contest_starts_that_its_kernel_is_too_slow_to_finish(workshop, dense):
    record = search(workshop, dense[0], most=1)[0]
    assert search(workshop, dense[0], [replace(record, seconds=20.0)], seconds=300) == []


def test_records_carry_over_to_other_weights_and_another_activation(workshop, dense):
    record = search(workshop, dense[0], most=2)[1]
    other = workshop.graph("p = MatMul(x, w) y = Tanh(p)", dense[1], {"w": workshop.floats(40, 30)})
    assert chosen(workshop, other, [record]) == record.schedule != chosen(workshop, other, [])


def test_a_schedule_with_wrong_results_gets_no_time_and_is_not_built(workshop, dense, monkeypatch):
    graph, feeds = dense
    pack = Product.pack

    def faulty(kernel, weights, schedule, cpu):
        is_plain = schedule == kernel.plain(cpu)
        return pack(kernel, weights if is_plain else weights * np.float32(1.001), schedule, cpu)

    monkeypatch.setattr(Product, "pack", faulty)
    records = search(workshop, graph, most=3)
    assert [(record.seconds, record.problem[:5]) for record in records] == [(None, "wrong")] * 3
    workshop.compare(graph, workshop.build(graph, records), feeds)


def test_an_epilogue_that_magnifies_rounding_errors_disqualifies_no_schedule(workshop):
    body = "c = Conv<pads=[1, 1, 1, 1]>(x, w) steep = Mul(c, gain) y = Tanh(steep)"
    constants = {"w": workshop.floats(16, 16, 3, 3), "gain": np.float32(1e4)}
    records = search(workshop, workshop.graph(body, {"x": workshop.floats(1, 16, 40, 40)}, constants), most=2)
    assert [record.problem for record in records] == ["", ""]
    assert "winograd" in records[0].schedule


def test_a_limit_on_winograd_holds_over_defaults_and_records_and_lessens_the_error(workshop):
    feeds, constants = {"x": workshop.floats(1, 64, 48, 48)}, {"w": workshop.floats(64, 64, 3, 3)}
    graph = workshop.graph("y = Conv<pads=[1, 1, 1, 1]>(x, w)", feeds, constants)
    usual = chosen(workshop, graph, [])
    records = [KernelRecord(next(s.kernel.name for s in lower(graph).steps if s.weights is not None), usual, 1e-3)]
    (expected,) = ReferenceEvaluator(str(graph)).run(None, feeds)
    errors = []
    for settings in ({}, {"largest_winograd": 2}):
        candidate = Tweak(settings).applied_to(workshop.space.default)
        files = workshop.space.compiler.build(graph, candidate, records, workshop.folder).files
        errors.append(np.abs(workshop.load(files).run(feeds)["y"] - expected).max())
    assert usual["winograd"] > 2
    assert errors[1] < errors[0] / 2


def test_metaschedule_tunes_what_has_no_template(workshop):
    feeds = {"x": workshop.floats(1, 4, 6, 8, 8)}
    graph = workshop.graph("y = Conv<pads=[1, 1, 1, 1, 1, 1]>(x, w)", feeds, {"w": workshop.floats(8, 4, 3, 3, 3)})
    traced = [record for record in search(workshop, graph, most=4) if "trace" in record.schedule and record.seconds]
    assert traced
    assert chosen(workshop, graph, traced[:1]) == traced[0].schedule
    workshop.compare(graph, workshop.build(graph, traced[:1]), feeds)


def test_records_of_other_kernels_are_ignored(workshop, dense):
    assert chosen(workshop, dense[0], [KernelRecord("Other()", {"rows": 99}, 1e-9)]) == chosen(workshop, dense[0], [])


def test_the_kind_of_device_depends_on_instructions_and_threads_but_not_on_its_name(workshop):
    compiler = pickle.loads(pickle.dumps(workshop.space.compiler))
    device = Device("One CPU", features=("avx2", "fma3", "f16c"), threads=4)
    others = [replace(device, name="Another"), replace(device, threads=8), replace(device, features=("asimd",))]
    assert [compiler.kind_of(other) == compiler.kind_of(device) for other in others] == [True, False, False]
