"""What the operator database does not try: digits next to zero, gradients and TorchScript."""

import math

import numpy as np
import pytest
import torch
from torch import nn, special
from torch.nn import functional as F  # noqa: N812

from accelc.graph.canonical import make_canonical
from accelc.graph.reference import in_this_process
from accelc.graph.store import save_graph
from accelc.runtime.errors import InputError
from accelc.sources.layouts import Layout
from accelc.sources.options import SourceOptions
from accelc.sources.pytorch.adapter import adapt_pytorch
from accelc.training.autodiff import gradients, trace
from accelc.training.rules.base import StepContext
from accelc.training.symbols import Tensor, ancestors, constant, emit, operands

pytestmark = pytest.mark.xdist_group("translations")

SIZES = torch.tensor([1e-20, 1e-7, 1e-4, 0.01, 0.13, 0.15, 0.7, 3, 20, 80, 100, 1e4, math.inf])
X = torch.cat([-SIZES, SIZES, torch.tensor([0, math.nan])])


class Each(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x):
        return {name: function(x) for name, function in self.functions.items()}


def export(model, x):
    adapter = adapt_pytorch(model, {"x": x}, SourceOptions(), True)
    conversion = adapter.convert(Layout(adapter.inputs), {"x": x.numpy()})
    make_canonical(conversion.model, conversion.parameters)
    return conversion.model


def run(graph, x, folder):
    with in_this_process(save_graph(graph, folder)) as function:
        return function.run({value.name: x.numpy() for value in graph.graph.inputs})


STABLE = {
    "logsigmoid": F.logsigmoid,
    "log1p": torch.log1p,
    "expm1": torch.expm1,
    "logaddexp": lambda x: torch.logaddexp(x, x - 1),
    "logaddexp2": lambda x: torch.logaddexp2(x, x - 1),
    "logcumsumexp": lambda x: torch.stack([x, x + 200]).logcumsumexp(0),
    "logsumexp": lambda x: torch.stack([x, x - 1]).logsumexp(0),
    "xlog1py": lambda x: special.xlog1py(x.abs(), x),
    "softplus": F.softplus,
    "sharp_softplus": lambda x: F.softplus(x, beta=3, threshold=5),
    "soft_margin_loss": lambda x: F.soft_margin_loss(x.clamp(-80, 80), torch.ones_like(x), reduction="none"),
    "erfc": torch.erfc,
    "log_ndtr": special.log_ndtr,
    "hypot": lambda x: torch.hypot(x * 1e25, x * 1e24),
    "sinh": torch.sinh,
    "asinh": torch.asinh,
    "atanh": torch.atanh,
}


@pytest.fixture(scope="module")
def stable_results(tmp_path_factory):
    return run(export(Each(STABLE), X), X, tmp_path_factory.mktemp("stable"))


@pytest.mark.parametrize("name", STABLE)
def test_each_value_keeps_its_own_digits(stable_results, name):
    np.testing.assert_allclose(stable_results[name], STABLE[name](X), rtol=2e-5, atol=1e-37)


def test_an_operator_without_a_spelling_is_refused_with_its_name_and_line():
    with pytest.raises(InputError, match=r"(?s)aten\.linalg_eigh cannot be exported.*test_translations\.py, line"):
        export(Each({"vectors": lambda x: torch.linalg.eigh(x)[1]}), torch.eye(3))


DIFFERENTIABLE = {
    **{name: STABLE[name] for name in ("logsigmoid", "logaddexp", "logaddexp2", "logcumsumexp", "softplus", "erfc")},
    "log1p": lambda x: x.abs().log1p(),
    "expm1": torch.expm1,
    "log_ndtr": special.log_ndtr,
    "logit": lambda x: x.logit(0.01),
    "xlogy": lambda x: x.xlogy(x * x + 2),
    "lgamma": lambda x: (x.abs() + 0.3).lgamma(),
    "hypot": lambda x: x.hypot(x.flip(0) + 1),
    "atan2": lambda x: x.atan2(x.flip(0) + 1),
    "sinc": torch.sinc,
    "copysign": lambda x: x.copysign(x.flip(0)),
    "fmax": lambda x: x.fmax(x.flip(0)),
    "remainder": lambda x: x % 0.37,
    "floor_division": lambda x: x * x.div(0.37, rounding_mode="floor"),
    "sign": lambda x: x * x.sign(),
    "diagonal": lambda x: x.diagonal(1),
    "diagonal_scatter": lambda x: x.diagonal_scatter(x[0] * 2),
    "amax": torch.amax,
    "cumprod": lambda x: x.cumprod(1),
    "cummax": lambda x: x.cummax(1).values,
    "cdist": lambda x: torch.cdist(x[:1], x[1:]),
    "avg_pool": lambda x: F.avg_pool2d(x[None], 2, divisor_override=3),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool3d(x[None, None], (1, 2, 2)),
    "solve": lambda x: torch.linalg.solve(x, x[0] + 1),
}
WEIGHT = torch.tensor([[-70, -17, -0.6], [0, 1e-6, 0.4], [2.5, 0.05, 60]])


