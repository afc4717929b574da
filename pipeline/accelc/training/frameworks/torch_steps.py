"""Steps in PyTorch itself. This needs only PyTorch and NumPy, since it runs in vendors' environments too."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.jit._fuser import optimized_execution
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from accelc.runtime.errors import InputError
from accelc.runtime.tensors import Array, Arrays
from accelc.runtime.training.check import TIMING_LR, WATCHED_STEP, Observations, Steps, observe
from accelc.runtime.training.recipe import LABELS, Recipe
from accelc.training.reference import StepPlan, fitted

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


class TorchReference:
    def __init__(
        self,
        state: Mapping[str, Tensor],
        forward: Callable[[dict[str, Tensor]], dict[str, Tensor]],
        plan: StepPlan,
        device: Any = "cpu",
        own_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        """`forward` computes the outputs from the inputs, with the tensors of `state`."""
        self._state, self._forward, self._plan, self._device = state, forward, plan, torch.device(device)
        self._training, self._own_loss = plan.training, own_loss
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
            torch.autograd.backward(loss)
            if number == 1:
                gradients = _arrays({name: weight.grad for name, weight in self._trained.items()}, weights)
                self._plan.require_unreached(
                    _arrays({name: item.grad for name, item in self._unreached.items()}, weights)
                )
            losses.append(self._update(optimizer, loss, lr, number))
            if number == WATCHED_STEP:
                after = _arrays(
                    self._trained | {name: self._state[name] for name in self._training.statistics}, weights
                )
        self._require_the_rest_unchanged(weights)
        return observe(losses, gradients, weights, after)

    def stepping(self, weights: Arrays, batch: Arrays) -> Callable[[], float]:
        optimizer, numbers = self._start(weights), count(1)

        def step() -> float:
            torch.autograd.backward(loss := self._loss(batch))
            return self._update(optimizer, loss, TIMING_LR, next(numbers))

        return step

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
        for weight in self._state.values():
            weight.grad = None
        groups = [
            _settings(part) | {"params": [each for name, each in self._trained.items() if own is None or name in own]}
            for part, own in self._training.recipe.parts().values()
        ]
        return _OPTIMIZERS[self._training.recipe.optimizer](groups, lr=self._training.recipe.lr)

    def _loss(self, batch: Arrays) -> Tensor:
        tensors = {name: torch.tensor(array).to(self._device) for name, array in batch.items()}
        criterion, kind = self._training.criterion, self._training.recipe.loss
        if kind == "model":
            return self._forward(tensors)[criterion.output].reshape(())
        labels = tensors.pop(LABELS)
        output = self._forward(tensors)[criterion.output]
        if self._own_loss:
            return self._own_loss(output, labels).reshape(())
        if criterion.class_axis is not None:
            scores = output.movedim(criterion.class_axis, -1).flatten(0, -2)
            scores, recipe = scores.log() if criterion.probabilities else scores, self._training.recipe
            weights = scores.new_tensor(recipe.class_weights) if recipe.class_weights else None
            return functional.cross_entropy(scores, labels.flatten(), weights, label_smoothing=recipe.label_smoothing)
        if kind == "mse":
            return functional.mse_loss(output, labels.reshape(output.shape))
        if criterion.probabilities:
            return functional.binary_cross_entropy(output, labels.reshape(output.shape))
        return functional.binary_cross_entropy_with_logits(output, labels.reshape(output.shape))

    def _update(self, optimizer: torch.optim.Optimizer, loss: Tensor, lr: float, number: int) -> float:
        recipe, weights = self._training.recipe, [weight.detach() for weight in self._trained.values()]
        if number % recipe.accumulate == 0:
            for group, (part, _) in zip(optimizer.param_groups, recipe.parts().values(), strict=True):
                group["lr"] = lr * (part.lr / recipe.lr)
            for weight in self._trained.values():
                if recipe.accumulate > 1 and weight.grad is not None:
                    weight.grad /= recipe.accumulate
            if recipe.clip_norm:
                torch.nn.utils.clip_grad_norm_(self._trained.values(), recipe.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            if clip := recipe.clip:
                for weight in weights:
                    weight.clamp_(-clip, clip)
        if self._device.type != "cpu":  # torch-directml has no other way to wait for the update
            weights[-1].flatten()[0].item()
        return loss.item()


def _settings(recipe: Recipe) -> dict[str, Any]:
    """Each optimiser reads those that it knows."""
    shared = {"momentum": recipe.momentum, "nesterov": recipe.nesterov, "weight_decay": recipe.weight_decay}
    squares = {"betas": (recipe.momentum, recipe.memory), "alpha": recipe.memory}
    return shared | squares | ({} if recipe.epsilon is None else {"eps": recipe.epsilon})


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
