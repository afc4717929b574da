"""A PyTorch model on its way to another build of PyTorch. The process in between imports neither."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from accelc.runtime.tensors import Array

if TYPE_CHECKING:
    from accelc.training.frameworks.torch_devices import OnDevice


@dataclass(frozen=True)
class Traced:
    program: bytes
    """TorchScript, from the inputs and then the state to the outputs."""
    inputs: tuple[str, ...]
    state: dict[str, Array]
    outputs: tuple[str, ...]
    steady_loss: float | None = None
    """For a step that draws random numbers, what `torch_devices.steady_loss` gives on the CPU."""


def open_device(provider: str, name: str | None, index: int) -> "OnDevice":
    from accelc.training.frameworks.torch_devices import OnDevice

    return OnDevice(provider, name, index)
