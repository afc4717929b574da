"""A traced model on a GPU, in a vendor's build of PyTorch. It needs only that and NumPy, and may be as old as 2.4."""

import io
import math
import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.jit._fuser import optimized_execution

from accelc.runtime.compare import check
from accelc.runtime.devices import package_version
from accelc.runtime.errors import CheckError, UnavailableError, engine_errors
from accelc.runtime.tensors import Array, Arrays, Sample
from accelc.runtime.training.check import THE_LOSS, batch_of
from accelc.runtime.training.recipe import Training, seed_of
from accelc.support.timing import time_calls
from accelc.training.frameworks.torch_steps import GivenNoise, TorchReference
from accelc.training.frameworks.traced import NOISE_LENGTH, TOLERANCE, Traced, number_among, require_loss
from accelc.training.noise import uniform
from accelc.training.reference import StepPlan

_FALLBACK = re.compile(r"The operator '(.+?)' is not currently supported on the DML backend")
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_DROPOUT_RATES = {
    **{name + suffix: "p" for name in _DROPOUTS for suffix in ("", "_")},
    **dict.fromkeys(("gru", "lstm", "rnn_relu", "rnn_tanh"), "dropout"),
    "scaled_dot_product_attention": "dropout_p",
}
"""The operators that draw their own masks, in another way on each device, and the argument that is the rate."""

Forward = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]


class OnDevice:
    def __init__(self, provider: str, name: str | None, index: int) -> None:
        names, open_device = _devices(provider)
        if (index := number_among(names, name, index)) >= len(names):
            raise UnavailableError(f"PyTorch {torch.__version__} finds no {provider} device {index}.")
        self._device, self._name = open_device(index), names[index]
        self._packages = ["torch", *["torch-directml"] * (provider == "directml")]
        torch.backends.cudnn.allow_tf32 = False

    def describe(self) -> tuple[str, dict[str, str]]:
        return self._name, {package: package_version(package) for package in self._packages}

    def load(self, traced: Traced, samples: Sequence[Sample], training: Training | None) -> dict[str, int]:
        """Checks the model here, and gives the operators that fell back to the CPU meanwhile."""
        with engine_errors("PyTorch failed"), warnings.catch_warnings(record=True, action="always") as caught:
            if training:
                self._call = _stepping(traced, self._device, samples[0], training)
            else:
                self._call = _inferring(traced, self._device, samples[0])
        return {found[1]: 1 for warning in caught if (found := _FALLBACK.search(str(warning.message)))}

    def time(self, calls: int) -> list[float]:
        with engine_errors("PyTorch failed"), warnings.catch_warnings(action="ignore"):
            return time_calls(self._call, calls)


def steady_loss(traced: Traced, device: Any, batch: Arrays, training: Training) -> float:
    """The first step's loss with chance taken out of it: dropout is off, and any other random numbers are fixed."""
    module = _moved(traced.program, device)
    for operator, rate in _DROPOUT_RATES.items():
        for node in module.graph.findAllNodes(f"aten::{operator}"):
            zero = module.graph.insertConstant(0.0)
            zero.node().moveBefore(node)
            node.replaceInput([item.name for item in torch._C.parse_schema(node.schema()).arguments].index(rate), zero)
    step = TorchReference(*_bound(module, traced, device), StepPlan(training), device).stepping({}, batch)
    with GivenNoise(uniform(number, (NOISE_LENGTH,), seed_of(1)) for number in count()):
        return step()


def _devices(provider: str) -> tuple[list[str], Callable[[int], Any]]:
    if provider == "cpu":
        return ["CPU"], lambda _: torch.device("cpu")
    if provider == "directml":
        try:
            import torch_directml
        except ImportError as error:
            raise UnavailableError(
                f"torch-directml cannot be imported: {error}.", "Run: accelc setup torch-directml"
            ) from error
        names = [torch_directml.device_name(index).strip("\0 ") for index in range(torch_directml.device_count())]
        return names, torch_directml.device
    if not (torch.version.hip if provider == "rocm" else torch.version.cuda):
        hint = "Run: accelc setup torch-rocm" if provider == "rocm" else "Install a build of PyTorch that is."
        raise UnavailableError(f"PyTorch {torch.__version__} is not built for {provider}.", hint)
    return [*map(torch.cuda.get_device_name, range(torch.cuda.device_count()))], partial(torch.device, "cuda")


def _moved(program: bytes, device: Any) -> Any:
    """A trace has the CPU written wherever the model makes a tensor."""
    module = torch.jit.load(io.BytesIO(program))  # type: ignore[no-untyped-call]
    torch._C._jit_pass_inline(module.graph)
    for node in module.graph.findAllNodes("prim::Constant"):
        kind = node.output().type().kind()
        if kind == "DeviceObjType":
            node.s_("value", str(device))
        elif kind == "TensorType" and node.t("value").ndim:
            node.t_("value", node.t("value").to(device))
    return module


def _bound(module: Any, traced: Traced, device: Any) -> tuple[dict[str, torch.Tensor], Forward]:
    """A copy of the state on the device, and the module as a function that computes with it."""
    state = {name: torch.tensor(array).to(device) for name, array in traced.state.items()}

    def forward(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with optimized_execution(False):  # operator by operator, as the model itself runs
            outputs = module(*(tensors[name] for name in traced.inputs), *state.values())
        return dict(zip(traced.outputs, outputs, strict=True))

    return state, forward


def _stepping(traced: Traced, device: Any, sample: Sample, training: Training) -> Callable[[], object]:
    """What is timed draws its own random numbers, as it would for a user."""
    batch, module = batch_of(sample.inputs), _moved(traced.program, device)
    step = TorchReference(*_bound(module, traced, device), StepPlan(training), device).stepping({}, batch)
    loss, expected = step(), sample.outputs[THE_LOSS].item()
    if traced.steady_loss is not None and math.isfinite(loss):
        loss, expected = steady_loss(traced, device, batch, training), traced.steady_loss
    require_loss(loss, expected)
    return step


def _inferring(traced: Traced, device: Any, sample: Sample) -> Callable[[], object]:
    _, forward = _bound(_moved(traced.program, device), traced, device)

    def run(feeds: Arrays) -> dict[str, Array]:
        with torch.no_grad():
            outputs = forward({name: torch.tensor(array).to(device) for name, array in feeds.items()})
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}

    if problem := check(run, [sample], TOLERANCE).problem:
        raise CheckError(f"Wrong result: {problem}.")
    return partial(run, sample.inputs)
