"""Whole models at full size on accelc's own GPU kernels, against their frameworks."""

from contextlib import closing

import onnx_ir as ir
import pytest

from accelc.engines.tvm.gpu import Gpu
from accelc.engines.tvm.gpu.rig import GpuRig
from accelc.engines.tvm.gpu.routines import tensors_of
from accelc.engines.tvm.search import best_schedules
from accelc.graph.fold import fold
from accelc.precision.accuracy import bound_for
from accelc.precision.reduce import reduce
from accelc.runtime.compare import DEFAULT_TOLERANCE, check
from accelc.sources.options import SourceOptions
from accelc.sources.source import open_source


def exported(model):
    with closing(open_source(model, None, SourceOptions())) as source:
        (export,) = source.exports
    return export


def folded(graph, folder):
    fold(model := graph.load())
    ir.save(model, folder / "folded.onnx", external_data="folded.bin")
    return folder / "folded.onnx"


@pytest.mark.parametrize("model", ["resnet18", "mobilenet", "distilbert", "vit"])
def test_a_built_in_model_matches_pytorch_in_fp32_and_in_fp16(workshop, model):
    export, bound = exported(model), bound_for("fp16", None)
    in_fp16 = reduce(export, "fp16", bound, None, workshop.folder, 600)
    assert in_fp16.narrowing.narrow_layers > len(in_fp16.narrowing.float_layers)
    for graph, tolerance in ((export.graph, DEFAULT_TOLERANCE), (in_fp16.graph, bound.tolerance)):
        with closing(workshop.load(workshop.build(folded(graph, workshop.folder)))) as runner:
            verdict = check(runner.run, export.samples[:2], tolerance)
        print(f"largest error {verdict.error:.2g}")
        assert verdict.problem is None


def test_resnet_50_takes_at_most_80_launches_without_winograd(workshop):
    network = workshop.lower(folded(exported("resnet").graph, workshop.folder))
    for gpu in map(Gpu.typical, ("wgsl", "gfx1030", "gfx1100", "gfx90a", "sm_75", "sm_90")):
        schedules = best_schedules(network, rig := GpuRig(gpu), [], largest_winograd=1)
        launches = {launch.op: launch for launch in network.launches}
        phases = {
            op: rig.template(op).phases(schedules[op], tensors_of(one.tensors, one.weights))
            for op, one in launches.items()
        }
        assert sum(len(phases[launch.op]) for launch in network.launches) <= 80
        assert all(phase.effort < gpu.longest_submission for each in phases.values() for phase in each)
