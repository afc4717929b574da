"""PyTorch's own step in a vendor's build. A stand-in for torch-directml computes on the CPU."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from accelc.runtime.errors import CheckError, UnavailableError
from accelc.runtime.training.check import batch_of
from accelc.runtime.training.recipe import EVALUATION
from accelc.sources.options import SourceOptions
from accelc.sources.origins import live_origin
from accelc.training.frameworks import torch_devices
from accelc.training.frameworks.pytorch import trace
from accelc.training.options import TrainingOptions
from accelc.training.source import open_training

pytestmark = pytest.mark.xdist_group("training")

FALLBACK = "The operator 'aten::lerp.Scalar_out' is not currently supported on the DML backend and will fall back"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.offsets = nn.Linear(5, 3), nn.BatchNorm1d(3), torch.ones(3)

    def forward(self, x):
        return self.norm(self.layer(x)) + torch.arange(3, device=x.device) + self.offsets


@pytest.fixture(scope="module")
def subject():
    model, x = Net().eval(), torch.randn(4, 5)
    (export,) = open_training(model, x, SourceOptions(), TrainingOptions()).exports
    return live_origin(model).load(x, SourceOptions()), export


@pytest.fixture
def directml_stand_in(monkeypatch):
    module = SimpleNamespace(
        device_count=lambda: 2, device_name=["Intel\0", "Radeon\0"].__getitem__, device=lambda _: "cpu"
    )
    monkeypatch.setitem(sys.modules, "torch_directml", module)
    monkeypatch.setattr(torch_devices, "package_version", lambda _: "1")
    return torch_devices.OnDevice("directml", "Radeon", 0)


def test_a_step_is_checked_and_timed_and_its_fallbacks_are_reported(subject, directml_stand_in, monkeypatch):
    (model, export), step = subject, torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: warnings.warn(FALLBACK, stacklevel=1) or step(self))
    traced = trace(model, export.samples[0].inputs, export.training)
    assert directml_stand_in.describe()[0] == "Radeon"
    assert directml_stand_in.load(traced, export.samples, export.training) == {"aten::lerp.Scalar_out": 1}
    assert len(directml_stand_in.time(3)) == 3
    traced.state["norm.bias"][0] += 1
    with pytest.raises(CheckError, match="Wrong result"):
        directml_stand_in.load(traced, export.samples, export.training)


class Noisy(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.first, self.noise, self.last = nn.Linear(4, 4), noise, nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.noise(self.first(x).tanh()).flatten(1))


class DropPath(nn.Module):
    def forward(self, x):
        return x * x.new_empty(x.shape[0], 1, 1).bernoulli_(0.5) if self.training else x


@pytest.mark.parametrize(
    "noise",
    [lambda: nn.Dropout(0.5), lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.5, batch_first=True), DropPath],
    ids=["dropout", "attention", "own draws"],
)
def test_a_wrong_device_fails_although_the_model_draws_random_numbers(noise, directml_stand_in, monkeypatch):
    torch.manual_seed(0)
    model, x = Noisy(noise()).eval(), torch.randn(8, 2, 4)
    (export,) = open_training(model, x, SourceOptions(), TrainingOptions()).exports
    traced = trace(live_origin(model).load(x, SourceOptions()), export.samples[0].inputs, export.training)
    directml_stand_in.load(traced, export.samples, export.training)
    losses = [directml_stand_in._call() for _ in range(4)]
    assert max(losses) - min(losses) > 0.01  # what is timed still draws
    with Operators() as steady:  # a GPU draws dropout's masks inside kernels of its own, so the check must draw none
        torch_devices.steady_loss(traced, "cpu", batch_of(export.samples[0].inputs), export.training)
    assert any("bernoulli" in name for name in steady.names) == (noise is DropPath)
    with WrongTanh(), pytest.raises(CheckError, match="Wrong result"):
        directml_stand_in.load(traced, export.samples, export.training)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(str(func))
        return func(*args, **(kwargs or {}))


class WrongTanh(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return args[0].sigmoid() if func is torch.ops.aten.tanh.default else func(*args, **(kwargs or {}))


def test_inference_is_checked_too(subject, directml_stand_in):
    model, export = subject
    traced = trace(model, export.samples[0].inputs, None)
    assert directml_stand_in.load(traced, export.functions[EVALUATION].samples, None) == {}
    traced.state["norm.running_mean"] += 1
    with pytest.raises(CheckError, match="Wrong result"):
        directml_stand_in.load(traced, export.functions[EVALUATION].samples, None)


def test_tensors_that_the_model_makes_move_with_it(subject):
    model, export = subject
    traced = trace(model, export.samples[0].inputs, export.training)
    arguments = [torch.tensor(array).to("meta") for array in (export.samples[0].inputs["x"], *traced.state.values())]
    with torch.jit.optimized_execution(False):
        assert torch_devices._moved(traced.program, torch.device("meta"))(*arguments)[0].device.type == "meta"


@pytest.mark.skipif(bool(torch.version.hip), reason="this PyTorch is built for ROCm")
def test_without_the_vendors_build_it_says_how_to_get_one():
    with pytest.raises(UnavailableError, match="accelc setup torch-rocm"):
        torch_devices.OnDevice("rocm", None, 0)
