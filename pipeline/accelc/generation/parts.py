"""One network of a model, as PyTorch runs it, and its way to a graph."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

import onnx_ir as ir
import torch

from accelc.graph.canonical import make_canonical
from accelc.runtime.errors import engine_errors
from accelc.runtime.generation.description import Generation
from accelc.runtime.tensors import Array, Arrays, AxisRange, Sample
from accelc.sources.export import Calibration
from accelc.sources.layouts import InputAxis, Layout, ModelInput
from accelc.sources.pytorch.attention import guard_hidden_rows
from accelc.sources.pytorch.exporter import Outputs, export_module


@dataclass(frozen=True)
class Part:
    name: str
    module: torch.nn.Module
    outputs: Outputs
    example: Arrays
    """To trace it with. No axis that varies may be 1 here, which exporters would take for a constant."""
    samples: Callable[[], Sequence[Sample]]
    axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """Those that vary: by input and place, their names."""
    ranges: dict[str, AxisRange] = field(default_factory=dict)
    passes: Sequence[Callable[[ir.Model], object]] = ()
    start: Arrays | None = None
    """What its state starts from, if it has any."""
    timed: Callable[[Arrays], Callable[[], object]] | None = None
    """From a sample's inputs to the call that is timed, if that is not the plain one."""

    @property
    def layout(self) -> Layout:
        def axes_of(name: str, array: Array) -> tuple[InputAxis, ...]:
            named = self.axes.get(name, {})
            return tuple(
                InputAxis(size, named.get(place), "dynamic" if place in named else "fixed")
                for place, size in enumerate(array.shape)
            )

        return Layout(tuple(ModelInput(name, x.dtype, axes_of(name, x)) for name, x in self.example.items()))

    def convert(self) -> ir.Model:
        conversion = export_module(self.module, self.outputs, self.layout, self.example)
        guard_hidden_rows(model := conversion.model, conversion.parameters)
        with engine_errors("The exported graph cannot be tidied"):
            make_canonical(model, conversion.parameters)
            if sum(bool(change(model)) for change in self.passes):
                make_canonical(model, conversion.parameters)
        return model


class Generative(Protocol):
    """A kind of model. Its methods are called while it is `ready`."""

    modules: Sequence[torch.nn.Module]

    def ready(self) -> AbstractContextManager[object]:
        """Sets it up to be exported, and afterwards puts it back as it was."""
        return nullcontext()

    def parts(self) -> list[Part]:
        """The main one first. Raises `InputError` if accelc cannot generate with this architecture."""

    def description(self) -> Generation: ...

    def tokenizer(self) -> str | None:
        """Its name in the cache."""

    def calibration(self, part: str) -> Calibration | None:
        """Without one, a reduced precision is made and judged on the part's samples."""
        return None


def on_arrays(outputs: Outputs, inputs: Arrays) -> dict[str, Array]:
    results = outputs({name: torch.tensor(array) for name, array in inputs.items()})
    return {name: tensor.contiguous().numpy() for name, tensor in results.items()}


def samples_from(outputs: Outputs, *inputs: Arrays) -> Callable[[], list[Sample]]:
    return lambda: [Sample(dict(each), on_arrays(outputs, each)) for each in inputs]
