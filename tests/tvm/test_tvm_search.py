"""The search records only what is right, and goes on from its records."""

import json
import math
import pickle
from dataclasses import replace
from itertools import chain, islice, repeat
from types import SimpleNamespace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from accelc.engines.base import WHOLE, KernelRecord, Tweak
from accelc.engines.tvm import search as kernel_search
from accelc.engines.tvm.cpu import Processor
from accelc.engines.tvm.cpu.rig import CpuRig
from accelc.engines.tvm.cpu.templates.product import ProductTemplate
from accelc.engines.tvm.frontend import DeviceTraits
from accelc.engines.tvm.frontend.pipeline import lower
from accelc.engines.tvm.search import best_schedules
from accelc.runtime.devices import Device
from accelc.tuning.logs import Logs


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Each look at it takes the next of `loads`, whatever the real machine is doing."""
    machine = SimpleNamespace(loads=repeat(False), is_busy=False, looks=0)

    def watch():
        machine.is_busy, machine.looks = next(machine.loads), machine.looks + 1
        return SimpleNamespace(was_busy=lambda: machine.is_busy)

    monkeypatch.setattr(kernel_search, "Watch", watch)
    return machine


@pytest.fixture
def dense(workshop):
    feeds = {"x": workshop.floats(3, 40)}
    return workshop.graph("p = MatMul(x, w) y = Relu(p)", feeds, {"w": workshop.floats(40, 30)}), feeds


def search(workshop, graph, known=(), seconds=300, most=None):
    """The records, as they come back from a log."""
    records = islice(workshop.space.compiler.search(graph, workshop.space.default, known, seconds), most)
    return [replace(record, schedule=json.loads(json.dumps(record.schedule))) for record in records]


def schedules_for(workshop, graph, records):
    rig = CpuRig(Processor.here(workshop.space.default.settings["threads"]))
    return best_schedules(lower(graph, DeviceTraits()), rig, records)


def chosen(workshop, graph, records):
    (schedule,) = (schedule for op, schedule in schedules_for(workshop, graph, records).items() if op.effort)
    return schedule


def test_a_log_for_other_cores_lends_its_best_schedule_and_not_its_times(workshop, dense, tmp_path):
    graph, feeds = dense
    *_, record = search(workshop, graph, most=3)
    logs, device = Logs(tmp_path / "logs"), workshop.space.route.device
    logs.add_kernel(workshop.space.compiler.kind_of(replace(device, threads=61)), record)
    known = [each for each in Logs(tmp_path / "logs").known_to(workshop.space) if each.kernel == record.kernel]
    assert [each.seconds for each in known] == [None]
    assert chosen(workshop, graph, known) == record.schedule | {"threads": 61}
    workshop.compare(graph, workshop.build(graph, known), feeds)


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


def test_no_comparison_starts_that_its_kernel_is_too_slow_to_finish(workshop, dense):
    record = search(workshop, dense[0], most=1)[0]
    assert search(workshop, dense[0], [replace(record, seconds=20.0)], seconds=300) == []


def test_records_carry_over_to_other_weights_and_another_activation(workshop, dense):
    record = search(workshop, dense[0], most=2)[1]
    other = workshop.graph("p = MatMul(x, w) y = Tanh(p)", dense[1], {"w": workshop.floats(40, 30)})
    assert chosen(workshop, other, [record]) == record.schedule != chosen(workshop, other, [])


def test_a_schedule_with_wrong_results_gets_no_time_and_is_not_built(workshop, dense, monkeypatch):
    graph, feeds = dense
    pack = ProductTemplate.pack

    def faulty(template, weights, schedule):
        is_plain = schedule == template.plain()
        return pack(template, weights if is_plain else weights.scaled(np.full(1, 1.001, np.float32)), schedule)

    monkeypatch.setattr(ProductTemplate, "pack", faulty)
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
    records = [KernelRecord(lower(graph, DeviceTraits()).launches[1].op.key, usual, 1e-3)]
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
    graph = workshop.graph('y = Conv<auto_pad="SAME_UPPER">(x, w)', feeds, {"w": workshop.floats(8, 4, 3, 3, 3)})
    traced = [record for record in search(workshop, graph, most=4) if "trace" in record.schedule and record.seconds]
    assert traced
    assert traced[0].schedule in schedules_for(workshop, graph, traced[:1]).values()
    workshop.compare(graph, workshop.build(graph, traced[:1]), feeds)


def test_records_of_other_kernels_are_ignored(workshop, dense):
    assert chosen(workshop, dense[0], [KernelRecord("Other()", {"rows": 99}, 1e-9)]) == chosen(workshop, dense[0], [])


def test_the_kind_of_device_depends_on_instructions_and_threads_but_not_on_its_name(workshop):
    compiler = pickle.loads(pickle.dumps(workshop.space.compiler))
    device = Device("One CPU", features=("avx2", "fma3", "f16c"), threads=4)
    others = [replace(device, name="Another"), replace(device, threads=8), replace(device, features=("asimd",))]
    assert [compiler.kind_of(other) == compiler.kind_of(device) for other in others] == [True, False, False]


class ToyRig(kernel_search.Template):
    """Another kind of device. Of its six schedules number 2 is the fastest, but 5 seems so on a busy machine."""

    effort_per_second, shares_the_processor = 1e9, True
    QUIET, BUSY = (4, 5, 3, 6, 7, 8), (40, 50, 60, 70, 38, 20)

    def __init__(self, machine, graph):
        self.machine, self.network = machine, lower(graph, DeviceTraits())

    def default(self):
        return {"number": 0}

    def alternatives(self, best):
        return ({"number": number} for number in range(6))

    def template(self, op):
        return self

    def is_compiled(self, launch, schedule):
        return True

    def load(self, launch, schedules):
        def kernel(number):
            def seconds(calls):
                return 1e-3 * (self.BUSY if self.machine.is_busy else self.QUIET)[number]

            return SimpleNamespace(result=lambda: np.ones(1), seconds=seconds)

        return [kernel(schedule.get("number", 0)) for schedule in schedules]

    def search(self, loads, known=(), deadline=math.inf):
        self.machine.loads, self.machine.looks = loads, 0
        return list(kernel_search.search(self.network, self, known, deadline, WHOLE))

    def best(self, records):
        (schedule,) = best_schedules(self.network, self, records).values()
        return schedule["number"]


@pytest.fixture
def toy(machine, dense):
    return ToyRig(machine, dense[0])


def milliseconds(records):
    return {record.schedule["number"]: round(1e3 * record.seconds, 6) for record in records}


TRUE_TIMES = dict(enumerate(ToyRig.QUIET))


def test_what_a_burst_disturbs_is_timed_again(toy):
    records = toy.search(chain([False, True, True], repeat(False)))
    assert (milliseconds(records), [record.busy for record in records]) == (TRUE_TIMES, [False] * 6)


def test_what_stays_disturbed_is_marked_and_not_repeated_while_the_machine_is_busy(toy):
    records = toy.search(chain([False], repeat(True)))
    assert [record.busy for record in records] == [True] * 6
    assert toy.machine.looks == 1 + 3 + 1 + 1  # patience runs out once, and the two later timings get one attempt each
    assert toy.search(repeat(True), records) == []
    assert toy.search(chain([False], repeat(True)), records) == []


def test_a_quiet_search_replaces_busy_records_and_takes_nothing_from_their_times(toy):
    busy = toy.search(repeat(True))
    quiet = toy.search(repeat(False), busy)
    assert (milliseconds(quiet), [record.busy for record in quiet]) == (TRUE_TIMES, [False] * 6)
    assert (toy.best(busy), toy.best(busy + quiet)) == (5, 2)
    assert toy.search(repeat(False), busy + quiet) == []


def test_a_search_goes_back_to_its_own_busy_records_when_the_load_ends(toy):
    records = toy.search(chain([True, True], repeat(False)))
    assert records[0].busy
    assert milliseconds(record for record in records if not record.busy) == TRUE_TIMES


def test_a_busy_record_never_displaces_a_quiet_leader(toy):
    shipped = toy.search(repeat(False))[:3]
    busy = toy.search(repeat(True), shipped)
    assert milliseconds(busy) == {3: 3.5, 4: 1.9, 5: 1}  # all by their ratio to number 2
    assert toy.best(shipped + busy) == 2


def test_a_small_lead_on_a_busy_machine_does_not_displace_the_default(toy):
    toy.BUSY = (40, 38, 60, 70, 80, 90)
    assert toy.best(toy.search(repeat(True))) == 0


@pytest.mark.parametrize(("gain", "tried"), [(0, 10), (0.02, 31)])
def test_a_search_ends_once_it_has_stopped_gaining(toy, monkeypatch, gain, tried):
    toy.QUIET = [(1 - gain) ** number for number in range(31)]
    toy.alternatives = lambda _: ({"number": number} for number in range(31))
    clock, load = SimpleNamespace(now=0.0, monotonic=lambda: clock.now), toy.load

    def slowly(*given):
        clock.now += 30
        return load(*given)

    monkeypatch.setattr(kernel_search, "time", clock)
    toy.load = slowly
    assert len(toy.search(repeat(False), deadline=290 if not gain else 400)) == tried


def test_no_timing_is_repeated_past_the_deadline(toy, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 60.0 * toy.machine.looks)
    monkeypatch.setattr(kernel_search, "time", clock)
    records = toy.search(chain([False], repeat(True)), deadline=150)
    assert (toy.machine.looks, [record.busy for record in records]) == (2, [True] * 4)
