"""Steps of PyTorch models, against loops written here as a user would write them."""

import copy

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F  # noqa: N812

from accelc.runtime.errors import AccelcWarning, CheckError, InputError
from accelc.runtime.training.recipe import WEIGHT, Recipe
from accelc.runtime.training.step import out_of_range
from accelc.training.rules import GRADIENTS
from accelc_models import wgan

pytestmark = pytest.mark.xdist_group("training")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, compute, **parts):
        super().__init__()
        self.compute, self.parts = compute, nn.ModuleDict(parts)

    def forward(self, x):
        return self.compute(x, **self.parts)


def dense():
    return nn.Sequential(nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3))


def assert_follows(stepper, model, optimizer, loss_of, batch_of, clip=None):
    """For ten steps, some of them short, with a falling learning rate."""
    model.train()
    for number in range(1, 11):
        batch = batch_of(stepper.training.batch - (number % 3 == 0))
        optimizer.param_groups[0]["lr"] = lr = stepper.training.recipe.lr / number**0.5
        optimizer.zero_grad()
        (loss := loss_of(**batch)).backward()
        optimizer.step()
        for weight in optimizer.param_groups[0]["params"] if clip else ():
            weight.data.clamp_(-clip, clip)
        arrays = {name: tensor.numpy() for name, tensor in batch.items()}
        assert stepper.step(arrays, number, lr) == pytest.approx(loss.item(), rel=1e-3, abs=1e-5), number
    names = [name.removeprefix(WEIGHT) for name in stepper.training.state_names if name.startswith(WEIGHT)]
    for name, weight in stepper.read(WEIGHT, names).items():
        np.testing.assert_allclose(weight, model.state_dict()[name], atol=2e-4, rtol=1e-3, err_msg=name)


LOSSES = {
    "cross-entropy": (F.cross_entropy, lambda rows: torch.randint(3, (rows,))),
    "mse": (F.mse_loss, lambda rows: torch.randn(rows, 3)),
    "bce": (F.binary_cross_entropy_with_logits, lambda rows: torch.rand(rows, 3)),
}


@pytest.mark.parametrize(
    ("loss", "kind", "settings", "extras"),
    [
        ("cross-entropy", optim.SGD, {"weight_decay": 0.1}, {"freeze": ("1.*",)}),
        ("mse", optim.SGD, {"momentum": 0.8, "weight_decay": 0.1}, {}),
        ("bce", optim.Adam, {"weight_decay": 0.1}, {}),
        ("cross-entropy", optim.AdamW, {}, {}),
        ("mse", optim.RMSprop, {"momentum": 0.5}, {"clip": 0.3}),
    ],
)
def test_ten_steps_follow_pytorch(stepper_of, loss, kind, settings, extras):
    model, (criterion, labels) = dense(), LOSSES[loss]
    stepper = stepper_of(model, torch.randn(6, 5), loss=loss, optimizer=kind.__name__, lr=0.02, **settings, **extras)
    model[1].requires_grad_("freeze" not in extras)
    assert_follows(
        stepper,
        model,
        kind([weight for weight in model.parameters() if weight.requires_grad], **settings),
        lambda input, labels: criterion(model(input), labels),
        lambda rows: {"input": torch.randn(rows, 5), "labels": labels(rows)},
        extras.get("clip"),
    )


def transformer(dropout):
    embedding, head = nn.Embedding(11, 8, padding_idx=0), nn.Linear(8, 11)
    head.weight = embedding.weight
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout, "gelu", batch_first=True)
    return Net(lambda x, embedding, layer, head: head(layer(embedding(x))), embedding=embedding, layer=layer, head=head)


def test_a_transformer_with_tied_weights_and_padding_follows_pytorch(stepper_of):
    model = transformer(dropout=0.0)
    stepper = stepper_of(model, torch.randint(11, (3, 5)), optimizer="sgd", momentum=0.9, lr=0.05)
    assert stepper.training.aliases == {"parts.head.weight": "parts.embedding.weight"}
    assert stepper.training.index_limits == {"x": 11}

    def batch(rows):
        x = torch.randint(11, (rows, 5))
        return {"x": x, "labels": torch.randint(11, (rows, 5)).masked_fill(x == 0, -100)}

    optimizer = optim.SGD(model.parameters(), momentum=0.9)
    assert_follows(stepper, model, optimizer, lambda x, labels: F.cross_entropy(model(x).mT, labels), batch)