@pytest.fixture(scope="module")
def differentiable_graph():
    return export(Each(DIFFERENTIABLE), WEIGHT)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_spelling_has_the_gradient_of_its_operator(differentiable_graph, name, tmp_path):
    y = trace(differentiable_graph, {}, StepContext(Tensor((1,), name="rows"), False))[name]
    (x,) = (tensor for tensor in ancestors([y], operands) if tensor.name == "x")
    slope = gradients(y, constant(np.ones(y.shape), np.float32), [x])[x]
    expected = torch.func.grad(lambda x: DIFFERENTIABLE[name](x).sum())(WEIGHT.double())
    np.testing.assert_allclose(run(emit({"slope": slope}), WEIGHT, tmp_path)["slope"], expected, rtol=1e-3, atol=1e-5)


class Scripted(nn.Module):
    def forward(self, x):
        return {"logsigmoid": F.logsigmoid(x), "log1p": x.log1p(), "logaddexp": torch.logaddexp(x, x - 1).flatten()}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_torchscript_keeps_the_digits_too(tmp_path):
    for name, result in run(export(torch.jit.script(Scripted()), X), X, tmp_path).items():
        np.testing.assert_allclose(result, STABLE[name](X), rtol=2e-5, atol=1e-37, err_msg=name)


UNLIKE_THE_EXPORTERS = {
    "bilinear": lambda x: F.interpolate(x, scale_factor=0.37, mode="bilinear", antialias=True),
    "bicubic": lambda x: F.interpolate(x, (5, 30), mode="bicubic", antialias=True),
    "aligned": lambda x: F.interpolate(x, (4, 7), mode="bicubic", align_corners=True, antialias=True),
    "copy": lambda x: torch.zeros(2, *x.shape).copy_(x),
    "masked_scatter": lambda x: x.masked_scatter(x[0, 0] > 0, x.flip(-1)),
    "arange": lambda x: x.sum() + torch.arange(0.1, -7.9, -4.0),
    "last_row_pads": lambda x: F.embedding_bag(torch.arange(8, 11)[None], x[0, 0], padding_idx=-1),
}
ON_A_SCALAR = {
    "scatter": lambda x: x.scatter(0, (x * 0).long(), x + 1),
    "scatter_value": lambda x: x.scatter(0, (x * 0).long(), 2.5),
    "scatter_add": lambda x: x.scatter_add(0, (x * 0).long(), x + 1),
    "scatter_mean": lambda x: x.scatter_reduce(0, (x * 0).long(), x + 1, "mean"),
    "tile": lambda x: x.tile(()),
    "multi_margin": lambda x: F.multi_margin_loss(torch.stack([x, x + 1]), (x * 0).long(), reduction="none"),
}


def test_a_scalar_gains_and_needs_no_axis(tmp_path):
    x = torch.tensor(3.0)
    graph = export(Each(ON_A_SCALAR), x)
    assert "Tile" not in {node.op_type for node in graph.graph}
    for name, result in run(graph, x, tmp_path).items():
        np.testing.assert_array_equal(result, ON_A_SCALAR[name](x).numpy(), err_msg=name, strict=True)


def test_what_the_exporter_would_get_wrong(tmp_path):
    x = torch.randn(1, 2, 11, 20, generator=torch.Generator().manual_seed(0))
    for name, result in run(export(Each(UNLIKE_THE_EXPORTERS), x), x, tmp_path).items():
        np.testing.assert_allclose(result, UNLIKE_THE_EXPORTERS[name](x).numpy(), atol=1e-5, err_msg=name, strict=True)
