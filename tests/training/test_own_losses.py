"""Losses and masks inside a model that is trained, on values far from its example's."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from accelc import AccelcWarning
from accelc.runtime.training.recipe import WEIGHT

pytestmark = pytest.mark.xdist_group("training")

CLASSES = torch.tensor([0.5, 2.0, 0.0, 1.0])
FAR = torch.tensor([[-17.0, -25, 0, 30], [20, -100, 17, -17], [0, 0, 0, 0]])
LOSSES = {
    "pos_weight": lambda s, y, _: F.binary_cross_entropy_with_logits(s, y, pos_weight=CLASSES + 1),
    "weighted logits": lambda s, y, _: F.binary_cross_entropy_with_logits(s, y, CLASSES, reduction="sum"),
    "probabilities": lambda s, y, _: F.binary_cross_entropy((s / 20).sigmoid(), y, CLASSES + 1),
    "smoothed": lambda s, _, k: F.cross_entropy(s, k, label_smoothing=0.1),
    "smoothed and weighted": lambda s, _, k: F.cross_entropy(s, k, CLASSES, ignore_index=1, label_smoothing=0.1),
    "soft": lambda s, y, _: F.cross_entropy(s, y, CLASSES, label_smoothing=0.1),
    "nll": lambda s, _, k: F.nll_loss(s.log_softmax(1), k, CLASSES),
    "kl": lambda s, y, _: F.kl_div(s.log_softmax(1), y, reduction="sum"),
    "soft margin": lambda s, y, _: F.soft_margin_loss(s / 2, 2 * y - 1),
    "multilabel soft margin": lambda s, y, _: F.multilabel_soft_margin_loss(s, y),
    "l1": lambda s, y, _: F.l1_loss(s, y),
    "smooth l1": lambda s, y, _: F.smooth_l1_loss(s, y, beta=0.5),
    "huber": lambda s, y, _: F.huber_loss(s, y),
    "hinge": lambda s, y, _: F.hinge_embedding_loss(s, 2 * y.round() - 1),
    "ranking": lambda s, y, _: F.margin_ranking_loss(s[:, 0], s[:, 1], 2 * y[:, 0] - 1, margin=0.5),
    "cosine": lambda s, y, _: F.cosine_embedding_loss(s + 1, y, 2 * y[:, 0].round() - 1),
    "triplet": lambda s, y, _: F.triplet_margin_loss(s, y, -y),
    "poisson": lambda s, y, _: F.poisson_nll_loss(s / 10, y * 3, full=True),
    "multi margin": lambda s, _, k: F.multi_margin_loss(s, k, weight=CLASSES),
}


class Scored(nn.Module):
    def __init__(self, losses):
        super().__init__()
        self.losses, self.shifts = losses, nn.ParameterDict({name: torch.zeros(4) for name in losses})

    def forward(self, x, y, labels, unused=None):
        return sum(loss(x + self.shifts[name], y, labels) for name, loss in self.losses.items())


def assert_one_step(stepper, model, batch):
    (loss := model(**batch)).backward()
    arrays = {name: tensor.numpy() for name, tensor in batch.items()}
    computed = stepper.step(arrays, 1, 1.0)
    for name, weight in stepper.read(WEIGHT, list(dict(model.named_parameters()))).items():
        before = model.get_parameter(name)
        np.testing.assert_allclose(before.detach() - weight, before.grad, rtol=1e-3, atol=1e-5, err_msg=name)
    assert computed == pytest.approx(loss.item(), rel=1e-5)


def test_losses_and_their_gradients_are_pytorchs_at_far_scores_in_a_short_batch(stepper_of):
    torch.manual_seed(0)
    model = Scored(LOSSES)
    example = (torch.randn(5, 4), torch.rand(5, 4), torch.tensor([0, 3, 1, 2, 0]), torch.ones(5))
    with pytest.warns(AccelcWarning, match="'unused' was dropped"):
        stepper = stepper_of(model, example, loss="model", optimizer="sgd")
    y = torch.tensor([[1.0, 1, 0, 0], [0, 1, 1, 0], [1, 0, 0.5, 0]])
    assert_one_step(stepper, model, {"x": FAR, "y": y, "labels": torch.tensor([0, 1, 3])})


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.heads = nn.Embedding(9, 4), nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, tokens, keep):
        x, causal = self.embedding(tokens), torch.ones(5, 5, dtype=torch.bool).tril()
        x = x + F.scaled_dot_product_attention(x, x, x, keep[:, None] & causal)
        x = x + self.heads(x, x, x, ~keep, need_weights=False, attn_mask=~causal)[0]
        return x.square().mean()


def test_attention_rows_that_see_nothing_have_pytorchs_gradients(stepper_of):
    torch.manual_seed(0)
    model, tokens = Masked(), torch.randint(9, (2, 5))
    stepper = stepper_of(model, (tokens, tokens >= 0), loss="model", optimizer="sgd")
    assert_one_step(stepper, model, {"tokens": tokens, "keep": torch.tensor([[0, 0, 1, 1, 1], [0] * 5]) > 0})
