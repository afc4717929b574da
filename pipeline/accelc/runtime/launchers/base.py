"""What a launcher does: it allocates, copies, loads kernels, records lists of launches, and runs and times them."""

import ctypes
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ..devices import Device
from ..errors import UnavailableError
from ..tensors import Array

ALIGNMENT = 256
"""In bytes, of every span's offset: the most that any driver asks for."""
MOST_GROUPS = 65535
"""In one dispatch: the least that any driver allows."""

Memory = Any
Function = Any
Recording = Any
"""Only the launcher that made one of these three may look inside. Each is freed with its last reference."""


@dataclass(frozen=True)
class Kernel:
    """A function of some tensors and then a 32-bit integer, which it adds to the index of its group.

    In WGSL the tensors are the first bindings of group 0, and a uniform with the integer is the last. In OpenCL C each
    tensor is two arguments: a buffer, and a 64-bit offset in bytes. Elsewhere each is an address.
    """

    name: str
    code: bytes
    """Source text in UTF-8, a cubin, or a Radeon object that is yet to be linked."""
    threads: int
    """In each group, along one axis."""
    writable: tuple[bool, ...]
    """For each tensor. Only constants are not: WebGPU cannot bind one buffer in both ways."""


@dataclass(frozen=True)
class Span:
    memory: Memory
    offset: int
    size: int
    """In bytes like the offset, and a multiple of 16."""


@dataclass(frozen=True)
class Dispatch:
    function: Function
    groups: range
    tensors: Sequence[Span]
    """They may overlap."""


Submissions = Sequence[Sequence[Dispatch]]
"""Each list goes to the driver on its own."""


class Launcher(ABC):
    """One device, opened. Its work is done in the order of the calls, which come from any thread but one at a time.

    It raises `UnavailableError` if the device cannot be opened. It raises `EngineError`, naming the cause, for a kernel
    that the driver rejects, for memory that the device lacks, and for a device that was lost.
    """

    device: Device
    largest_memory: int
    """The most bytes that `allocate` can give."""

    @abstractmethod
    def __init__(self, provider: str, index: int) -> None: ...

    @classmethod
    @abstractmethod
    def devices(cls, provider: str) -> list[Device]:
        """Each with its `gpu`, the most capable first. Raises `UnavailableError`, with the cause, if there is none."""

    @classmethod
    def best_architecture(cls, device: Device, offered: Collection[str]) -> str | None:
        """Of these, the one whose code suits the device best. None if it can run none of them."""
        return device.gpu.architecture if device.gpu and device.gpu.architecture in offered else None

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """A multiple of `ALIGNMENT` bytes, whose content is undefined."""

    @abstractmethod
    def write(self, memory: Memory, content: Array) -> None:
        """To its start. `content` is contiguous bytes, a multiple of 4 of them, and may be changed on return."""

    @abstractmethod
    def read(self, memory: Memory, size: int) -> Array:
        """Waits for the device, and gives a copy of the first bytes, a multiple of 4 of them."""

    @abstractmethod
    def load(self, kernel: Kernel) -> Function: ...

    @abstractmethod
    def record(self, submissions: Submissions) -> Recording:
        """Does all that can be done ahead, and keeps the functions and memories alive."""

    @abstractmethod
    def run(self, recording: Recording) -> None:
        """Need not wait for the device. Each dispatch sees what the ones before it wrote."""

    @abstractmethod
    def seconds(self, recording: Recording) -> float:
        """Runs it, waits, and gives its time by the device's own clock."""

    def spilled_bytes(self, function: Function) -> int:
        """What each thread keeps in memory for lack of registers, where the driver tells."""
        return 0


def device_at(index: int, devices: Sequence[Device], provider: str) -> Device:
    for device in devices:
        if device.index == index:
            return device
    choices = ", ".join(f"{device.index} ({device.label})" for device in devices)
    raise UnavailableError(f"The provider {provider} has no device {index}.", f"Choose from: {choices}.")


def load_library(what: str, names: Sequence[str], hint: str) -> Any:
    errors = []
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            errors.append(str(error))  # the error itself would keep all of its callers' variables alive
    raise UnavailableError(f"{what} is not installed ({errors[0]}).", hint)


def if_driver_lives(release: Callable[..., object]) -> Callable[..., None]:
    """Makes it do nothing in the child of a fork, which lacks the driver's threads, or once Python unloads modules."""
    process, current_process, is_ending = os.getpid(), os.getpid, sys.is_finalizing

    def guarded(*arguments: Any) -> None:
        if current_process() == process and not is_ending():
            release(*arguments)

    return guarded
