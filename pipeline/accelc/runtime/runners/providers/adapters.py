"""Describes the graphics adapters that ONNX Runtime lists."""

import re
import sys
from typing import Any

from ...devices import Device, cpu_name
from ...launchers.cards import SOFTWARE_VENDORS


def by_performance(ep_devices: list[Any]) -> list[Any]:
    """Adapter 0 drives the display, and on a laptop is the weaker one."""
    return sorted(ep_devices, key=lambda item: int(item.device.metadata.get("DxgiHighPerformanceIndex", 0)))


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
                    if winreg.QueryValueEx(key, "DriverDesc")[0] == adapter:
                        return str(winreg.QueryValueEx(key, "DriverVersion")[0])
            except OSError:  # numbers stay unused when adapters are removed
                continue
        return ""

else:
    import platform

    def _driver_version(adapter: str) -> str:
        return platform.mac_ver()[0]  # Metal's drivers come with the system
