"""The GPU makers' own providers in Windows ML's catalogue."""

import ctypes
import json
import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar

from ...errors import UnavailableError
from ...launchers.cuda import CudaDriver
from ...launchers.hip import HipDriver
from . import catalogue
from .base import Attachment, digit
from .plugins import Plugin
from .rocm import refuse_overrides


class FromCatalogue(Plugin):
    @classmethod
    def how_to_set_up(cls) -> str | None:
        return catalogue.SETUP_HINT


class AmdGpu(FromCatalogue):
    name = "AMDGPUExecutionProvider"
    title = "AMD's provider"
    choices: ClassVar[dict[str, Any]] = {"exhaustive_search": (False, True), "hip_graph": (False, True)}

    def spelled(self) -> dict[str, str]:
        return {
            "profile": "migraphx",  # left alone, it hands some cards to DirectML, which competes already
            "exhaustive_tune": digit(self.settings["exhaustive_search"]),
            "hip_graph_enable": digit(self.settings["hip_graph"]),
        }

    def local_options(self) -> dict[str, str]:
        """Whichever adapter it is given, it computes on HIP's device of this number."""
        refuse_overrides()
        luid, luids = int(self.ep_device.device.metadata["LUID"]), HipDriver().luids()
        if luid not in luids:
            raise UnavailableError(f"HIP does not list device {self.index}.", self.start_hint)
        return {"device_id": str(luids.index(luid)), "cache_dir": str(self.cache)}


class TensorRtRtx(FromCatalogue):
    name = "NvTensorRTRTXExecutionProvider"
    title = "TensorRT for RTX"
    choices: ClassVar[dict[str, Any]] = {"graph_capture": (False, True)}

    @cached_property
    def ep_device(self) -> Any:
        """It counts its cards in any order, and computes on CUDA's device of that number, whichever card that is."""
        luid, luids = int(super().ep_device.device.metadata["LUID"]), _cuda_luids()
        for item in self.registered():
            if luids[int(item.ep_options["device_id"])] == luid:
                return item
        hint = "Hide the cards before RTX 30 with CUDA_VISIBLE_DEVICES."
        raise UnavailableError(f"{self.title} would compute on another card than device {self.index}.", hint)

    def attach(self, options: Any) -> Attachment:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the provider has no option for it
        return super().attach(options)

    def spelled(self) -> dict[str, str]:
        return {"enable_cuda_graph": digit(self.settings["graph_capture"])}


class OpenVino(FromCatalogue):
    name = "OpenVINOExecutionProvider"
    title = "Intel's provider"

    def spelled(self) -> dict[str, str]:
        """For another machine. With several GPUs, of any maker, OpenVINO numbers their names."""
        return _load_config(["GPU", *(f"GPU.{number}" for number in range(4))])

    def local_options(self) -> dict[str, str]:
        return _load_config([self.ep_device.ep_metadata["ov_device"]], CACHE_DIR=str(self.cache))


class Qnn(FromCatalogue):
    """Given its device for the GPU and no option, it loads the library that computes there."""

    name = "QNNExecutionProvider"
    title = "Qualcomm's provider"


def on_offer() -> dict[str, bool]:
    return {title: catalogue.is_downloaded(entry) for title, entry in _entries().items()}


def fetch(title: str) -> None:
    catalogue.make_ready(_entries()[title], title)


def _entries() -> dict[str, Any]:
    if not catalogue.is_installed():
        raise UnavailableError("That Python has no Windows ML.", "Install windowsml[with-ort] in it.")
    kinds = (AmdGpu, TensorRtRtx, OpenVino, Qnn)
    return {kind.title: entry for kind in kinds if (entry := catalogue.entry_for(kind.name))}


def _cuda_luids() -> list[int]:
    """What Windows knows each device by, in the order of their indices."""
    driver, luids, luid, nodes = CudaDriver(), [], ctypes.c_uint64(), ctypes.c_uint()
    with driver.required():
        driver.call("Init", 0)
        for index in range(driver.number("DeviceGetCount")):
            driver.call("DeviceGetLuid", ctypes.byref(luid), ctypes.byref(nodes), driver.number("DeviceGet", index))
            luids.append(luid.value)
    return luids


def _load_config(devices: Iterable[str], **more: str) -> dict[str, str]:
    """Left alone, OpenVINO would compute everything in fp16 on a GPU. It reads only its device's exact name here."""
    return {"load_config": json.dumps({name: {"EXECUTION_MODE_HINT": "ACCURACY", **more} for name in devices})}
