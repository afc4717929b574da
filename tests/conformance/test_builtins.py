"""The built-in models at full size. Too slow for software devices in every run, so only with `pytest --target T`."""

from pathlib import Path

import numpy as np
import pytest

import accelc
from accelc.graph.rewrites import rewrite
from accelc.runtime.samples import read_samples
from accelc.sources.base import SourceOptions
from accelc.sources.opening import open_source
from conformance.rig import Rig

pytestmark = pytest.mark.skipif("not config.getoption('--target')", reason="Only with --target.")


@pytest.mark.parametrize("model", ["resnet18", "mobilenet", "distilbert"])
def test_a_built_in_model_runs_wholly_on_the_device_and_matches_pytorch(target, look_for, model):
    backend = look_for(target).backends[0]
    rig = Rig(backend, Path.cwd())
    if rig.is_under_wine and model != "resnet18":
        source = open_source(model, None, SourceOptions())
        source.close()
        graph = rewrite(source.exports[0].graph, ["for-dml"], Path.cwd())
        assert rig.directml_placement(graph).keys() == {"DmlExecutionProvider"}
        pytest.xfail("Wine's driver refuses its shaders. DirectML takes all of its operators.")

    manifest = accelc.compile(model, target=target, engine=backend.route.engine, budget=0, out="artifact").manifest
    assert [(variant.status, variant.cpu_nodes) for variant in manifest.variants] == [("tuned", ())]
    sample = read_samples(Path("artifact", manifest.exports[0].samples))[-1]
    with accelc.load("artifact", target=target) as session:
        for name, array in session.run(sample.inputs).items():
            np.testing.assert_allclose(array, sample.outputs[name], atol=1e-4 * np.abs(sample.outputs[name]).max())
