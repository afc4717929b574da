from collections import Counter
from dataclasses import replace

import pytest

from accelc.engines.tvm.cpu import Processor

BODY = """
    a = Conv<pads=[1, 1, 1, 1]>(x, first) b = Relu(a)
    c = Conv<pads=[1, 1, 1, 1], group=16>(b, each) d = Add(c, b)
    e = Concat<axis=1>(d, x) f = MaxPool<kernel_shape=[4, 4], strides=[4, 4]>(e)
    g = Add(f, by_image) y = Conv(g, last)"""


@pytest.mark.parametrize(("cache", "slices"), [(10**6, 1), (1300, 3), (100, 6)])
def test_a_batch_goes_through_large_layers_in_slices_that_share_their_weights(workshop, cache, slices):
    shapes = {"first": (16, 3, 3, 3), "each": (16, 1, 3, 3), "last": (64, 19, 1, 1), "by_image": (6, 1, 1, 1)}
    constants = {name: workshop.floats(*shape) for name, shape in shapes.items()}
    feeds = {"x": workshop.floats(6, 3, 16, 16)}
    graph = workshop.graph(BODY, feeds, constants, outputs="y b")
    network, _ = workshop.wander(graph, feeds, replace(Processor.here(threads=2), cache=cache), 0)
    layers = Counter(launch.nodes[0].outputs[0].name for launch in network.launches if launch.op_type != "Concat")
    assert [layers[name] for name in "acf"] == [slices] * 3
    assert sum(launch.weights is not None for launch in network.launches) == slices + 1
    weights = (workshop.folder / "constants.bin").read_bytes()
    assert weights.count(constants["first"][0, 0, 0, 0].tobytes()) == 1


@pytest.mark.parametrize(("batch", "slices"), [(10007, 1), (4000, 50)])
def test_a_huge_batch_is_not_cut_into_a_huge_number_of_slices(workshop, batch, slices):
    feeds, constants = {"x": workshop.floats(batch, 1, 4, 4)}, {"w": workshop.floats(1, 1, 1, 1)}
    graph = workshop.graph("a = Conv(x, w) y = Conv(a, w)", feeds, constants)
    network, _ = workshop.wander(graph, feeds, replace(Processor.here(threads=2), cache=64), 0)
    assert sum(launch.op_type == "Conv" for launch in network.launches) == 2 * slices
