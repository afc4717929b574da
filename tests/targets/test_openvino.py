import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from accelc.runtime.errors import EngineError, InputError
from accelc.runtime.runner import Plan, runner_class
from conformance.models import Case, ints


def load(case, folder="模型 é", **settings):
    Path(folder).mkdir(exist_ok=True)
    case.save(Path(folder, "model.onnx"))
    return runner_class("openvino", "openvino")(
        Path(folder), Plan("openvino", "openvino", "model.onnx", settings=settings)
    )


def test_outputs_keep_their_names_and_inputs_their_values_whatever_is_merged_or_unused():
    case = Case.parse(
        """(float[4] x, float unused, float by, bool[4] flags) => (z, a, same, total, kept, negated) {
            z = Mul(x, by)
            a = Identity(z)
            same = Identity(x)
            total = ReduceSum<keepdims = 0>(x)
            kept = NonZero(flags)
            negated = Not(flags)
        }"""
    )
    runner, all_feeds = load(case), [case.feeds(seed) for seed in range(3)]
    all_feeds[0]["x"].flags.writeable = False
    for seed, outputs in enumerate([runner.run(feeds) for feeds in all_feeds]):
        case.assert_right(outputs, case.feeds(seed))
        assert not np.shares_memory(outputs["same"], all_feeds[seed]["x"])
        np.testing.assert_equal(all_feeds[seed], case.feeds(seed))


def test_an_operator_that_it_lacks_is_named():
    with pytest.raises(EngineError, match="OpenVINO has no operator Det"):
        load(Case.parse("(float[2, 2] x) => (y) { y = Det(x) }"))


def test_integers_that_it_would_cut_short_are_refused():
    with pytest.raises(InputError, match="beyond 32 bits"):
        load(Case.parse("(int64[1] x) => (y) { y = Add(x, x) }")).run({"x": ints(2**40)})


def test_it_loads_without_telemetry_or_a_framework():
    code = "import sys, accelc.runtime.runners.openvino; print(*(name.partition('.')[0] for name in sys.modules))"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded & {"openvino", "openvino_telemetry", "torch", "tensorflow"} == {"openvino"}
