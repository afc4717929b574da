"""What CUDA's and HIP's libraries share. HIP copies CUDA's functions, mostly under other names."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, ClassVar

from ..devices import Device, GpuProperties
from ..errors import UnavailableError
from .base import load_library

_NO_DEVICE = 100


class DriverError(Exception):
    """Worded by the driver. Both number their errors alike."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Driver(ABC):
    """Functions go by CUDA's names, less the prefix. An argument wider than a C int must be one of ctypes' values."""

    title: ClassVar[str]
    hint: ClassVar[str]
    prefix: ClassVar[str]
    symbols: ClassVar[Mapping[str, str]]
    """Those that are more than the prefix and the name."""
    kernel_node: ClassVar[type[ctypes.Structure]]
    """With the fields `function`, `grid`, `block` and `arguments`."""

    def __init__(self) -> None:
        self._library = load_library(self.title, self.libraries(), self.hint)

    @staticmethod
    @abstractmethod
    def libraries() -> Sequence[str]:
        """The names and paths to try, in order."""

    @abstractmethod
    def label(self) -> str:
        """For `Device.driver`."""

    @abstractmethod
    def properties(self, index: int) -> GpuProperties: ...

    @abstractmethod
    def retain(self, index: int) -> Any:
        """The context that all users of the device in this process share."""

    @abstractmethod
    def release(self, index: int) -> None: ...

    @abstractmethod
    def current(self, context: Any) -> AbstractContextManager[None]:
        """Gives this thread the context, and afterwards the one that it had."""

    def devices(self, versions: dict[str, str]) -> list[Device]:
        """The most capable first."""
        with self.required():
            self.call("Init", 0)
            label, found = self.label(), []
            for index in range(self.number("DeviceGetCount")):
                name, memory = ctypes.create_string_buffer(256), c_size_t()
                self.call("DeviceGetName", name, len(name), index)
                self.call("DeviceTotalMem", byref(memory), index)
                text = name.value.decode(errors="replace")
                found.append(Device(text, index, label, versions=versions, memory=memory.value))
        if not found:
            raise UnavailableError(f"{self.title} finds no GPU.", self.hint)
        return sorted(found, key=lambda device: -device.memory)

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._function(name)(*arguments):
            raise self._error(name, status)

    def create(self, name: str, *arguments: Any) -> c_void_p:
        self.call(name, byref(handle := c_void_p()), *arguments)
        return handle

    def number(self, name: str, *arguments: Any) -> int:
        self.call(name, byref(number := c_int()), *arguments)
        return number.value

    @contextmanager
    def required(self) -> Iterator[None]:
        """For the calls without which there is no device to use."""
        try:
            yield
        except DriverError as error:
            problem = "finds no GPU" if error.status == _NO_DEVICE else f"does not work: {error}"
            raise UnavailableError(f"{self.title} {problem}.", self.hint) from error

    def _function(self, name: str) -> Any:
        try:
            return getattr(self._library, symbol := self._symbol(name))
        except AttributeError as error:
            raise UnavailableError(f"{self.title} is too old: it lacks {symbol}.", "Update it.") from error

    def _symbol(self, name: str) -> str:
        return self.symbols.get(name) or self.prefix + name

    def _error(self, name: str, status: int) -> DriverError:
        code, text = c_char_p(), c_char_p()
        self._function("GetErrorName")(status, byref(code))
        self._function("GetErrorString")(status, byref(text))
        cause = f"{code.value.decode()} ({text.value.decode()})" if code.value and text.value else f"error {status}"
        return DriverError(status, f"{self._symbol(name)} gave {cause}")
