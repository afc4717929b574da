"""A Keras model on its way to another build of TensorFlow. This one's CPU plays that build's device."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from accelc.runtime.errors import CheckError, UnavailableError
from accelc.runtime.training.check import THE_LOSS
from accelc.sources.options import SourceOptions
from accelc.sources.source import open_source
from accelc.training.frameworks import traced
from accelc.training.options import TrainingOptions
from accelc.training.source import open_training

pytestmark = pytest.mark.xdist_group("sources-tensorflow")


@pytest.fixture(scope="module")
def devices():
    return pytest.importorskip("accelc.training.frameworks.tensorflow_devices", exc_type=ImportError)


def saved_from(*layers, train=False):
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((5,), name="x"), keras.layers.Dense(6, "tanh"), *layers])
    options = SourceOptions(batch=(4,))
    source = open_training(model, None, options, TrainingOptions()) if train else open_source(model, None, options)
    sample = source.exports[0].samples[0]
    return source.saved(sample.inputs), sample.outputs


@pytest.fixture(scope="module")
def inference(devices):
    return saved_from()


@pytest.mark.parametrize("xla", [False, True])
def test_inference_is_checked_and_timed(devices, inference, xla):
    (saved, expected), device = inference, devices.OnDevice("cpu", ["CPU"], 0, xla)
    assert device.load(saved, expected, 0.0, False) == {}
    assert len(device.time(3)) == 3
    with pytest.raises(CheckError, match="Wrong result"):
        device.load(saved, {name: array + 0.01 for name, array in expected.items()}, 0.0, False)


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_step_moves_the_weights_and_a_wrong_loss_fails_even_with_dropout(devices, rate):
    import keras

    saved, expected = saved_from(keras.layers.Dropout(rate), keras.layers.Dense(3), train=True)
    device = devices.OnDevice("cpu", ["CPU"], 0, False)
    device.load(saved, expected, 0.0, False)
    before = [variable.numpy() for variable in device._loaded.state]
    device.time(2)
    assert sum(not np.array_equal(*pair) for pair in zip(before, device._loaded.state, strict=True)) > 8  # Adam's too
    assert (saved.steady_loss is None) == (rate == 0)
    wrong = replace(saved, steady_loss=saved.steady_loss and saved.steady_loss + 0.01)
    with pytest.raises(CheckError, match="Wrong result"):
        device.load(wrong, {THE_LOSS: expected[THE_LOSS] + 0.01}, 0.0, False)


@pytest.mark.parametrize("xla", [False, True])
def test_a_silent_cpu_is_unavailable(devices, inference, xla):
    """TensorFlow takes the name of a GPU that it lacks without a word."""
    with pytest.raises(UnavailableError, match="ran none of the model on Radeon"):
        devices.OnDevice("rocm", ["Radeon"], 0, xla).load(*inference, 0.0, False)
    with pytest.raises(UnavailableError, match="finds no rocm device 0"):
        devices.OnDevice("rocm", [], 0, xla)


def test_what_xla_cannot_compile_is_unavailable_and_runs_without_it(devices):
    import keras

    resized = keras.layers.Reshape((2, 3, 1)), keras.layers.Resizing(4, 4, "bicubic")
    saved, expected = saved_from(*resized)
    with pytest.raises(UnavailableError, match=r"XLA cannot compile it.*ResizeBicubic"):
        devices.OnDevice("cpu", ["CPU"], 0, True).load(saved, expected, 0.0, False)
    assert devices.OnDevice("cpu", ["CPU"], 0, False).load(saved, expected, 0.0, False) == {}


@pytest.mark.parametrize("provider", ["rocm", "directml"])
def test_without_the_vendors_build_it_says_how_to_get_one(devices, provider):
    with pytest.raises(UnavailableError, match=f"accelc setup tensorflow-{provider}"):
        devices.start_devices(provider)


def test_directmls_adapter_is_found_by_the_name_in_its_log():
    line = "2026-01-01 12:00:00.0: I tensorflow/c/logging.cc:34] DirectML: creating device on adapter {} ({})\r\n"
    log = line.format(0, "AMD Radeon RX 7900 XTX") + line.format(1, "Intel(R) UHD Graphics")
    worker = SimpleNamespace(call=lambda *_: ["DML", "DML"], output=lambda: log, keep=lambda _, *given: given)
    _, names, index, _ = traced.open_device(worker, "tensorflow", "directml", "Intel(R) UHD Graphics", 0)
    assert (names, index) == (["AMD Radeon RX 7900 XTX", "Intel(R) UHD Graphics"], 1)


def test_all_that_its_worker_imports_is_fit_for_python_3_10():
    code = (
        "import sys, unittest.mock as mock\n"
        "sys.modules |= dict.fromkeys(['tensorflow', 'tensorflow.python.eager'], mock.Mock())\n"
        "import accelc.workers.server, accelc.runtime.memory, accelc.training.frameworks.tensorflow_devices\n"
        "print(*(each.__file__ for name, each in sys.modules.items() if name.startswith('accelc')), sep='\\n')"
    )
    files = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert len(files) > 10
    check = [sys.executable, "-m", "ruff", "check", "--no-cache", "--target-version", "py310", "--select", "F", *files]
    assert subprocess.run(check, check=False).returncode == 0
    newer = re.compile(r"import .*\b(Self|TypeVarTuple|Never|StrEnum|UTC|tomllib)\b|\.add_note\(|\baction=")
    assert [file for file in files if newer.search(Path(file).read_text(encoding="utf-8"))] == []
