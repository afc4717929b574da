"""The built-in models at full size. Too slow for software devices in every run, so only with `pytest --target T`."""

from contextlib import closing

import pytest

from accelc.runtime.compare import check
from accelc.sources.options import SourceOptions
from accelc.sources.source import open_source

pytestmark = pytest.mark.skipif("not config.getoption('--target')", reason="Only with --target.")


@pytest.mark.parametrize("model", ["resnet18", "mobilenet", "distilbert"])
def test_a_built_in_model_runs_wholly_on_the_device_and_matches_pytorch(rig, model):
    with closing(open_source(model, None, SourceOptions())) as source:
        (export,) = source.exports
    with rig.load(export.graph) as runner:
        assert runner.cpu_nodes() == {}
        assert check(runner.run, export.samples, 1e-4).problem is None
