"""A training artifact: tuning it, and `accelc.load_trainer`."""

import json
import subprocess
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import accelc
from accelc.runtime.functions import Traffic
from accelc.runtime.runner import runner_class
from accelc.runtime.runners.ort_buffers import Binding
from accelc.runtime.training import loading
from accelc.targets.environments import WorkerHost
from accelc.targets.registry import parse_target
from accelc.targets.survey import survey
from accelc.tuning.search import Search
from accelc.workers.interpreter import THIS_PYTHON
from target_options import missing
from toolkit import edit_manifest

pytestmark = pytest.mark.xdist_group("training")


def same(weights, others):
    return list(weights) == list(others) and all(np.array_equal(weights[name], others[name]) for name in weights)


def load_into(model, weights):
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return model.eval()


def test_weights_and_evaluation_are_the_source_models(digits_artifact, digits_net, batches):
    with accelc.load_trainer(digits_artifact) as trainer:
        assert [str(spec) for spec in trainer.inputs] == ["x: float32 [16, 1, 8, 8]", "labels: int64 [16]"]
        assert same(trainer.weights(), {name: tensor.numpy() for name, tensor in digits_net.state_dict().items()})
        for seed in range(2):
            trainer.step(batches(seed))
            model, batch = load_into(digits_net, trainer.weights()), batches(9, rows=37)
            expected, outputs = model(torch.tensor(batch["x"])).detach(), trainer.evaluate(batch)
            np.testing.assert_allclose(outputs["output"], expected, atol=1e-5)
            loss = torch.nn.functional.cross_entropy(expected, torch.tensor(batch["labels"]))
            assert outputs["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert model.features[1].num_batches_tracked == 2
        assert list(trainer.evaluate({"x": batch["x"]})) == ["output"]
        trainer.set_weights({"head.weight": np.zeros((10, 256), np.float32), "head.bias": np.ones(10, np.float32)})
        assert (trainer.evaluate(batch)["output"] == 1).all()
        assert trainer.step(batches(0)) == pytest.approx(np.log(10))
    with pytest.raises(accelc.InputError, match="closed"):
        trainer.step(batches(0))


def test_a_restored_trainer_goes_on_exactly_dropout_included(digits_artifact, batches):
    first, second = accelc.load_trainer(digits_artifact), accelc.load_trainer(digits_artifact)
    first.step(batches(0))
    first.save("state", {"epoch": 3})
    assert second.restore("state") == {"epoch": 3}
    assert [first.step(batches(seed)) for seed in (1, 2)] == [second.step(batches(seed)) for seed in (1, 2)]
    assert same(first.weights(), second.weights())
    Path("cut").write_bytes(Path("state").read_bytes()[:-999])
    with pytest.raises(accelc.InputError, match="cut is damaged"):
        second.restore("cut")
    assert same(first.weights(), second.weights())


def test_a_bad_batch_is_refused_and_changes_nothing(digits_artifact, batches):
    trainer, good = accelc.load_trainer(digits_artifact), batches(0)
    before = trainer.weights()
    for batch, message in [
        ({"x": good["x"]}, "'labels' is missing"),
        (good | {"x": good["x"].astype(float)}, "should be float32"),
        (good | {"labels": good["labels"][:3]}, r"should be int64 \[16\]"),
        (good | {"labels": np.full(16, 10)}, "has 10 in row 0, and the model has 10 classes"),
        (batches(0, rows=17), "takes 1 to 16"),
    ]:
        with pytest.raises(accelc.InputError, match=message):
            trainer.step(batch)
    with pytest.raises(accelc.CheckError, match="not finite"):
        trainer.step(good | {"x": np.full_like(good["x"], np.inf)})
    with pytest.raises(accelc.InputError, match=r"no weight 'head\.wieght'"):
        trainer.set_weights({"head.bias": np.zeros(10, np.float32), "head.wieght": 0})
    assert trainer.steps == 0
    assert same(trainer.weights(), before)


def test_each_kind_of_artifact_points_to_its_own_loader(digits_artifact, dense_artifact):
    with pytest.raises(accelc.InputError, match="load_trainer"):
        accelc.load(digits_artifact)
    with pytest.raises(accelc.InputError, match="--train"):
        accelc.load_trainer(dense_artifact)
    with pytest.raises(accelc.InputError, match="no variant for batches of 8; it has 16"):
        accelc.load_trainer(digits_artifact, batch=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.1}, "--lr is for use with --train"),
        ({"train": True, "optimizer": "adma"}, "adam"),
        ({"train": True, "lr": float("nan")}, "--lr must be above zero"),
        ({"train": True, "momentum": 1}, "below one"),
        ({"train": True, "dynamic": "x:0"}, "--dynamic cannot be used with --train"),
    ],
)
def test_a_bad_recipe_is_refused(options, message):
    with pytest.raises(accelc.InputError, match=message):
        accelc.compile("mlp", target="cpu", engine="ort", **options)


def test_on_another_device_the_step_is_checked_before_it_is_used(digits_artifact, batches, monkeypatch):
    tuned = accelc.load_trainer(digits_artifact)
    edit_manifest(digits_artifact, lambda manifest: manifest["variants"][0]["tuned_on"].update(name="another"))
    moved = accelc.load_trainer(digits_artifact)
    assert moved.tuned
    assert moved.step(batches(0)) == tuned.step(batches(0))
    right = runner_class("ort", "cpu").run_on_device

    def forgetful(self, feeds):
        return right(self, feeds) | {"next/momentum/head.weight": feeds["momentum/head.weight"]}

    monkeypatch.setattr(runner_class("ort", "cpu"), "run_on_device", forgetful)
    with pytest.raises(accelc.CheckError, match=r"the change in 'head\.weight' is off"):
        accelc.load_trainer(digits_artifact)


