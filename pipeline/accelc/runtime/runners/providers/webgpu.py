"""ONNX Runtime's WebGPU plugin."""

import sys
import threading
from functools import cached_property
from typing import Any, ClassVar

from ...devices import Device
from ...errors import UnavailableError
from ...launchers.cards import VULKAN_HINT, vulkan_cards
from ...tensors import Array, Arrays
from ..arguments import require_32_bits
from . import adapters
from .base import Memory, digit
from .plugins import Plugin


class WebGpu(Plugin):
    name = "WebGpuExecutionProvider"
    title = "WebGPU"
    choices: ClassVar[dict[str, Any]] = {
        "layout": ("nhwc", "nchw"),
        "int64": (True, False),
        "graph_capture": (False, True),
        "buffer_cache": ("bucket", "simple"),
        "validation": (True, False),
    }
    module = "onnxruntime_ep_webgpu"
    turn = threading.RLock()
    start_hint = VULKAN_HINT if sys.platform == "linux" else "Update the graphics driver."

    @classmethod
    def devices(cls) -> list[Device]:
        (device,) = super().devices()
        if sys.platform == "linux":
            # ONNX Runtime names a card on the bus, even where the only Vulkan driver is one that computes on the CPU.
            card = min(vulkan_cards(), key=lambda card: card.index)
            device = Device(card.name, driver=card.driver, software=card.is_fallback, versions=device.versions)
        return [device]

    @classmethod
    def how_to_set_up(cls) -> str:
        return "Run: pip install onnxruntime-ep-webgpu"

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
    def ep_devices(cls) -> dict[int, Any]:
        """Only one: the plugin picks the most capable GPU by itself, and cannot be given another."""
        if offered := adapters.numbered(cls.registered()) or dict(enumerate(cls.registered())):  # only Windows numbers
            return dict([next(iter(offered.items()))])
        software = "To allow a software adapter, good only for checks, set ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1."
        raise UnavailableError("The WebGPU plugin offers no device.", f"{cls.start_hint} {software}")
