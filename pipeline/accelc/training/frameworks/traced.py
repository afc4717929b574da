"""A model on its way to another build of its framework. The process in between imports no framework."""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accelc.runtime.devices import package_version
from accelc.runtime.errors import CheckError, UnavailableError, message_of
from accelc.runtime.tensors import Array

if TYPE_CHECKING:  # they need Python 3.11
    from accelc.workers.connection import Remote
    from accelc.workers.worker import Worker

TOLERANCE = 1e-3
NOISE_LENGTH = 1021  # a prime, so that repeating it makes no two rows alike
_ADAPTER = re.compile(r"DirectML: creating device on adapter (\d+) \((.*)\)")


@dataclass(frozen=True)
class Traced:
    program: bytes
    """TorchScript, from the inputs and then the state to the outputs."""
    inputs: tuple[str, ...]
    state: dict[str, Array]
    outputs: tuple[str, ...]
    steady_loss: float | None = None
    """For a step that draws random numbers, what `torch_devices.steady_loss` gives on the CPU."""


def framework_build(name: str) -> dict[str, str]:
    """Runs in a Python that is to be used for a vendor's build of a framework, and says whether it has one."""
    if name != "torch-rocm":
        package = "tensorflow-directml-plugin" if name == "tensorflow-directml" else name
        return {each: package_version(each) for each in [*["torch"] * (name == "torch-directml"), package]}
    version = package_version("torch")
    import torch

    if not torch.version.hip:
        raise UnavailableError(f"Its torch {version} is not built for ROCm.")
    return {"torch": version}


def open_device(
    worker: "Worker", package: str, provider: str, name: str | None = None, index: int = 0, xla: bool = False
) -> "Remote[Any]":
    """The framework's `OnDevice`, in the worker. Raises `UnavailableError` if it finds no such device."""
    if package == "torch":
        return worker.keep(_in_torch, provider, name, index)
    names = worker.call(_start_tensorflow, provider)
    if provider == "directml":  # it calls each one "DML", and has them in an order of its own
        adapters = dict(_ADAPTER.findall(worker.output()))
        names = [adapters.get(str(number), f"DirectML's adapter {number}") for number in range(len(names))]
    return worker.keep(_in_tensorflow, provider, names, number_among(names, name, index), xla)


def _in_torch(provider: str, name: str | None, index: int) -> object:
    from accelc.training.frameworks.torch_devices import OnDevice

    return OnDevice(provider, name, index)


def _start_tensorflow(provider: str) -> list[str]:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
    try:
        from accelc.training.frameworks.tensorflow_devices import start_devices

        return start_devices(provider)
    except (ImportError, RuntimeError) as error:  # some of a driver's libraries are loaded only on first use
        hint = "Install the release of ROCm that it is built for, or run: accelc setup tensorflow-rocm"
        problem = f"TensorFlow cannot start: {message_of(error).rstrip('.')}."
        raise UnavailableError(problem, hint if provider == "rocm" else None) from error


def _in_tensorflow(provider: str, names: list[str], index: int, xla: bool) -> object:
    from accelc.training.frameworks.tensorflow_devices import OnDevice

    return OnDevice(provider, names, index, xla)


def number_among(names: list[str], name: str | None, index: int) -> int:
    """That of the device of this name if there is one, since a framework may number them otherwise."""
    alike = [number for number, other in enumerate(names) if other == name]
    return alike[0] if alike and index not in alike else index


def require_loss(loss: float, expected: float) -> None:
    if not abs(loss - expected) < TOLERANCE * max(abs(expected), 1):
        raise CheckError(f"Wrong result: the loss is {loss:.6g} here, and {expected:.6g} in the source.")