def test_a_trainer_in_a_worker_and_the_artifacts_own_runtime_agree_with_this_one(digits_artifact, batches):
    here = accelc.load_trainer(digits_artifact)
    losses = [here.step(batches(0)) for _ in range(2)]
    with loading.load_trainer(digits_artifact, hosts=lambda *_: [WorkerHost(THIS_PYTHON)]) as there:
        assert [there.step(batches(0)) for _ in range(2)] == losses
        assert same(there.weights(), here.weights())
    np.savez("batch.npz", **batches(0))
    code = (
        "import sys, numpy; sys.modules.update(accelc=None, onnx=None, torch=None); sys.path.insert(0, 'digits');"
        "from accelc_runtime.training.loading import load_trainer; trainer = load_trainer('digits');"
        "print([trainer.step(dict(numpy.load('batch.npz'))) for _ in range(2)])"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-B", "-c", code])) == losses


def test_tune_prepares_for_directml_and_keeps_the_other_variant(digits_artifact, batches):
    with pytest.warns(accelc.AccelcWarning, match="prepared"):
        variants = accelc.tune(digits_artifact, target="dml").variants
    assert [(item.target, item.status, item.cpu_nodes) for item in variants] == [
        ("cpu", "tuned", ()),
        ("dml", "prepared", ()),
    ]
    assert "loss" in accelc.load_trainer(digits_artifact, "cpu").evaluate(batches(0))


def test_the_tuner_tries_the_other_form_of_convolution(digits_artifact, monkeypatch):
    tweaks = Search._tweaks
    monkeypatch.setattr(Search, "_tweaks", lambda search: islice(tweaks(search), 1))
    measured = accelc.tune(digits_artifact, engine="ort", budget="1h", fresh=True).variants[0].measurements
    outcomes = [measured.winner, *measured.finalists, *measured.eliminated]
    assert {(outcome.label, outcome.status) for outcome in outcomes} == {("default", "ok"), ("patches", "ok")}


def require(target):
    if not survey(*parse_target(target)).working:
        missing(f"There is no {target} device.")


def assert_trains_on(target, artifact, batch_of, crossed):
    """As on the CPU, while only the batch, a few numbers and the loss cross. The engine's hooks count in `crossed`."""
    with accelc.load_trainer(artifact, "cpu") as cpu, accelc.load_trainer(artifact, target) as device:
        device.step(batch_of(0), lr=0)
        cpu.step(batch_of(0), lr=0)
        for seed in range(10):
            expected, before = cpu.step(batch := batch_of(seed)), device.traffic
            crossed.clear()
            assert device.step(batch) == pytest.approx(expected, rel=2e-3)
            assert 0 < crossed["in"] - sum(array.nbytes for array in batch.values()) <= 4 * device.training.batch + 64
            assert crossed["out"] == 4
            assert device.traffic == Traffic(before.uploaded + crossed["in"], before.downloaded + 4)
        assert device.evaluate(batch)["loss"] == pytest.approx(cpu.evaluate(batch)["loss"], rel=5e-3)


def test_webgpu_trains_with_its_state_on_the_device(digits_artifact, batches, monkeypatch):
    require("webgpu")
    (variant,) = accelc.tune(digits_artifact, target="webgpu", budget=0).new_variants
    assert (variant.status, variant.cpu_nodes) == ("tuned", ())
    crossed, run, read = Counter(), Binding.run, Binding.read

    def on_host(values):
        return sum(value.tensor_size_in_bytes() for value in values.values() if value.device_name() == "cpu")

    def counted_run(binding, feeds):
        outputs = run(binding, feeds)
        crossed.update({"in": on_host(feeds), "out": on_host(outputs)})
        return outputs

    monkeypatch.setattr(Binding, "run", counted_run)
    monkeypatch.setattr(
        Binding, "read", lambda *given: crossed.update(out=given[1].tensor_size_in_bytes()) or read(*given)
    )
    assert_trains_on("webgpu", digits_artifact, batches, crossed)


def test_opencl_trains_with_its_state_on_the_device(monkeypatch):
    require("opencl")
    from tinygrad.runtime.ops_cl import CLAllocator as Memory

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 32, bias=False), torch.nn.ReLU(), torch.nn.Linear(32, 2, bias=False))
    options = {"target": ["cpu", "opencl"], "budget": 0, "loss": "mse", "optimizer": "sgd", "momentum": 0.9}
    artifact = accelc.compile(model, torch.randn(4, 6), train=True, **options)
    assert artifact.path == Path("artifacts/sequential-train")

    def batch_of(seed):
        random = np.random.default_rng(seed)
        return {"input": random.random((4, 6), np.float32), "labels": random.random((4, 2), np.float32)}

    crossed, copy_in, copy_out = Counter(), Memory._copyin, Memory._copyout
    monkeypatch.setattr(Memory, "_copyin", lambda *given: crossed.update({"in": given[2].nbytes}) or copy_in(*given))
    monkeypatch.setattr(Memory, "_copyout", lambda *given: crossed.update(out=given[1].nbytes) or copy_out(*given))
    assert_trains_on("opencl", artifact, batch_of, crossed)
