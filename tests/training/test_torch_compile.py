"""`torch.compile(backend="accelc")`, in scripts that must go as they do in eager PyTorch."""

import copy
from itertools import pairwise

import pytest
import torch
import transformers
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import accelc
from accelc.api import torch_backend, torch_passes
from accelc.runtime.training.passes import Passes
from workshops import software_gpu

pytestmark = pytest.mark.filterwarnings("error::accelc.AccelcWarning")


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch_backend.listener.listen()
    torch.manual_seed(0)


@pytest.fixture
def loaded(monkeypatch):
    """The passes of each graph that has reached a device."""
    found = []
    monkeypatch.setattr(
        torch_backend, "load_passes", lambda *given: found.append(torch_passes.load_passes(*given)) or found[-1]
    )
    return found


def compiled(model, target="cpu", engine="ort", **options):
    if target == "webgpu":
        software_gpu("vulkan")
    return torch.compile(model, backend="accelc", options={"target": target, "engine": engine, "budget": 0} | options)


def assert_same(model, twin):
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=1e-3)


def dense(*widths):
    return nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())))


@pytest.mark.parametrize(("target", "engine"), [("cpu", "tvm"), ("webgpu", "tvm"), ("webgpu", "ort")])
def test_a_loop_with_batch_norm_accumulation_and_a_schedule_follows_eager(target, engine, loaded):
    layers = (
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(72, 4),
    )
    twin = copy.deepcopy(model := nn.Sequential(*layers))
    batches = [(torch.randn(5, 3, 6, 6), torch.randint(4, (5,))) for _ in range(6)]

    def train(run, module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9, nesterov=True)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for pair in zip(batches[::2], batches[1::2], strict=True):
            sum(functional.cross_entropy(run(x), y, torch.arange(1.0, 5)) for x, y in pair).backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1)
            optimizer.step(), optimizer.zero_grad(), schedule.step()

    train(compiled(model, target, engine, require_device=True), model), train(twin, twin)
    assert_same(model, twin)
    assert [(each.variant.target, each.variant.engine) for each in loaded] == [(target, engine)]


def test_modes_a_short_batch_and_dropout(loaded):
    model = nn.Sequential(nn.Linear(4, 400), nn.BatchNorm1d(400), nn.Dropout(0.25))
    run, twin, x = compiled(model), copy.deepcopy(model), torch.randn(8, 4, requires_grad=True)
    for rows in (x, x[:5].detach().requires_grad_()):
        torch.manual_seed(1)
        ours, theirs = run(rows), twin[:2](rows)
        kept = ours != 0
        assert kept.float().mean().item() == pytest.approx(0.75, abs=0.04)
        torch.testing.assert_close(ours, theirs * kept / 0.75, atol=1e-4, rtol=1e-4)
        gradients = [torch.autograd.grad((y * y).mean(), rows) for y in (ours, theirs * kept / 0.75)]
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
    assert_same(model, twin)
    with torch.no_grad():
        torch.testing.assert_close(run.eval()(x), twin.eval()(x))
    torch.manual_seed(1)
    again, other = run.train()(rows), run(rows)
    assert (again.equal(ours), other.equal(ours)) == (True, False)
    assert len(loaded) == 3


def test_a_gan_with_two_optimisers_and_clipped_weights_follows_eager():
    networks = nn.ModuleList([dense(2, 8, 3), dense(3, 8, 1)])
    twins, noise, real = copy.deepcopy(networks), torch.randn(4, 6, 2), torch.randn(4, 6, 3)

    def train(generator, critic):
        first, second = (torch.optim.RMSprop(each.parameters(), 0.01) for each in (generator, critic))
        for z, x in zip(noise, real, strict=True):
            fake = generator(z)
            second.zero_grad(), (critic(fake.detach()) - critic(x)).mean().backward(), second.step()
            for weight in critic.parameters():
                weight.data.clamp_(-0.3, 0.3)
            first.zero_grad(), (-critic(fake).mean()).backward(), first.step()

    train(*map(compiled, networks)), train(*twins)
    assert_same(networks, twins)


