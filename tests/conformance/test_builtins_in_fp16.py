"""Too slow for software devices in every run, so only with `pytest --target T`."""

from contextlib import closing

import pytest

from accelc.precision.accuracy import bound_for
from accelc.precision.reduce import reduce
from accelc.runtime.compare import check
from accelc.sources.options import SourceOptions
from accelc.sources.source import open_source
from accelc.tuning.spaces import gains_from

pytestmark = pytest.mark.skipif("not config.getoption('--target')", reason="Only with --target.")


@pytest.mark.parametrize("model", ["resnet18", "distilbert"])
def test_a_built_in_model_in_fp16_stays_on_the_device_and_within_the_bound(rig, model, tmp_path):
    with closing(open_source(model, None, SourceOptions())) as source:
        (export,) = source.exports
    if not gains_from("fp16", rig.route):
        pytest.skip("fp16 is not tried on this engine.")
    bound = bound_for("fp16", None)
    with rig.load(reduce(export, "fp16", bound, None, tmp_path, 600).graph) as runner:
        assert runner.cpu_nodes() == {}
        verdict = check(runner.run, export.samples[:2], bound.tolerance)
    print(f"largest error {verdict.error:.2g}")
    assert verdict.problem is None
