"""Gradients and whole training steps on a GPU, against PyTorch and ONNX Runtime."""

import onnx_ir as ir
import pytest
import torch
from torch import nn

from accelc.graph.reference import in_this_process
from accelc.runtime.files import read_weights
from accelc.runtime.functions import Resident
from accelc.runtime.training.step import Stepper
from accelc.sources.options import SourceOptions
from accelc.training.options import TrainingOptions
from accelc.training.source import open_training
from training.test_gradient_rules import assert_close, differentiated
from training.test_pytorch_steps import dense, transformer


@pytest.mark.parametrize("operator", ["Conv", "Dropout", "GatherElements", "MaxPool", "Pow", "SoftmaxCrossEntropyLoss"])
def test_gradients_match_autograd(workshop, operator):
    model, feeds, expected = differentiated(operator, seed=0)
    ir.save(model, graph := workshop.folder / "graph.onnx")
    assert_close(workshop.load(workshop.build(graph)).run(feeds), expected, operator)


def convolutions():
    features = (nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    return nn.Sequential(*features, nn.Dropout(0.2), nn.Flatten(), nn.Linear(36, 3))


@pytest.mark.parametrize(
    ("network", "draw", "labels", "optimizer"),
    [
        (dense, lambda: torch.randn(4, 5), (4,), "adam"),
        (convolutions, lambda: torch.randn(4, 1, 6, 6), (4,), "rmsprop"),
        (lambda: transformer(dropout=0.1), lambda: torch.randint(11, (4, 5)), (4, 5), "sgd"),
    ],
    ids=["dense", "convolutions", "transformer"],
)
def test_steps_go_as_on_onnx_runtime(workshop, network, draw, labels, optimizer):
    torch.manual_seed(0)
    source = open_training(network(), draw(), SourceOptions(), TrainingOptions(optimizer=optimizer, lr=0.01))
    source.close()
    (export,) = source.exports
    state = read_weights(export.state.path)
    with in_this_process(export.graph) as reference:
        steppers = [
            Stepper(export.training, reference),
            Stepper(export.training, Resident(workshop.load(workshop.build(export.graph.file.path)))),
        ]
        for stepper in steppers:
            stepper.start(state)
        for number in (1, 2, 3):
            batch = {"input": (x := draw().numpy()), "x": x, "labels": workshop.random.integers(3, size=labels)}
            wanted, found = (stepper.step(batch, number, 0.01) for stepper in steppers)
            assert found == pytest.approx(wanted, rel=1e-4)
        wanted, found = (stepper.read("", export.training.state_names) for stepper in steppers)
    assert_close(found, wanted, "after three steps")