def test_only_what_has_changed_is_sent_and_nothing_saved_comes_back(loaded):
    run, x = compiled(model := dense(16, 500, 2), "webgpu", "tvm"), torch.randn(7, 16)

    def crossing():
        before = loaded[0].passes.call(Passes.traffic)
        (y := run(x)).sum().backward()
        torch.testing.assert_close(y, model(x))
        after = loaded[0].passes.call(Passes.traffic)
        return after.uploaded - before.uploaded, after.downloaded - before.downloaded

    run(x)
    batch, results, weights = x.nbytes, 7 * 2 * 4, sum(each.nbytes for each in model.parameters())
    assert crossing() == (batch + results, results + weights)
    model[0].bias.data.mul_(2)
    with torch.no_grad():
        model[2].weight[1, 3] = 0.5
    assert crossing()[0] == batch + results + model[0].bias.nbytes + model[2].weight.nbytes
    assert not loaded[0].passes.call(lambda passes: passes._saved)


def test_autograds_own_rules_hold():
    run, x = compiled(model := dense(3, 4, 1)), torch.randn(2, 3, requires_grad=True)
    (y := run(x).sum()).backward(retain_graph=True)
    once = x.grad.clone()
    y.backward()
    torch.testing.assert_close(x.grad, 2 * once)
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()
    with pytest.raises(accelc.InputError, match="gradient penalty"):
        torch.autograd.grad(run(x).sum(), x, create_graph=True)
    y = run(x).sum()
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def with_break(x):
    return x.sin() if x.sum() > 0 else x.cos()


@pytest.mark.parametrize(
    ("function", "dtype", "words"),
    [
        (with_break, torch.float32, r"test_torch_compile.py, line \d+ on the CPU.* Dynamo cannot capture it"),
        (lambda x: Reversal.apply(x).exp(), torch.float32, r"the graph that begins at .*test_torch_compile.py"),
        (lambda x: x.exp(), torch.float64, "float64"),
    ],
    ids=["a graph break", "a custom gradient", "doubles"],
)
def test_what_is_left_to_pytorch_is_right_and_is_named_or_refused(function, dtype, words):
    x = torch.rand(3, dtype=dtype, requires_grad=True)
    with pytest.warns(accelc.AccelcWarning, match=words):
        y = compiled(function)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(function(x).sum(), x))
    torch.compiler.reset()
    with pytest.raises(accelc.UnavailableError, match="require_device refuses"):
        compiled(function, require_device=True)(x)


def test_a_function_that_dynamo_gives_up_whole_is_named_or_refused():
    def looping(x):
        for _ in range(2):
            x = x + 1
            print(end="")
        return x

    torch.compile(looping, backend="eager")(torch.ones(2))  # another backend's is none of accelc's business
    torch.compiler.reset()
    torch_backend.listener.listen()
    with pytest.warns(accelc.AccelcWarning, match=r"runs all of .*looping \(.*test_torch_compile.py, line"):
        compiled(looping)(torch.ones(2))
    for model in (nn.LSTM(2, 2), nn.Sequential(nn.LSTM(2, 2))):
        with pytest.raises(Exception, match=r"require_device refuses.*LSTM"):
            compiled(model, require_device=True)(torch.ones(1, 2))
        torch.compiler.reset()
        torch_backend.listener.listen()


@torch._dynamo.config.patch(allow_rnn=True)
def test_an_lstm_and_spectral_norm_follow_eager():
    parts = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)), nn.LSTM(4, 2)
    twin, x = copy.deepcopy(model := nn.Sequential(*parts)), torch.randn(3, 2, 3)
    for run, module in ((compiled(model), model), (twin, twin)):
        for _ in range(2):
            run(x)[0].sum().backward()
            torch.optim.SGD(module.parameters(), 0.5).step()
    assert_same(model, twin)


def test_directml_runs_both_passes_in_its_own_environment(directml, loaded):
    twin = copy.deepcopy(model := nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_backend, "_surveys", torch_backend._surveys.__wrapped__)
        for run in (compiled(model, "dml", require_device=True), twin):
            run(torch.ones(2, 5)).square().sum().backward()
    torch.testing.assert_close([each.grad for each in model.parameters()], [each.grad for each in twin.parameters()])
    assert loaded[0].variant.provider == "dml"


@pytest.mark.parametrize(("options", "words"), [({"budge": 1}, "'budget'"), ({"target": "gpu"}, "no target 'gpu'")])
def test_a_wrong_option_is_an_error(options, words):
    with pytest.raises(accelc.InputError, match=words):
        torch.compile(dense(2, 2), backend="accelc", options=options)(torch.ones(2))


