"""Steps that take a script's own loss and optimiser, against the script."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F  # noqa: N812

import accelc
from accelc.data.augment import Augmenter
from accelc.runtime.tensors import TensorSpec
from accelc.runtime.training.recipe import WEIGHT
from accelc.runtime.training.step import out_of_range
from accelc.training.schedules import Schedule
from toolkit import in_process
from training.test_pytorch_steps import Net, dense

pytestmark = pytest.mark.xdist_group("own-recipes")
CLASS_WEIGHTS = torch.tensor([1.0, 3.0, 0.5])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def classes(rows):
    return torch.randint(3, (rows,))


def assert_follows(stepper, model, optimizer, loss, labels=classes, shape=(5,), clip_norm=None, accumulate=1):
    """For nine steps, some of them short, with all learning rates falling together."""
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    name = next(each for each in stepper.training.step_inputs if each in ("x", "input"))
    trained = [weight for group in optimizer.param_groups for weight in group["params"]]
    for number in range(1, 10):
        x = torch.randn(stepper.training.batch - (number % 4 == 0), *shape)
        (value := loss(model(x), y := labels(len(x)))).div(accumulate).backward()
        ours = stepper.step({name: x.numpy(), "labels": y.numpy()}, number, schedule.get_last_lr()[0])
        assert ours == pytest.approx(value.item(), rel=1e-3), number
        if number % accumulate == 0:
            nn.utils.clip_grad_norm_(trained, clip_norm or np.inf)
            optimizer.step(), optimizer.zero_grad(), schedule.step()
    for name, weight in stepper.read(WEIGHT, stepper.training.trained).items():
        np.testing.assert_allclose(weight, model.state_dict()[name], atol=2e-4, rtol=1e-3, err_msg=name)


def focal(scores, labels):
    each = F.cross_entropy(scores, labels, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


@pytest.mark.parametrize(
    ("loss", "labels", "kind", "settings", "extras"),
    [
        (nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1), classes, optim.AdamW, {"betas": (0.8, 0.9)}, {}),
        (focal, classes, optim.SGD, {"momentum": 0.8, "nesterov": True}, {"clip_norm": 0.2}),
        (nn.HuberLoss(), lambda rows: torch.randn(rows, 3), optim.Adam, {"eps": 1e-3}, {"accumulate": 3}),
        (nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS), lambda rows: torch.rand(rows, 3), optim.RMSprop, {}, {}),
    ],
    ids=["weighted", "focal", "huber", "bce"],
)
@pytest.mark.filterwarnings("error::accelc.AccelcWarning")
def test_a_loss_and_an_optimiser_with_groups_go_as_in_the_script(stepper_of, loss, labels, kind, settings, extras):
    model = dense()
    groups = [{"params": model[3].parameters()}, {"params": model[0].parameters(), "lr": 0.005, "weight_decay": 0.3}]
    optimizer = kind(groups, lr=0.02, **settings)
    stepper = stepper_of(model, torch.randn(6, 5), loss=loss, optimizer=optimizer, **extras)
    assert {*stepper.training.trained} == {"0.weight", "3.weight", "3.bias"}
    assert_follows(stepper, model, optimizer, loss, labels, **extras)


def test_the_label_that_a_loss_ignores_is_not_out_of_range(stepper_of):
    model, loss = dense(), nn.CrossEntropyLoss(ignore_index=255, label_smoothing=0.1)
    stepper = stepper_of(model, torch.randn(6, 5), loss=loss, optimizer="sgd", lr=0.2)
    assert out_of_range("labels", np.array([0, 255]), stepper.training) is None
    assert "has -100" in out_of_range("labels", np.array([0, -100]), stepper.training)
    labels = torch.tensor([0, 255, 2, 1, 255, 1])
    assert_follows(stepper, model, optim.SGD(model.parameters(), 0.2), loss, lambda rows: labels[:rows])


def test_the_options_by_name_are_pytorchs(stepper_of):
    extras, model = {"clip_norm": 0.3, "accumulate": 2}, dense()
    stepper = stepper_of(
        model, torch.randn(6, 5), optimizer="sgd", lr=0.2, class_weights="1; 3, 0.5", label_smoothing=0.2, **extras
    )
    loss = nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.2)
    assert_follows(stepper, model, optim.SGD(model.parameters(), 0.2), loss, **extras)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_follow_pytorch(stepper_of, kind):
    layers = {"cells": kind(4, 6, num_layers=2, batch_first=True, bidirectional=True), "head": nn.Linear(12, 3)}
    model = Net(lambda x, cells, head: head(cells(x)[0][:, -1]), **layers)
    stepper = stepper_of(model, torch.randn(4, 3, 4), optimizer="sgd", lr=0.2)
    assert_follows(stepper, model, optim.SGD(model.parameters(), 0.2), F.cross_entropy, shape=(3, 4))


def test_dropout_between_recurrent_layers_passes_the_check_against_pytorch(stepper_of):
    model = Net(lambda x, cells: cells(x)[1][0][-1], cells=nn.LSTM(4, 3, num_layers=2, dropout=0.5, batch_first=True))
    assert "step/seed" in stepper_of(model, torch.randn(4, 5, 4)).training.step_inputs


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (lambda weights: {"optimizer": optim.Adagrad(weights)}, "cannot take Adagrad"),
        (lambda weights: {"optimizer": optim.Adam(weights, amsgrad=True)}, "optimiser's amsgrad"),
        (lambda weights: {"optimizer": optim.SGD(weights), "lr": 0.1}, "has its own lr"),
        (lambda _: {"optimizer": optim.SGD(dense().parameters())}, "not this model's"),
        (lambda _: {"optimizer": optim.Adam}, "is the class Adam"),
        (lambda weights: {"loss": lambda *given: focal(*given) + weights[0].norm()}, "The loss reads weights"),
        (lambda _: {"optimizer": "model"}, "is for Keras"),
        (lambda _: {"loss": nn.CrossEntropyLoss(reduction="none")}, "must give one number"),
        (lambda _: {"class_weights": [1, 2]}, "has 2 numbers, and the model has 3 classes"),
        (lambda _: {"class_weights": "1,-2,x"}, "numbers from zero up"),
        (lambda _: {"loss": "mse", "label_smoothing": 0.1}, "for --loss cross-entropy"),
        (lambda _: {"accumulate": 0}, "from 1 up"),
        (lambda _: {"loss": "own"}, "--loss cannot be"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(stepper_of, recipe, words):
    with pytest.raises(accelc.InputError, match=words):
        stepper_of(model := dense(), torch.randn(6, 5), **recipe([*model.parameters()]))


@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_gradient_penalty_is_refused_as_one(stepper_of, only_in_training):
    def penalised(x, critic):
        score = critic(x := x.clone().requires_grad_()).tanh().sum()
        if only_in_training and not critic.training:
            return score
        return score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()

    with pytest.raises(accelc.InputError, match="as a gradient penalty does"):
        stepper_of(Net(penalised, critic=nn.Linear(5, 1)), torch.randn(6, 5))


def test_weights_go_back_into_the_live_model_which_then_predicts_the_same(digits_artifact, digits_net, batches):
    with accelc.load_trainer(digits_artifact) as trainer:
        trainer.step(batches(0))
        trainer.write_back(digits_net)
        (ours,) = trainer.predict({"x": (x := batches(1, 21)["x"])}).values()
        with pytest.raises(accelc.InputError, match="other names or shapes"):
            trainer.write_back(dense())
    np.testing.assert_allclose(ours, digits_net.eval()(torch.tensor(x)).detach(), atol=1e-5)


def test_a_loss_from_a_file_trains_on_a_schedule_and_with_augmented_images(batches):
    Path("net.py").write_text(
        "import torch\n"
        "def build(): return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)), torch.rand(8, 1, 8, 8)\n"
        "def loss(scores, labels): return 3 * torch.nn.functional.cross_entropy(scores, labels)\n"
    )
    recipe = ["--train", "--loss", "net.py:loss", "--accumulate", 2, "--clip-norm", 5, "--lr", 0.05]
    in_process("compile", "net.py:build", *recipe, "-t", "cpu", "--engine", "ort", "--budget", 0, "-o", "step")
    np.savez("rows.npz", input=batches(0, 40)["x"], labels=batches(0, 40)["labels"])

    def losses(*options):
        done = in_process("train", "step", "--data", "rows.npz", "-o", "out.npz", "--epochs", 4, *options, "--json")
        return [epoch["loss"] for epoch in json.loads(done.stdout)["epochs"]]

    plain, warming, varied = (
        losses(),
        losses("--schedule", "Cosine", "--warmup", 10**6),
        losses("--augment", "flip,crop"),
    )
    assert warming == pytest.approx([3 * np.log(10)] * 4, rel=0.1)
    assert plain[-1] < 0.9 * warming[-1]
    in_order = ["--no-shuffle", "--augment", "crop", "--seed"]
    assert losses(*in_order, 1) != losses(*in_order, 2)
    assert plain != varied == losses("--augment", "crop, flip")
    assert (
        "another --augment"
        in in_process("train", "step", "--data", "rows.npz", "-o", "out.npz", "--resume", status=2).stderr
    )


@pytest.mark.parametrize(
    ("curve", "theirs"),
    [
        ("linear", lambda given: optim.lr_scheduler.LinearLR(given, 1, 0, 300)),
        ("cosine", lambda given: optim.lr_scheduler.CosineAnnealingLR(given, 300)),
        ("step", lambda given: optim.lr_scheduler.StepLR(given, 100)),
        ("one-cycle", lambda given: optim.lr_scheduler.OneCycleLR(given, 1, 300)),
    ],
)
def test_schedules_are_pytorchs(curve, theirs):
    schedule = theirs(optimizer := optim.SGD(dense().parameters(), 1, 0.9))
    for taken in range(299):
        assert Schedule(curve).share(taken, 300) == pytest.approx(schedule.get_last_lr()[0], abs=0.015)
        optimizer.step(), schedule.step()


@pytest.mark.parametrize("shape", [(50, 3, 16, 16), (50, 16, 16, 3)])
def test_augmenting_mirrors_and_shifts_each_image_by_itself(shape):
    spec, across = TensorSpec("x", shape, np.dtype("f")), 3 if shape[1] == 3 else 2
    columns = np.indices(shape)[across].astype("f")

    def middles(*kinds):
        varied = Augmenter.of(kinds, [spec], {}).varied({"x": columns}, np.random.default_rng(0))["x"]
        return set(varied.take(7, across).ravel().tolist())

    assert (middles("flip"), middles("crop")) == ({7, 8}, {5, 6, 7, 8, 9})
    with pytest.raises(accelc.InputError, match="labels do not lie in it"):
        Augmenter.of(["flip"], [spec, TensorSpec("labels", (50, 16, 16), np.dtype(int))], {})
