"""The search on a GPU. No test judges a time."""

from dataclasses import replace
from itertools import islice

import pytest

from accelc.engines.tvm.gpu import codegen
from accelc.engines.tvm.gpu.code import Code
from accelc.engines.tvm.gpu.templates.product import ProductTemplate
from accelc.runtime.errors import EngineError
from accelc.runtime.launchers import launcher_class


@pytest.fixture(autouse=True)
def _nothing_compiled(monkeypatch):
    monkeypatch.setattr(codegen, "_compiled", {})


@pytest.fixture
def graph(workshop):
    return workshop.graph(
        "p = MatMul(x, w) y = Relu(p)", {"x": workshop.floats(24, 64)}, {"w": workshop.floats(64, 40)}
    )


def search(workshop, graph, known=(), most=3):
    return list(islice(workshop.compiler.search(graph, workshop.candidate, known, 300), most))


def plain_only(patched):
    """Applies a fault to every schedule but the one that the others are checked against."""
    phases = ProductTemplate.phases

    def faulty(self, schedule, tensors):
        return phases(self, schedule, tensors) if schedule == self.plain() else patched(phases, self, schedule, tensors)

    return faulty


def test_schedules_are_timed_by_the_devices_clock_and_the_best_record_is_built(workshop, graph, monkeypatch):
    monkeypatch.setattr(launcher_class("vulkan"), "seconds", lambda self, recording: 0.125)
    records = search(workshop, graph)
    assert [(record.seconds, record.problem) for record in records] == [(0.125, "")] * 3
    assert len({str(record.schedule) for record in records}) == 3

    usual = workshop.build(graph, records)["library"].read_bytes()
    files = workshop.build(graph, [*records[:2], replace(records[2], seconds=0.1)])
    assert files["library"].read_bytes() != usual
    workshop.compare(graph, files, {"x": workshop.floats(24, 64)})
    assert not [later for later in search(workshop, graph, records) if later.schedule in [r.schedule for r in records]]


def test_a_kernel_that_skips_results_is_caught_by_its_poisoned_output(workshop, graph, monkeypatch):
    def silent(phases, *arguments):
        store = Code.store
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Code, "store", lambda code, *rest: [store(code, *rest) for _ in code.when(code.thread > 0)])
            return phases(*arguments)

    monkeypatch.setattr(ProductTemplate, "phases", plain_only(silent))
    assert {(record.seconds, record.problem[:12]) for record in search(workshop, graph)} == {(None, "wrong by nan")}


def test_what_spills_is_dropped_untimed(workshop, graph, monkeypatch):
    answers = iter([0, 96, 96, 96] * 2)
    monkeypatch.setattr(launcher_class("vulkan"), "spilled_bytes", lambda self, function: next(answers))
    monkeypatch.setattr(ProductTemplate, "alternatives", lambda self, best: (best | {"depth": n} for n in (32, 64)))
    monkeypatch.setattr(ProductTemplate, "default", lambda self: self.plain() | {"depth": 16})
    assert {(r.seconds, r.problem) for r in search(workshop, graph)} == {(None, "it spills 96 bytes of registers")}


def test_a_kernel_that_the_driver_rejects_costs_only_its_schedule(workshop, graph, monkeypatch):
    generate, default = (
        codegen.generate,
        workshop.template(workshop.lower(graph).launches[0].op, workshop.gpu).default(),
    )

    def damaged(phase, name, gpu):
        binary = generate(phase, name, gpu)
        return replace(binary, code=binary.code + b"nonsense") if name.startswith(doomed) else binary

    launch = workshop.lower(graph).launches[0]
    doomed = codegen.compile_kernels([(launch, default)], workshop.gpu)[0].result()[0].kernel.name
    codegen._compiled.clear()
    monkeypatch.setattr(codegen, "generate", damaged)
    rejected, *others = search(workshop, graph)
    assert (rejected.schedule, rejected.seconds, "rejected the kernel" in rejected.problem) == (default, None, True)
    assert all(record.seconds for record in others)
    workshop.compare(graph, workshop.build(graph, [rejected, *others]), {"x": workshop.floats(24, 64)})


def test_fp16_has_records_of_its_own_and_is_not_failed_for_its_rounding(workshop):
    feeds, weights = {"x": workshop.floats(24, 64).astype("float16")}, {"w": workshop.floats(64, 40).astype("float16")}
    records = search(workshop, workshop.graph("y = MatMul(x, w)", feeds, weights))
    assert {(record.kernel.endswith(" in fp16"), record.problem) for record in records} == {(True, "")}


def test_a_lack_of_memory_ends_the_search_and_leaves_no_record_against_a_schedule(workshop, graph, monkeypatch):
    def full(launcher, content):
        raise EngineError("The device has no memory.")

    monkeypatch.setattr("accelc.engines.tvm.gpu.rig.uploaded", full)
    with pytest.raises(EngineError, match="no memory"):
        search(workshop, graph, most=1)