def test_a_second_start_tunes_nothing_even_with_other_weights(monkeypatch):
    compiled(dense(5, 2))(x := torch.randn(3, 5))
    torch.compiler.reset()
    monkeypatch.delattr(torch_passes, "tune_into")
    torch.testing.assert_close(compiled(other := dense(5, 2))(x), other(x))


def test_a_transformers_trainer_follows_eager(tmp_path):
    sizes = {"vocab_size": 300, "n_layers": 1, "n_heads": 2, "dim": 16, "hidden_dim": 32}
    config = transformers.DistilBertConfig(**sizes, dropout=0, attention_dropout=0, seq_classif_dropout=0)
    twin = copy.deepcopy(model := transformers.DistilBertForSequenceClassification(config))
    mask = torch.arange(6) < 5
    rows = [
        {"input_ids": torch.randint(9, (6,)) * mask, "attention_mask": mask.long(), "labels": row % 2}
        for row in range(12)
    ]
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=4, num_train_epochs=1, optim="sgd", learning_rate=0.5, use_cpu=True,
        remove_unused_columns=False, save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    model.compile(backend="accelc", options={"target": "cpu", "engine": "ort", "budget": 0, "require_device": True})
    for each in (model, twin):
        transformers.Trainer(each, arguments, train_dataset=rows).train()
    assert_same(model, twin)


def test_a_fused_optimisers_change_to_a_few_rows_reaches_the_device():
    twin = copy.deepcopy(model := nn.Sequential(nn.Embedding(5000, 4), nn.Linear(4, 2)))
    for run, module in ((compiled(model, "webgpu", require_device=True), model), (twin, twin)):
        optimizer = torch.optim.SGD(module.parameters(), 0.1, fused=True)
        for _ in range(3):
            optimizer.zero_grad(), run(torch.tensor([3, 4])).square().sum().backward(), optimizer.step()
    assert_same(model, twin)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.main, self.spare, self.warmth = nn.LayerNorm(3), nn.Linear(3, 2), nn.Linear(3, 2), 0.0

    def forward(self, x):
        return self.main(x := self.norm(x)) / (1 + self.warmth), self.spare(x)


def test_an_unused_head_rests_and_a_float_may_change_in_every_step(loaded):
    twin, x = copy.deepcopy(model := Heads()), torch.randn(4, 3)
    options = {"target": "cpu", "engine": "ort", "budget": 0, "require_device": True}
    for run, module in ((torch.compile(model, backend="accelc", dynamic=True, options=options), model), (twin, twin)):
        optimizer = torch.optim.SGD(module.parameters(), 0.1, weight_decay=0.5)
        for module.warmth in (0.3, 0.7, 1.5):
            optimizer.zero_grad(), run(x)[0].square().sum().backward(), optimizer.step()
    assert_same(model, twin)
    assert len(loaded) == 1


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.early = nn.TransformerEncoderLayer(8, 2, 4, batch_first=True, norm_first=True, activation="gelu")
        self.late = nn.TransformerEncoderLayer(8, 2, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x, padding, future):
        x = self.late(self.early(x, src_key_padding_mask=padding), future)
        return self.attention(x, x, x)


def test_pytorchs_attention_layers_validate_on_the_device():
    model, future = Attending().eval(), torch.ones(3, 3).triu(1).bool()
    given = torch.randn(2, 3, 8), future[1:], future
    with torch.no_grad():
        torch.testing.assert_close(compiled(model, require_device=True)(*given), model(*given))


def test_sparse_gradients_and_checkpointing_are_left_to_pytorch_by_name():
    with pytest.warns(accelc.AccelcWarning, match="has a sparse gradient"):
        compiled(table := nn.Embedding(5, 2, sparse=True))(torch.tensor([1])).sum().backward()
    assert table.weight.grad.is_sparse
    with pytest.warns(accelc.AccelcWarning, match="activation checkpointing"):
        compiled(lambda x: checkpoint(torch.sin, x, use_reentrant=False))(torch.ones(2, requires_grad=True))


def test_a_model_that_data_parallel_hides_from_dynamo_is_named():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.warns(accelc.AccelcWarning, match="all of the model on the CPU. Compile it first"):
            compiled(nn.parallel.DistributedDataParallel(dense(2, 2)))(torch.ones(1, 2))
    finally:
        distributed.destroy_process_group()


def test_inductors_modes_are_refused_by_name():
    with pytest.raises(Exception, match="mode='max-autotune' is for Inductor"):
        torch.compile(dense(2, 2), backend="accelc", mode="max-autotune")(torch.ones(2))
