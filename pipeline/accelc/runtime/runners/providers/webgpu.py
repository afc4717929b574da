"""ONNX Runtime's WebGPU plugin."""

import sys
from functools import cached_property
from typing import Any, ClassVar

from ...devices import Device, package_version
from ...errors import UnavailableError
from ...launchers.cards import VULKAN_HINT, vulkan_cards
from ...tensors import Array, Arrays
from ..arguments import require_32_bits
from ..ort_builds import build_versions
from . import adapters
from .base import Attachment, Memory, Provider, digit, plugin_devices


class WebGpu(Provider):
    name = "WebGpuExecutionProvider"
    title = "WebGPU"
    choices: ClassVar[dict[str, Any]] = {
        "layout": ("nhwc", "nchw"),
        "int64": (True, False),
        "graph_capture": (False, True),
        "buffer_cache": ("bucket", "simple"),
        "validation": (True, False),
    }
    is_thread_safe = False
    start_hint = VULKAN_HINT if sys.platform == "linux" else "Update the graphics driver."

    @classmethod
    def devices(cls) -> list[Device]:
        """Only one: the plugin picks the most capable GPU by itself, and cannot be given another."""
        ep_device = cls._ep_device()
        cls(0, {}).start()
        versions = build_versions() | {"onnxruntime-ep-webgpu": package_version("onnxruntime-ep-webgpu")}
        if sys.platform != "linux":
            return [adapters.describe(ep_device, 0, versions)]
        # ONNX Runtime names a card on the bus, even where the only Vulkan driver is one that computes on the CPU.
        card = min(vulkan_cards(), key=lambda card: card.index)
        return [Device(card.name, driver=card.driver, software=card.is_fallback, versions=versions)]

    def attach(self, options: Any) -> Attachment:
        if self.index:
            raise UnavailableError(f"WebGPU cannot be given device {self.index}; it picks the most capable itself.")
        options.add_provider_for_devices([self._ep_device()], self.spelled())
        return None

    def spelled(self) -> dict[str, str]:
        spelled = {
            "powerPreference": "high-performance",
            "preferredLayout": str(self.settings["layout"]).upper(),
            "enableInt64": digit(self.settings["int64"]),
            "enableGraphCapture": digit(self.settings["graph_capture"]),
            "storageBufferCacheMode": str(self.settings["buffer_cache"]),
        }
        if not self.settings["validation"]:
            spelled["validationMode"] = "disabled"
        return spelled

    @property
    def plans_memory(self) -> bool:
        return not self.settings["graph_capture"]

    @cached_property
    def memory(self) -> Memory:
        return Memory("webgpu")

    def allocate(self, session: Any, array: Array) -> Any:
        value = session.create_ortvalue_from_shape_and_type(array.shape, array.dtype, "webgpu")
        value.update_inplace(array)
        return value

    def check_feeds(self, feeds: Arrays) -> None:
        require_32_bits(self.title, feeds)

    @classmethod
    def _ep_device(cls) -> Any:
        if ep_devices := adapters.by_performance(plugin_devices("onnxruntime_ep_webgpu", cls.title)):
            return ep_devices[0]
        software = "To allow a software adapter, good only for checks, set ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1."
        raise UnavailableError("The WebGPU plugin offers no device.", f"{cls.start_hint} {software}")
