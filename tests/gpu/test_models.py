"""Whole models on accelc's own GPU kernels, against their frameworks. `pytest --target` has deeper ones."""

import copy
from contextlib import closing
from functools import partial
from importlib import import_module

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import accelc
from accelc.engines.tvm.gpu import Gpu
from accelc.engines.tvm.gpu.rig import GpuRig
from accelc.engines.tvm.gpu.routines import tensors_of
from accelc.engines.tvm.search import best_schedules
from accelc.graph.fold import fold
from accelc.precision.accuracy import bound_for
from accelc.precision.reduce import reduce
from accelc.runtime.compare import DEFAULT_TOLERANCE, check
from accelc.runtime.launchers.submissions import EFFORT_FOR_EACH_UNIT
from accelc.sources.options import SourceOptions
from accelc.sources.source import open_source
from generative_models import compiled, decoder, greedy
from workshops import software_gpu


def shortened(name):
    """A built-in model and its inputs, with each kind of block but fewer repeats, which a software GPU is slow at."""
    torch.manual_seed(0)
    model, inputs = getattr(import_module(f"accelc_models.{name}"), name)()
    if name == "distilbert":
        del model.distilbert.transformer.layer[2:]
    elif name == "vit":
        del model.vit.layers[2:]
    elif name == "resnet18":
        model.layer1, model.layer2, model.layer3 = model.layer1[0], model.layer2[0], model.layer3[0].downsample
    elif name == "mobilenet":  # the first and the last stages, which still end on 7 by 7 pixels
        joint = nn.Conv2d(24, 96, 1, stride=2)
        model.features = nn.Sequential(*model.features[:4], joint, *model.features[14:16], *model.features[17:])
        inputs = (torch.randn(1, 3, 112, 112),)
    return model.eval(), inputs


def exported(model, inputs=None):
    with closing(open_source(model, inputs, SourceOptions())) as source:
        (export,) = source.exports
    return export


def folded(graph, folder):
    fold(model := graph.load())
    ir.save(model, folder / "folded.onnx", external_data="folded.bin")
    return folder / "folded.onnx"


def beside_its_test_on_windows(model):
    """The process that runs both exports it once."""
    return pytest.param(model, marks=pytest.mark.xdist_group("on_windows"))


@pytest.mark.parametrize("model", ["resnet18", *map(beside_its_test_on_windows, ("mobilenet", "distilbert")), "vit"])
def test_a_built_in_model_matches_pytorch_in_fp32_and_in_fp16(workshop, model):
    software_gpu(workshop.provider)  # before the download
    export, bound = exported(*shortened(model)), bound_for("fp16", None)
    in_fp16 = reduce(export, "fp16", bound, None, workshop.folder, 600)
    assert in_fp16.narrowing.narrow_layers > len(in_fp16.narrowing.float_layers)
    for graph, tolerance in ((export.graph, DEFAULT_TOLERANCE), (in_fp16.graph, bound.tolerance)):
        with closing(workshop.load(workshop.build(folded(graph, workshop.folder)))) as runner:
            verdict = check(runner.run, export.samples[:2], tolerance)
        print(f"largest error {verdict.error:.2g}")
        assert verdict.problem is None


def test_resnet_50_takes_at_most_80_launches_without_winograd(workshop):
    network = workshop.lower(folded(exported("resnet").graph, workshop.folder))
    for gpu in map(Gpu.typical, ("wgsl", "gfx1030", "gfx1100", "gfx90a", "sm_75", "sm_90")):
        schedules = best_schedules(network, rig := GpuRig(gpu), [], largest_winograd=1)
        launches = {launch.op: launch for launch in network.launches}
        phases = {
            op: rig.template(op).phases(schedules[op], tensors_of(one.tensors, one.weights))
            for op, one in launches.items()
        }
        assert sum(len(phases[launch.op]) for launch in network.launches) <= 80
        assert all(phase.effort < EFFORT_FOR_EACH_UNIT for each in phases.values() for phase in each)


RUN_ON_WINDOWS = """
import json, accelc
with accelc.load("out", target="dml") as session:
    print(json.dumps([session.engine, session.provider]))
"""
TRAIN_ON_WINDOWS = """
import json, numpy, accelc
with accelc.load_trainer("out", target="dml") as trainer, numpy.load("batch.npz") as batch:
    print(json.dumps([trainer.engine, trainer.provider, [trainer.step(dict(batch)) for _ in range(3)]]))
"""
GENERATE_ON_WINDOWS = """
import json, accelc
with accelc.load_generator("artifact", target="dml") as generator:
    print(json.dumps([generator.engine, generator.provider, generator.generate(range(3, 143), max_tokens=5).tokens]))
"""


@pytest.mark.xdist_group("on_windows")
@pytest.mark.filterwarnings("ignore::accelc.AccelcWarning")
def test_a_decoder_generates_on_direct3d(on_windows, tmp_path):
    compiled(model := decoder(num_hidden_layers=1), tmp_path, "dml", "tvm")
    assert on_windows("-c", GENERATE_ON_WINDOWS) == ["tvm", "d3d12", greedy(model, list(range(3, 143)), 5)]


@pytest.mark.xdist_group("on_windows")
@pytest.mark.filterwarnings("ignore::accelc.AccelcWarning")
@pytest.mark.parametrize("model", ["mobilenet", "distilbert"])
def test_a_model_that_wines_directml_refuses_runs_on_direct3d(on_windows, model):
    """A prepared variant opens only if it gives PyTorch's results on its samples."""
    accelc.compile(*shortened(model), target="dml", engine="tvm", out="out")
    assert on_windows("-c", RUN_ON_WINDOWS) == ["tvm", "d3d12"]


@pytest.fixture
def training():
    """A model, a batch, and the losses of three steps in PyTorch."""
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3)
    model = nn.Sequential(*convolutions, nn.GELU(), nn.Flatten(), nn.Linear(8 * 4 * 4, 5))
    images, labels = torch.randn(6, 3, 12, 12), torch.randint(5, (6,))
    twin, losses = copy.deepcopy(model), []
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.05, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(twin(images), labels)).backward()
        optimizer.step()
        losses.append(loss.item())
    options = {"train": True, "optimizer": "sgd", "lr": 0.05, "momentum": 0.9, "engine": "tvm", "budget": 0}
    batch = {"input": images.numpy(), "labels": labels.numpy()}
    return partial(accelc.compile, model, images, out="out", **options), batch, pytest.approx(losses, rel=1e-4)


def test_training_on_webgpu_follows_pytorch(training):
    software_gpu("vulkan")
    compile_for, batch, losses = training
    compile_for(target="webgpu")
    with accelc.load_trainer("out", target="webgpu") as trainer:
        assert (trainer.engine, trainer.tuned, [trainer.step(batch) for _ in range(3)]) == ("tvm", True, losses)


@pytest.mark.xdist_group("on_windows")
@pytest.mark.filterwarnings("ignore::accelc.AccelcWarning")
def test_training_on_direct3d_follows_pytorch(on_windows, training):
    compile_for, batch, losses = training
    compile_for(target="dml")
    np.savez("batch.npz", **batch)
    assert on_windows("-c", TRAIN_ON_WINDOWS) == ["tvm", "d3d12", losses]
