import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import gradient_cases
from accelc.engines.ort import rewrites
from accelc.engines.ort.kernels import kernel_table
from accelc.runtime.errors import InputError
from accelc.runtime.training import recipe
from accelc.training.autodiff import gradients
from accelc.training.noise import uniform
from accelc.training.rules import DEFINITIONS, GRADIENTS
from accelc.training.rules.base import OperatorCall, StepContext
from accelc.training.symbols import Tensor, apply, constant, emit
from gradient_cases import CASES, SEED, Data, Draw

WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize", "Pad", "Einsum", "MatMul", "Gemm")


def differentiated(operator, seed, patches=False):
    """A graph for one use of an operator and its gradients, its inputs, and what PyTorch says that it should give."""
    draw = Draw(seed)
    case, feeds, inputs, weights = CASES[operator](draw), {recipe.SEED: SEED}, [], {}
    for index, given in enumerate(case.inputs):
        array = given.array if isinstance(given, Data) else given
        if isinstance(given, Data) or getattr(given, "dtype", None) == np.float32:
            feeds[f"x{index}"] = array = np.asarray(array)
            inputs.append(Tensor(array.shape, array.dtype, f"x{index}"))
            if not isinstance(given, Data):
                weights[inputs[-1]] = torch.tensor(array, dtype=torch.float64, requires_grad=True)
        else:
            kind = np.asarray(given).dtype
            inputs.append(None if given is None else constant(given, np.float32 if kind == np.float64 else kind))
    context = StepContext(Tensor((1,), name=recipe.ROWS), patches)
    call = OperatorCall(operator, inputs, case.attributes, context, case.results)
    result = DEFINITIONS.get(operator, OperatorCall.unchanged)(call)
    result = result if isinstance(result, Tensor) else result[case.results - 1]
    wanted = case.torch(*weights.values())
    feeds["g"] = draw.random.standard_normal(wanted.shape).astype(np.float32)
    found = gradients(result, Tensor(result.shape, name="g"), list(weights))
    expected = {"y": wanted.detach().numpy()}
    for weight, gradient in zip(
        weights, torch.autograd.grad(wanted, [*weights.values()], torch.tensor(feeds["g"])), strict=True
    ):
        if weight in found or gradient.any():
            expected[f"d{weight.name}"] = gradient.numpy()
    model = emit({"y": result, **{f"d{weight.name}": gradient for weight, gradient in found.items()}})
    return model, {value.name: feeds[value.name] for value in model.graph.inputs}, expected


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return dict(zip([value.name for value in model.graph.outputs], session.run(None, feeds), strict=True))


def assert_close(actual, expected, context):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, (context, name)
        np.testing.assert_allclose(
            actual[name], wanted, atol=1e-4 * max(1, np.abs(wanted).max()), err_msg=f"{context} {name}"
        )


@pytest.mark.parametrize("operator", CASES)
def test_result_and_gradients_match_autograd(operator):
    for seed in range(16 if operator in WINDOWED else 4):
        model, feeds, expected = differentiated(operator, seed)
        assert_close(run(model, feeds), expected, f"seed {seed}")


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_convolution_as_a_product_of_patches_matches_autograd(operator):
    for seed in range(16):
        model, feeds, expected = differentiated(operator, seed, patches=True)
        assert not {node.op_type for node in model.graph} & {"Conv", "ConvTranspose"}
        assert_close(run(model, feeds), expected, f"seed {seed}")


def test_every_rule_has_a_case():
    without_gradient = {"Shape", "Bernoulli", "RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike"}
    assert (DEFINITIONS.keys() | GRADIENTS.keys()) - without_gradient == CASES.keys()


@pytest.mark.parametrize("provider", ["dml", "webgpu"])
def test_rules_need_no_operator_that_the_provider_lacks(provider):
    lacking = set()
    for operator in CASES.keys() - {"Round", "Sign"}:  # WebGPU lacks these themselves, with or without training
        model = differentiated(operator, seed=0)[0]
        if any(kernel_table(provider).lacking(model)):
            getattr(rewrites, f"for_{provider}")(model)
            lacking |= {(operator, node.op_type) for node in kernel_table(provider).lacking(model)}
    assert not lacking


def test_the_guides_examples_are_right_and_stay_on_the_gpu():
    guide = (Path(__file__).parents[2] / "docs" / "gradients.md").read_text(encoding="utf-8")
    known = set(CASES)
    with patch.dict(CASES), patch.dict(GRADIENTS), patch.dict(DEFINITIONS):
        for example in re.findall(r"```python\n(.*?)```", guide, re.DOTALL):
            exec(example, dict(vars(gradient_cases)))
        assert CASES.keys() - known == {"Sinh", "ThresholdedRelu"}
        for operator in CASES.keys() - known:
            model, feeds, expected = differentiated(operator, seed=0)
            assert_close(run(model, feeds), expected, operator)
            assert not [*kernel_table("dml").lacking(model), *kernel_table("webgpu").lacking(model)]


def test_all_operators_without_a_rule_are_named_at_once():
    weight = Tensor((3,), name="w")
    with pytest.raises(InputError, match="no gradient rule for Asinh, Atan"):
        gradients(apply("Atan", apply("Asinh", weight)), Tensor((3,), name="g"), [weight])


def test_an_operator_without_a_rule_may_lie_where_no_gradient_passes():
    weight = Tensor((3,), name="w")
    assert weight in gradients(apply("Atan", Tensor((3,), name="x")) * weight, Tensor((3,), name="g"), [weight])


def test_noise_is_even_and_unrelated_across_elements_steps_and_layers():
    draws = np.stack([uniform(0, (64, 96), recipe.seed_of(step)) for step in range(1, 65)])
    other_layer = uniform(1, (64, 96), recipe.seed_of(1))
    assert np.abs(np.histogram(draws, 8, (0, 1))[0] / draws.size - 1 / 8).max() < 0.003
    pairs = [
        (draws[1:], draws[:-1]),
        (draws[:, 1:], draws[:, :-1]),
        (draws[..., 1:], draws[..., :-1]),
        (draws[0], other_layer),
    ]
    for one, other in pairs:
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 4 / np.sqrt(one.size)
    assert (draws < 0.5).mean(axis=0).std() == pytest.approx(0.5 / np.sqrt(len(draws)), rel=0.1)
