"""A PyTorch module in training mode."""

import copy
import warnings

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from accelc.runtime.errors import AccelcWarning, InputError
from accelc.runtime.tensors import Arrays
from accelc.sources.framework import model_errors
from accelc.sources.layouts import Layout
from accelc.sources.pytorch.exporting import export_module
from accelc.sources.pytorch.model import TorchModel
from accelc.training.frameworks.base import Lesson
from accelc.training.frameworks.torch_steps import TorchReference
from accelc.training.network import Network, as_for_training


class TorchTraining:
    """Works on a copy, so that a live model is left as it was."""

    def __init__(self, source: TorchModel) -> None:
        self.source = copy.copy(source)
        with model_errors("The model cannot be copied for training"):
            self.source.module = self._module = copy.deepcopy(source.module)
        if not self._module.training:  # or else parts that its author has put in eval mode stay so
            try:
                self._module.train()
            except NotImplementedError:
                message = (
                    "This program's mode was settled at its export, so its batch norm and dropout stay as they are."
                )
                warnings.warn(message, AccelcWarning, 2)
        state = self._module.state_dict()
        self._weights = {name: tensor.numpy(force=True).copy() for name, tensor in state.items()}
        self._parameters = tuple(name for name, item in self._module.named_parameters() if item.requires_grad)

    def network(self, layout: Layout, example: Arrays) -> Network:
        module = self._module
        names: dict[int, str] = {}
        state = module.state_dict(keep_vars=True)
        aliases = {name: first for name, item in state.items() if (first := names.setdefault(id(item), name)) != name}
        norms = {name: part for name, part in module.named_modules() if isinstance(part, _BatchNorm) and _learns(part)}
        momenta = {names[id(part.running_mean)]: _momentum(name, part) for name, part in norms.items()}
        try:
            for part in norms.values():
                part.eval()  # it is exported as for inference, and `momenta` has it train
            with torch.random.fork_rng(devices=[]):
                conversion = export_module(module, self.source.outputs, layout, example)
        finally:
            for part in norms.values():
                part.train()
        return Network(
            as_for_training(conversion.model, conversion.parameters),
            self._weights,
            self._parameters,
            momenta,
            counters={names[id(part.num_batches_tracked)]: names[id(part.running_mean)] for part in norms.values()},
            aliases=aliases,
            padding_rows={
                names[id(part.weight)]: part.padding_idx
                for part in module.modules()
                if isinstance(part, torch.nn.Embedding) and part.padding_idx is not None and id(part.weight) in names
            },
        )

    def reference(self, network: Network, lesson: Lesson) -> TorchReference:
        output = lesson.training.criterion.output
        state = self._module.state_dict(keep_vars=True)
        return TorchReference(state, lambda tensors: self.source.outputs(tensors)[output], lesson)


def _learns(norm: _BatchNorm) -> bool:
    return norm.training and norm.track_running_stats


def _momentum(name: str, norm: _BatchNorm) -> float:
    if norm.momentum is None:
        raise InputError(
            f"accelc cannot train batch norm {name!r}, whose momentum is None.", "Give it one, such as 0.1."
        )
    return norm.momentum
