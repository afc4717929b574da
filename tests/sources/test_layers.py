"""Attention, recurrent layers and losses, on other masks and lengths than they were exported with."""

import tempfile
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from accelc.engines.ort.rewrites import fuse_transformer
from accelc.engines.registry import engines, rewrite
from accelc.engines.tvm import ops
from accelc.engines.tvm.frontend import DeviceTraits
from accelc.engines.tvm.frontend.pipeline import lower
from accelc.graph.fold import fold
from accelc.graph.store import save_graph
from accelc.runtime.runner import Plan, runner_class
from accelc.sources.examples import named_outputs
from accelc.support.files import copy_files

pytestmark = pytest.mark.xdist_group("sources-pytorch")

ENGINES = ("ort", "openvino", "tvm")
attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def run_on(engine, graph, batches):
    route = next(route for route in engines()[engine].routes if route.target == "cpu")
    route = replace(route, device=runner_class(*route.key).devices(route.provider)[0])
    space, folder = engines()[engine].space(route, graph.operators), Path(tempfile.mkdtemp(dir=".")).absolute()
    graph = rewrite(graph, space.default.rewrites, folder)
    copy_files({name: file for name, file in graph.files.items() if not (folder / name).exists()}, folder)
    built = space.compiler.build(folder / graph.name, space.default, (), folder).files if space.compiler else {}
    files = {role: path.relative_to(folder).as_posix() for role, path in built.items()}
    plan = Plan(engine, route.provider, graph.name, 0, space.default.settings, files)
    with closing(runner_class(*route.key)(folder, plan)) as runner:
        return [{name: array.copy() for name, array in runner.run(feeds).items()} for feeds in batches]


def assert_agrees(graph, model, batches, engines=("ort",), may_be_nan=False):
    with torch.no_grad():
        wanted = [named_outputs(model.eval()(**batch), list(batch)) for batch in batches]
    feeds = [{name: tensor.numpy() for name, tensor in batch.items()} for batch in batches]
    for engine in engines:
        for outputs, right in zip(run_on(engine, graph, feeds), wanted, strict=True):
            for name, tensor in right.items():
                np.testing.assert_allclose(
                    outputs[name], tensor, rtol=1e-4, atol=1e-5, equal_nan=may_be_nan, err_msg=f"{engine}: {name}"
                )


def keeping(*rows):
    return torch.tensor([[int(digit) for digit in row] for row in rows])


FULL = keeping("111111", "111111")
PADDED = [keeping("000111", "111111"), keeping("111100", "110000"), keeping("000000", "011110")]


class Attentions(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.MultiheadAttention(8, 2)

    def forward(self, x, keep):
        causal = torch.ones(6, 6, dtype=torch.bool).tril()
        seen = keep.bool()[:, None, None] & causal
        added, heads = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf), x.view(2, 6, 4, 2).transpose(1, 2)

        def twice(mask, queries):
            return attend(*[attend(queries, heads, heads, mask)] * 3, mask)

        steps = x.transpose(0, 1)
        return {
            "bools": twice(seen, heads),
            "floats": twice(added, heads + 1).transpose(1, 2).flatten(2),
            "grouped": attend(heads, heads[:, :2], heads[:, 2:], added, enable_gqa=True),
            "three_axes": attend(x, x, x, seen[:, 0], scale=-0.5),
            "module": self.heads(steps, steps, steps, keep == 0, need_weights=False, attn_mask=~causal)[0],
        }


def test_a_row_that_sees_nothing_gives_zeros_on_every_engine(opened):
    model, x = Attentions(), torch.randn(2, 6, 8)
    graph = opened(model, (x, FULL)).exports[0].graph
    assert_agrees(graph, model, [{"x": x, "keep": keep} for keep in PADDED], ENGINES)
    launches = lower(graph.file.path, DeviceTraits(largest_head=256)).launches
    assert Counter(type(launch.op) for launch in launches)[ops.Attention] == graph.operators["Softmax"] == 7


class Attention(nn.Module):
    def __init__(self, masking):
        super().__init__()
        self.masking, self.bias = masking, nn.Parameter(torch.randn(6, 6))

    def forward(self, query, value, keep):
        return attend(query, value, value, self.masking(self.bias, keep[:, None, None]))


@pytest.mark.parametrize(
    "masking",
    [
        lambda bias, keep: torch.full((6, 6), -torch.inf).triu(1) + bias * keep,
        lambda bias, keep: (1 - keep.float()) * torch.finfo(torch.float32).min,
    ],
)
def test_a_mask_that_can_hide_no_row_gets_no_guard(opened, masking):
    x = torch.randn(2, 1, 6, 4)
    assert "ReduceMax" not in opened(Attention(masking), (x, x + 1, PADDED[1])).exports[0].graph.operators


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_traced", [False, True])
def test_the_guard_lets_a_nan_in_a_query_through(opened, is_traced):
    model, (query, value) = Attention(lambda _, keep: keep > 0), torch.randn(2, 2, 1, 6, 4)
    given = torch.jit.trace(model, (query, value, FULL)) if is_traced else model
    graph = opened(given, (query, value, FULL)).exports[0].graph
    query[1, 0, 2, 0] = torch.nan
    assert_agrees(graph, model, [{"query": query, "value": value, "keep": PADDED[2]}], may_be_nan=True)


