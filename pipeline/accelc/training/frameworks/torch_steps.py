"""Steps in PyTorch itself. This needs only PyTorch and NumPy, since it runs in vendors' environments too."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.jit._fuser import optimized_execution
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array, Arrays
from accelc.runtime.training.check import TIMING_LR, WATCHED_STEP, Observations, Steps, observe
from accelc.runtime.training.recipe import LABELS
from accelc.training.reference import StepPlan, fitted


class TorchReference:
    def __init__(
        self,
        state: Mapping[str, Tensor],
        forward: Callable[[dict[str, Tensor]], dict[str, Tensor]],
        plan: StepPlan,
        device: Any = "cpu",
    ) -> None:
        """`forward` computes the outputs from the inputs, with the tensors of `state`."""
        self._state, self._forward, self._plan, self._device = state, forward, plan, torch.device(device)
        self._training = plan.training
        self._trained = {name: state[name] for name in plan.training.trained}
        self._unreached = {name: state[name] for name in plan.unreached}
        free = {id(tensor) for tensor in (self._trained | self._unreached).values()}
        for tensor in state.values():
            tensor.requires_grad_(id(tensor) in free)

    def follow(self, weights: Arrays, steps: Steps) -> Observations:
        optimizer, losses, after = self._start(weights), [], {}
        for number, (batch, lr) in enumerate(steps, 1):
            with GivenNoise(self._plan.noise(number)), optimized_execution(False):
                loss = self._loss(batch)
            losses.append(self._update(optimizer, loss, lr))
            if number == 1:
                gradients = _arrays({name: weight.grad for name, weight in self._trained.items()}, weights)
                self._plan.require_unreached(
                    _arrays({name: item.grad for name, item in self._unreached.items()}, weights)
                )
            if number == WATCHED_STEP:
                after = _arrays(
                    self._trained | {name: self._state[name] for name in self._training.statistics}, weights
                )
        self._require_the_rest_unchanged(weights)
        return observe(losses, gradients, weights, after)

    def stepping(self, weights: Arrays, batch: Arrays) -> Callable[[], float]:
        optimizer = self._start(weights)
        return lambda: self._update(optimizer, self._loss(batch), TIMING_LR)

    def _require_the_rest_unchanged(self, weights: Arrays) -> None:
        training = self._training
        for name in sorted(weights.keys() - {*training.trained, *training.statistics, *training.counters}):
            if self._state[name].numpy(force=True).tobytes() != weights[name].tobytes():
                raise InputError(
                    f"The model changes {name!r} as it trains, and accelc cannot follow that.",
                    "Only the optimiser and batch norm may change a model's state.",
                )

    def _start(self, weights: Arrays) -> torch.optim.Optimizer:
        with torch.no_grad():
            for name in self._state.keys() & weights.keys():
                self._state[name].copy_(torch.tensor(weights[name]))
        recipe = self._training.recipe
        kinds: dict[str, Callable[..., torch.optim.Optimizer]] = {
            "sgd": partial(torch.optim.SGD, momentum=recipe.momentum),
            "rmsprop": partial(torch.optim.RMSprop, momentum=recipe.momentum),
            "adam": partial(torch.optim.Adam, betas=(recipe.momentum, 0.999)),
            "adamw": partial(torch.optim.AdamW, betas=(recipe.momentum, 0.999)),
        }
        return kinds[recipe.optimizer](self._trained.values(), lr=recipe.lr, weight_decay=recipe.weight_decay)

    def _loss(self, batch: Arrays) -> Tensor:
        tensors = {name: torch.tensor(array).to(self._device) for name, array in batch.items()}
        criterion, kind = self._training.criterion, self._training.recipe.loss
        if kind == "model":
            return self._forward(tensors)[criterion.output].reshape(())
        labels = tensors.pop(LABELS)
        output = self._forward(tensors)[criterion.output]
        if criterion.class_axis is not None:
            scores = output.movedim(criterion.class_axis, -1).flatten(0, -2)
            return functional.cross_entropy(scores.log() if criterion.probabilities else scores, labels.flatten())
        if kind == "mse":
            return functional.mse_loss(output, labels.reshape(output.shape))
        if criterion.probabilities:
            return functional.binary_cross_entropy(output, labels.reshape(output.shape))
        return functional.binary_cross_entropy_with_logits(output, labels.reshape(output.shape))

    def _update(self, optimizer: torch.optim.Optimizer, loss: Tensor, lr: float) -> float:
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        weights = [weight.detach() for weight in self._trained.values()]
        if clip := self._training.recipe.clip:
            for weight in weights:
                weight.clamp_(-clip, clip)
        if self._device.type != "cpu":  # torch-directml has no other way to wait for the update
            weights[-1].flatten()[0].item()
        return loss.item()


class GivenNoise(TorchDispatchMode):
    """On the CPU every kind of dropout, that inside attention too, comes down to these few calls."""

    def __init__(self, noise: Iterable[Array]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._noise = iter(noise)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, aten = func(*args, **(kwargs or {})), torch.ops.aten
        if func in (aten.bernoulli_.float, aten.bernoulli.p):
            return result.copy_(self._next(result) < (args[1] if len(args) > 1 else 0.5))
        if func in (aten.rand.default, aten.rand_like.default):
            return result.copy_(self._next(result))
        if func in (aten.randn.default, aten.randn_like.default):
            return result.copy_((-2 * (1 - self._next(result)).log()).sqrt() * (math.tau * self._next(result)).cos())
        return result

    def _next(self, like: Tensor) -> Tensor:
        if (noise := next(self._noise, None)) is None:
            raise InputError("The model draws random numbers in a way that its exported graph does not show.")
        return torch.tensor(fitted(noise, tuple(like.shape)))


def _arrays(tensors: Mapping[str, Tensor | None], like: Arrays) -> dict[str, Array]:
    return {name: like[name] * 0 if item is None else item.numpy(force=True).copy() for name, item in tensors.items()}
