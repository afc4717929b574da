"""Steps whose products are in fp16 or bf16."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import accelc
from accelc.graph.reference import in_this_process
from accelc.graph.store import save_graph
from accelc.precision.half import emulate
from accelc.precision.mixed import _mixed
from accelc.runtime.devices import BF16, cpu_features
from accelc.runtime.files import read_weights
from accelc.runtime.functions import HEADROOM, Resident
from accelc.runtime.training.recipe import LOSS, WEIGHT
from accelc.runtime.training.scaling import LOSS_SCALE
from accelc.runtime.training.step import Stepper
from accelc.sources.options import SourceOptions
from accelc.training.options import TrainingOptions
from accelc.training.source import open_training
from toolkit import in_process
from workshops import software_gpu

pytestmark = pytest.mark.xdist_group("mixed-precision")


def network(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), *more, nn.Flatten(), nn.Linear(16, 3))


def batch(seed, size=1.0):
    random = np.random.default_rng(seed)
    return {"input": size * random.standard_normal((8, 1, 4, 4), np.float32), "labels": random.integers(3, size=8)}


@pytest.fixture
def in_fp16(tmp_path, monkeypatch):
    monkeypatch.setattr("accelc.precision.mixed.scratch_folder", lambda: tmp_path)

    def make(model, example, **recipe):
        source = open_training(model, example, SourceOptions(), TrainingOptions(**recipe), reduced=["fp16"])
        source.close()
        (export,) = source.exports
        return export, _mixed(export, "fp16", None, tmp_path)

    return make


@pytest.mark.parametrize("recipe", [{"optimizer": "sgd", "weight_decay": 0.1}, {"clip_norm": 0.1, "accumulate": 2}])
def test_it_follows_fp32_with_the_same_dropout_and_retakes_what_overflows(in_fp16, recipe, tmp_path):
    export, function = in_fp16(network(nn.Dropout(0.3)), torch.randn(8, 1, 4, 4), **recipe)
    assert function.narrowing.narrow_layers == 5
    emulate(rounding := function.graph.load())
    with in_this_process(export.graph) as wide, in_this_process(save_graph(rounding, tmp_path)) as narrow:
        steppers = Stepper(export.training, wide), Stepper(export.training.in_precision("fp16"), narrow)
        steppers[1].scale.value = 2.0**24
        for stepper in steppers:
            stepper.start(read_weights(export.state.path))
        losses = [[stepper.step(batch(number), number, 0.02) for number in range(1, 9)] for stepper in steppers]
        statistics = [stepper.read(WEIGHT, ["1.running_var"])["1.running_var"] for stepper in steppers]
    np.testing.assert_allclose(*losses, rtol=0.01)
    np.testing.assert_allclose(*statistics, rtol=0.01)
    assert losses[0] != losses[1]
    assert steppers[1].scale.value <= 2.0**16


def test_values_beyond_fp16_are_named(in_fp16):
    model = nn.Linear(4, 3)
    nn.init.constant_(model.weight, 1e5)
    with pytest.raises(accelc.CheckError, match=r"products in fp16, in step 1, the loss"):
        in_fp16(model, torch.randn(8, 4), loss="mse", lr=1e-9)


class Saturating:
    """A device that rounds an overflow down to the largest number, and whose state counts its steps."""

    upload = upload_cache = download = staticmethod(np.array)

    def __init__(self, length):
        self.length = length

    def run_on_device(self, feeds):
        headroom = 65_504 - np.minimum(65_504, self.length * feeds[LOSS_SCALE])
        return {LOSS: np.ones(1), HEADROOM: headroom, "next/count": feeds["count"] + 1}


def test_the_scale_falls_and_rises_without_any_infinity(stepper_of):
    training = stepper_of(network(), torch.randn(8, 1, 4, 4)).training.in_precision("fp16")
    stepper = Stepper(training, Resident(device := Saturating(100.0)))
    stepper.device.put({"count": np.zeros(1)})
    stepper.step(batch(0), 1, 0.1)
    assert stepper.scale.value == 256
    device.length = 20.0
    for number in range(2, 401):
        stepper.step(batch(0), number, 0.1)
    assert (stepper.scale.value, stepper.device.get(["count"])["count"]) == (1024, 400)
    device.length = np.nan
    with pytest.raises(accelc.CheckError, match="do not fit in fp16 at any scale"):
        stepper.step(batch(0), 401, 0.1)
    assert (stepper.scale.value, stepper.device.get(["count"])["count"]) == (1024, 400)


@pytest.mark.parametrize(("target", "precision"), [("webgpu", "fp16"), ("cpu", "bf16")])
def test_it_trains_resumes_and_packs(target, precision, tmp_path, monkeypatch):
    if target == "webgpu":
        software_gpu("vulkan")
    elif BF16 not in cpu_features():
        pytest.skip("this processor has no AVX-512 BF16")
    monkeypatch.chdir(tmp_path)
    twin = copy.deepcopy(model := network())
    options = {"target": target, "engine": "tvm", "budget": 0, "optimizer": "sgd", "lr": 0.1, "out": "step"}
    artifact = accelc.compile(model, torch.randn(8, 1, 4, 4), train=True, precision=precision, **options)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    with artifact.load_trainer(precision=precision) as trainer, artifact.load_trainer(precision=precision) as resumed:
        assert trainer.precision == precision
        for seed in range(4):
            x, y = map(torch.tensor, batch(seed).values())
            (loss := nn.functional.cross_entropy(twin(x), y)).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert trainer.step(batch(seed)) == pytest.approx(loss.item(), rel=0.01)
        trainer.save("checkpoint")
        resumed.restore("checkpoint")
        assert [trainer.step(batch(seed)) for seed in (5, 6)] == [resumed.step(batch(seed)) for seed in (5, 6)]
        assert trainer.evaluate(batch(7))["loss"] == resumed.evaluate(batch(7))["loss"]
    np.savez("rows.npz", **batch(0))
    assert f"products are in {precision}" in in_process("inspect", "step").output
    in_process("verify", "step")
    in_process("pack", "step", "--precision", precision, "-o", "step.zip")
    done = in_process("train", "step.zip", "--data", "rows.npz", "-o", "weights.npz", "--json")
    assert json.loads(done.stdout)["precision"] == precision