@pytest.mark.parametrize("dynamic", [(), ("input_ids:0", "input_ids:1")])
def test_a_transformers_model_keeps_its_zeros_when_its_attention_is_fused(opened, dynamic):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=8, n_layers=1, n_heads=2, hidden_dim=8, initializer_range=0.5
    )
    model, tokens = transformers.DistilBertModel(config), torch.randint(20, (2, 6))
    graph = opened(model, {"input_ids": tokens, "attention_mask": FULL}, dynamic=dynamic).exports[0].graph
    batches = [{"input_ids": tokens, "attention_mask": keep} for keep in PADDED]
    assert_agrees(graph, model, batches, ENGINES[:2] if dynamic else ENGINES)
    fused = graph.load()
    fold(fused)
    fuse_transformer(fused)
    fused = save_graph(fused, Path.cwd())
    assert fused.operators.keys() & {"Attention", "MultiHeadAttention"}
    assert_agrees(fused, model, batches)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_stock_encoder_gives_what_pytorch_gives_for_any_padding(opened):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2, nn.LayerNorm(8))
    batches = [{"src": torch.randn(2, 6, 8), "src_key_padding_mask": keep == 0} for keep in PADDED]
    graph = opened(model, batches[1]).exports[0].graph
    assert_agrees(graph, model, batches[:2], ENGINES)
    opened(model, batches[2])  # for which PyTorch's shortcut gives NaN


class Packed(nn.Module):
    def __init__(self, layer, is_sorted=False, total_length=None, between=None, as_list=False):
        super().__init__()
        self.layer, self.between, self.total_length = layer, between, total_length
        self.is_sorted, self.as_list = is_sorted, as_list

    def forward(self, x, lengths):
        first = self.layer.batch_first
        given = lengths.tolist() if self.as_list else lengths.cpu()
        packed = pack_padded_sequence(x if first else x.transpose(0, 1), given, first, self.is_sorted)
        if self.between:
            packed = PackedSequence(self.between(packed.data), *packed[1:])
        outputs, state = self.layer(packed)
        steps, _ = pad_packed_sequence(outputs, first, -1.0, self.total_length)
        return {"steps": steps, "mean": steps.mean(int(first)), "state": state}


@pytest.mark.filterwarnings("ignore:The size of an output depends")
@pytest.mark.parametrize(
    ("make", "dynamic"),
    [
        (lambda: Packed(nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)), ("x:0", "x:1")),
        (lambda: Packed(nn.GRU(3, 4, bias=False, bidirectional=True), is_sorted=True, total_length=7), ()),
        (lambda: Packed(nn.RNN(2, 4, 2, "relu", batch_first=True), between=nn.Linear(3, 2), as_list=True), ()),
        (lambda: Packed(nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2), total_length=5), ()),
    ],
)
def test_packed_sequences_take_other_lengths(opened, make, dynamic):
    model, x = make(), torch.randn(3, 5, 3)
    graph = opened(model, (x, torch.tensor([5, 3, 2])), dynamic=dynamic).exports[0].graph
    others = [[5, 5, 5], [4, 1, 1]] + [[2, 4, 3]] * (not model.is_sorted)
    batches = [{"x": x, "lengths": torch.tensor(item)} for item in others]
    batches += [{"x": torch.randn(2, 9, 3), "lengths": torch.tensor([2, 8])}] * bool(dynamic)
    assert_agrees(graph, model, batches, ("ort",) if dynamic else ENGINES[:2])  # OpenVINO is not offered that one


@pytest.mark.filterwarnings("ignore:The size of an output depends")
def test_packed_sequences_take_other_lengths_though_the_example_has_no_padding(opened):
    model, x = Packed(nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)), torch.randn(3, 5, 3)
    graph = opened(model, (x, torch.tensor([5, 5, 5]))).exports[0].graph
    others = [[5, 5, 5], [4, 1, 1], [2, 4, 3]]
    assert_agrees(graph, model, [{"x": x, "lengths": torch.tensor(item)} for item in others], ENGINES[:2])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.RNN(3, 3, batch_first=True, bidirectional=True)
        self.projected = nn.LSTM(6, 4, batch_first=True, bidirectional=True, proj_size=2)

    def forward(self, x, hidden, memory):
        return self.projected(self.plain(x)[0], (hidden, memory))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_plain_rnn_and_a_projected_lstm_take_other_lengths(opened):
    model, states = Recurrent(), {"hidden": torch.randn(2, 3, 2), "memory": torch.randn(2, 3, 4)}
    graph = opened(model, {"x": torch.randn(3, 5, 3), **states}, dynamic=("x:1",)).exports[0].graph
    assert_agrees(graph, model, [{"x": torch.randn(3, 9, 3), **states}], ENGINES[:2])


class CrossEntropies(nn.Module):
    def forward(self, scores, labels, soft, weight):
        return [
            F.cross_entropy(*given, weights, ignore_index=ignored, reduction=how, label_smoothing=0.2)
            for *given, ignored in [(scores, labels, 1), (scores, soft, -100), (scores[0, :, 0], labels[0, 0], -100)]
            for weights, how in [(None, "mean"), (weight, "mean"), (weight, "none"), (weight, "sum")]
        ]


def test_cross_entropy_with_smoothing_weights_and_soft_labels(opened):
    scores, labels, weight = torch.randn(2, 4, 3), torch.tensor([[2, 1, 0], [3, 3, 1]]), torch.tensor([0.5, 1, 2, 3])
    batch = {"scores": scores, "labels": labels, "soft": torch.rand(2, 4, 3), "weight": weight}
    graph = opened(CrossEntropies(), batch).exports[0].graph
    extreme = batch | {"scores": scores * 100, "weight": torch.tensor([0, 1, 2, 0.0])}
    assert_agrees(graph, CrossEntropies(), [batch, extreme], ENGINES[:2])
