import pytest

from accelc.runtime.compare import weaknesses
from accelc.sources.layouts import Layout
from accelc.sources.options import SourceOptions
from accelc.sources.origins import locate
from accelc.sources.samples import run_sample, varied_inputs

PYTORCH, TENSORFLOW = map(pytest.mark.xdist_group, ("sources-pytorch", "sources-tensorflow"))


@pytest.mark.parametrize(
    "name",
    [
        *[pytest.param(name, marks=PYTORCH) for name in ("mlp", "mobilenet")],
        *[pytest.param(name, marks=TENSORFLOW) for name in ("keras-mlp", "keras-resnet")],
    ],
)
def test_outputs_depend_on_inputs_under_seeded_weights(name):
    model = locate(name, SourceOptions()).load(None, SourceOptions())
    layout = Layout(model.inputs)
    with model.running() as run:
        assert not weaknesses([run_sample(run, layout, varied_inputs(layout, seed, {})) for seed in (1, 2)])
