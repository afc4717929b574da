"""Providers that are libraries of their own, which come from a package or from Windows ML's catalogue."""

from dataclasses import replace
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import onnxruntime as ort

from ...devices import Device, package_version
from ...errors import UnavailableError
from ..ort_builds import build_versions
from . import adapters, catalogue
from .base import Attachment, Memory, Provider
from .messages import plain


class Plugin(Provider):
    """As it stands, it serves a GPU on Windows, under the index that DirectML has for it."""

    module: ClassVar[str | None] = None
    """Of the package that holds it. Where that is installed, it goes before the catalogue."""
    start_hint: ClassVar[str | None] = "Update the graphics driver."

    @classmethod
    def is_installed(cls) -> bool:
        try:
            return cls.is_packaged() or catalogue.entry_for(cls.name) is not None
        except UnavailableError:  # the build's own providers still work, and `devices` gives the cause
            return False

    @classmethod
    def is_packaged(cls) -> bool:
        return cls.module is not None and find_spec(cls.module) is not None

    @classmethod
    def devices(cls) -> list[Device]:
        devices = [adapters.describe(item, index, cls.versions()) for index, item in cls.ep_devices().items()]
        cls(devices[0].index, {}).start()
        if cls.is_packaged():
            return devices
        # Windows updates it unasked, after which what was tuned must be checked again.
        own = f"{cls.title} {cls._entry().version}"
        return [replace(device, driver=" with ".join(filter(None, [device.driver, own]))) for device in devices]

    @classmethod
    def versions(cls) -> dict[str, str]:
        package = str(cls.module).replace("_", "-") if cls.is_packaged() else catalogue.PACKAGE
        return build_versions() | {package: package_version(package)}

    @classmethod
    def ep_devices(cls) -> dict[int, Any]:
        """By index, the most capable first. A plugin may also offer processors and NPUs, which are not the target."""
        if not (gpus := adapters.numbered(cls.registered())):
            raise UnavailableError(f"{cls.title} finds no GPU that it supports.", cls.start_hint)
        return gpus

    @classmethod
    @cache
    def registered(cls) -> list[Any]:
        """All the devices that it offers. A library can be registered only once in a process."""
        if not hasattr(ort, "get_ep_devices"):
            raise UnavailableError(f"ONNX Runtime {ort.__version__} is too old for plugins.", cls.how_to_set_up())
        if not any(cls.is_named(item.ep_name) for item in ort.get_ep_devices()):  # the application may have been first
            try:
                ort.register_execution_provider_library(*cls._library())
            except UnavailableError:
                raise
            except Exception as error:
                raise UnavailableError(f"{cls._subject()} cannot be loaded: {plain(error)}") from error
        return [item for item in ort.get_ep_devices() if cls.is_named(item.ep_name)]

    @cached_property
    def ep_device(self) -> Any:
        if self.index not in (offered := self.ep_devices()):
            raise UnavailableError(f"{self.title} does not reach device {self.index}.")
        return offered[self.index]

    def attach(self, options: Any) -> Attachment:
        options.add_provider_for_devices([self.ep_device], self.spelled() | self.local_options())
        return None

    def local_options(self) -> dict[str, str]:
        """Those that hold only on this machine, such as its folders."""
        return {}

    @cached_property
    def memory(self) -> Memory:
        """The host's, if the plugin has no allocator of its own."""
        own = self.ep_device.memory_info(ort.OrtDeviceMemoryType.DEFAULT)
        return Memory("gpu", own.device_id, own.device_vendor_id) if own else Memory()

    @classmethod
    def _library(cls) -> tuple[str, str]:
        """Its label, which some take for their name, and its path."""
        if not cls.is_packaged():
            return cls._entry().name, catalogue.library_of(cls._entry(), cls.title)
        package = import_module(str(cls.module))
        if hasattr(package, "get_library_paths"):
            return cls.name, dict(zip(package.get_ep_names(), package.get_library_paths(), strict=True))[cls.name]
        return cls.name, package.get_library_path()

    @classmethod
    def _subject(cls) -> str:
        return f"The {cls.title} plugin" if cls.module else cls.title

    @classmethod
    def _entry(cls) -> Any:
        if (entry := catalogue.entry_for(cls.name)) is None:
            raise UnavailableError(f"{cls._subject()} is not installed.", cls.how_to_set_up())
        return entry
