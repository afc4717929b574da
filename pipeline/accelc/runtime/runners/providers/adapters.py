"""Describes the graphics adapters that ONNX Runtime lists."""

import re
import sys
from typing import Any

from ...devices import Device, cpu_name
from ...launchers.cards import SOFTWARE_VENDORS

_INDEX = "DxgiAdapterNumber"


def numbered(ep_devices: list[Any]) -> dict[int, Any]:
    """The GPUs by Windows' index, the most capable first. Adapter 0 drives the display, and on a laptop is the weaker.

    ONNX Runtime also lists those that only DXCore knows, or that it took for a remote desktop's. They have no index.
    """
    gpus = [item for item in ep_devices if item.device.type.name == "GPU" and _INDEX in item.device.metadata]
    gpus.sort(key=lambda item: int(item.device.metadata.get("DxgiHighPerformanceIndex", 0)))
    return {int(item.device.metadata[_INDEX]): item for item in gpus}


def describe(ep_device: Any, index: int, versions: dict[str, str]) -> Device:
    hardware = ep_device.device
    # Of Apple's it tells only the maker. Metal names them as the chip that they are part of.
    plain_name = cpu_name() if hardware.vendor == "Apple" else f"{hardware.vendor} GPU".strip()
    name = hardware.metadata.get("Description") or plain_name
    megabytes = re.match(r"\d+", hardware.metadata.get("DxgiVideoMemory", ""))
    software = hardware.vendor_id in SOFTWARE_VENDORS or hardware.type.name == "CPU"
    memory = int(megabytes[0]) << 20 if megabytes and not software else 0
    return Device(name, index, _driver_version(name), software, versions, memory=memory)


if sys.platform == "win32":
    import winreg

    _DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"

    def _driver_version(adapter: str) -> str:
        for number in range(32):
            try:
                with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{_DISPLAY_ADAPTERS}\{number:04}") as key:
                    # ONNX Runtime gives a space for whatever is not ASCII, such as a trademark sign.
                    if re.sub(r"[^\0-\x7f]", " ", winreg.QueryValueEx(key, "DriverDesc")[0]) == adapter:
                        return str(winreg.QueryValueEx(key, "DriverVersion")[0])
            except OSError:  # numbers stay unused when adapters are removed
                continue
        return ""

else:
    import platform

    def _driver_version(adapter: str) -> str:
        return platform.mac_ver()[0]  # Metal's drivers come with the system
