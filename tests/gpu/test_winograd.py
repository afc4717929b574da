"""When GPUs take Winograd's method. The templates' tests check its results in fp32."""

from dataclasses import replace
from zipfile import ZipFile

import numpy as np

from accelc.engines.tvm.gpu import Gpu
from accelc.engines.tvm.gpu.rig import GpuRig
from accelc.engines.tvm.gpu.templates import winograd
from accelc.engines.tvm.search import best_schedules

BODY = "c = Conv<pads=[1, 1, 1, 1]>(x, w) y = Relu(c)"


def layer(workshop, images, channels, size, dtype=np.float32):
    """A graph, and its feeds."""
    feeds = {"x": workshop.floats(images, channels, size, size).astype(dtype)}
    return workshop.graph(BODY, feeds, {"w": workshop.floats(channels, channels, 3, 3).astype(dtype)}), feeds


def side_on(architecture, network, **limits):
    schedules = best_schedules(network, GpuRig(Gpu.typical(architecture)), [], **limits)
    return max(schedule.get("winograd", 1) for schedule in schedules.values())


def with_squares_of(side):
    return lambda template: next(
        (other for other in template.alternatives(template.default()) if other.get("winograd") == side), None
    )


def test_small_layers_stay_direct_on_large_cards(workshop):
    small, large = (workshop.lower(layer(workshop, images, 128, 28)[0]) for images in (1, 32))
    assert (side_on("sm_90", small), side_on("sm_90", large)) == (1, 4)
    assert side_on("sm_90", large, largest_winograd=2) == 2


def test_fp16_takes_only_the_smallest_squares_and_keeps_its_accuracy(workshop):
    graph, feeds = layer(workshop, 1, 32, 9, np.float16)
    workshop.tolerance = 1.5e-3
    _, schedules = workshop.wander(graph, feeds, workshop.gpu, 0, with_squares_of(2))
    (op,) = (op for op, schedule in schedules.items() if "winograd" in schedule)
    assert with_squares_of(4)(workshop.template(op, workshop.gpu)) is None


def test_patches_that_overflow_the_scratch_memory_go_through_in_rounds(workshop, monkeypatch):
    monkeypatch.setattr(winograd, "_MOST_FLOATS", 16 * 16 * 30)
    graph, feeds = layer(workshop, 1, 16, 13)
    workshop.wander(graph, feeds, replace(workshop.gpu, units=1), 0, with_squares_of(2))
    assert sum(name.startswith("convolution") for name in stored_kernels(workshop)) == 2 * 3


def stored_kernels(workshop):
    with ZipFile(workshop.folder / "kernels.zip") as library:
        return [name.rpartition("/")[2] for name in library.namelist()]
