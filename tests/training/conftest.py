import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn

import accelc
from accelc.graph.reference import in_this_process
from accelc.runtime.files import read_weights
from accelc.runtime.training.step import Stepper
from accelc.sources.options import SourceOptions
from accelc.training.options import TrainingOptions
from accelc.training.source import open_training


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """On models this small, a second thread only spins."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def stepper_of():
    """Makes a model's step, which checks it against its framework, and starts that on the CPU without tuning."""

    def make(model, example=None, options=None, **recipe):
        source = open_training(model, example, options or SourceOptions(), TrainingOptions(**recipe))
        source.close()
        (export,) = source.exports
        stepper = Stepper(export.training, stack.enter_context(in_this_process(export.graph)))
        stepper.start(read_weights(export.state.path))
        return stepper

    with ExitStack() as stack:
        yield make


class DigitsNet(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2),
            nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.Dropout(0.1),
        )  # fmt: skip
        self.head = nn.Linear(256, 10)

    def forward(self, x):
        return self.head(self.features(x).flatten(1))


@pytest.fixture
def digits_net():
    return DigitsNet()


@pytest.fixture(scope="session")
def _compiled_digits(tmp_path_factory, _own_home):
    folder = tmp_path_factory.mktemp("digits")
    options = {"target": "cpu", "engine": "ort", "budget": 0, "out": folder / "artifact", "logs": folder / "logs"}
    return accelc.compile(DigitsNet(), torch.randn(16, 1, 8, 8), train=True, lr=0.003, **options).path


@pytest.fixture
def digits_artifact(_compiled_digits, tmp_path):
    return shutil.copytree(_compiled_digits, tmp_path / "digits")


@pytest.fixture
def batches():
    """Rows for `DigitsNet`, by seed."""

    def make(seed, rows=16):
        random = np.random.default_rng(seed)
        return {"x": random.random((rows, 1, 8, 8), np.float32), "labels": random.integers(10, size=rows)}

    return make