def test_the_wgan_critic_follows_pytorch_with_its_own_loss_and_leaves_the_generator_alone(stepper_of):
    def batch(rows):
        return {"real": torch.randn(rows, 1, 32, 32), "noise": torch.randn(rows, wgan.NOISE)}

    model = wgan.CriticStep(channels=1, width=2)
    stepper = stepper_of(model, batch(4), optimizer="rmsprop", lr=5e-5, clip=0.2)
    assert stepper.training.recipe.loss == "model"
    assert {name.partition(".")[0] for name in stepper.training.trained} == {"critic"}
    assert set(stepper.training.counters.values()) == {1, 2}  # the critic sees two batches in a step
    optimizer = optim.RMSprop(model.critic.parameters())
    assert_follows(stepper, model, optimizer, lambda **given: model(**given)["loss"], batch, clip=0.2)


def test_noise_and_detached_values_match_pytorch_and_the_live_model_is_left_as_it_was(stepper_of):
    def compute(x, first, drop, last):
        with torch.no_grad():
            guide = first(x).tanh()
        hidden = drop(first(x)) + (torch.randn_like(x) if drop.training else 0)
        return last(hidden + guide + (hidden.square() - hidden).detach())

    model = Net(compute, first=nn.Linear(5, 5), drop=nn.Dropout(0.4), last=nn.Linear(5, 3)).eval()
    before = copy.deepcopy(model.state_dict())
    stepper = stepper_of(model, torch.randn(1, 5))
    assert stepper.training.batch == 32
    batch = {"x": np.ones((32, 5), np.float32), "labels": np.zeros(32, np.int64)}
    losses = [stepper.step(batch, number, lr=0.0) for number in (1, 2, 1)]
    assert losses[0] == losses[2] != losses[1]
    assert not model.training
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


def test_labels_that_the_models_own_loss_reads_must_be_its_classes(stepper_of):
    class Classifier(nn.Linear):
        def forward(self, x, answers):
            return F.cross_entropy(super().forward(x), answers.flatten(), ignore_index=7)

    training = stepper_of(Classifier(5, 3), (torch.randn(4, 5), torch.tensor([[0], [1], [2], [1]]))).training
    assert out_of_range("answers", np.array([[0], [7], [2]]), training) is None
    assert "has 3 in row 1" in out_of_range("answers", np.array([[0], [3]]), training)


def test_a_model_that_mixes_rows_takes_only_full_batches(stepper_of):
    model = Net(lambda x, layer: layer(x - x.flip(0)), layer=nn.Linear(5, 3))
    with pytest.warns(AccelcWarning, match="only on full batches of 8"):
        assert stepper_of(model, torch.randn(8, 5)).training.smallest_batch == 8


def test_a_gradient_that_is_a_hundredth_off_fails_the_check(stepper_of, monkeypatch):
    monkeypatch.setitem(GRADIENTS, "Tanh", lambda y, g: [g * (1 - y * y) * 1.01])
    with pytest.raises(CheckError, match=r"in step 1, the gradient of '0\.weight' is off"):
        stepper_of(dense(), torch.randn(6, 5))


def test_an_optimiser_that_is_a_hundredth_off_fails_the_check(stepper_of, monkeypatch):
    right = Recipe.hyperparameters
    monkeypatch.setattr(Recipe, "hyperparameters", lambda self, step, lr: right(self, step, lr * 1.01))
    with pytest.raises(CheckError, match="in step 2, the change in"):
        stepper_of(dense(), torch.randn(6, 5))


@pytest.mark.parametrize(
    ("make", "recipe", "message"),
    [
        (lambda: Net(lambda x, layer: layer(x).atan(), layer=nn.Linear(5, 3)), {}, "no gradient rule for Atan"),
        (lambda: nn.Linear(5, 3), {"freeze": ("wieght",)}, "matches none of the model's weights"),
        (lambda: nn.Linear(5, 3), {"freeze": ("*",)}, "nothing to train"),
        (lambda: nn.Linear(5, 3), {"loss": "model"}, "needs an output that is one number"),
        (
            lambda: Net(lambda x, layer: layer(x + torch.randn_like(x)), layer=nn.Linear(5, 3)),
            {},
            "even when it is not",
        ),
        (lambda: nn.Linear(5, 1), {}, "has one class"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3)), {}, "changes '.*_u' as it trains"),
    ],
)
def test_what_cannot_be_trained_is_named(stepper_of, make, recipe, message):
    with pytest.raises(InputError, match=message):
        stepper_of(make(), torch.randn(4, 5), **recipe)
