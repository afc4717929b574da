"""Which makers' GPUs the operating system lists. Nothing here loads a driver, so it is quick and cannot crash."""

import platform
import re
import sys
from pathlib import Path

AMD, APPLE, INTEL, NVIDIA, QUALCOMM = "AMD", "Apple", "Intel", "NVIDIA", "Qualcomm"
OTHER = "other"

_PCI_VENDORS = {0x1002: AMD, 0x10DE: NVIDIA, 0x8086: INTEL, 0x5143: QUALCOMM}
_PCI_GPU_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators without a display


def gpu_makers(root: Path = Path("/")) -> set[str]:
    if sys.platform == "win32":
        return _windows_makers()
    elif sys.platform == "darwin":  # noqa: RET505 (mypy reads platform checks only as branches)
        return {APPLE if platform.machine() == "arm64" else OTHER}
    else:
        return _linux_makers(root)


def no_gpu(maker: str | None = None) -> str | None:
    """Says so if this machine has no GPU, or none from `maker`."""
    makers = gpu_makers()
    if maker is None:
        return None if makers else "This machine has no GPU."
    return None if maker in makers else f"This machine has no {maker} GPU."


def is_wsl(root: Path = Path("/")) -> bool:
    return (root / "dev/dxg").exists()


def radeon_architectures(root: Path = Path("/")) -> list[str]:
    """As the Linux driver reports them, such as `gfx1031`, whatever `HSA_OVERRIDE_GFX_VERSION` says."""
    architectures = []
    for node in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        found = re.search(r"^gfx_target_version (\d+)", _text(node), re.MULTILINE)
        if found and (version := int(found[1])):  # the CPU is a node too, of version 0
            architectures.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return architectures


def _linux_makers(root: Path) -> set[str]:
    makers = {
        _PCI_VENDORS.get(int(_text(device / "vendor") or "0", 16))
        for device in root.glob("sys/bus/pci/devices/*")
        if _text(device / "class").startswith(_PCI_GPU_CLASSES)
    }
    # Containers, WSL and Arm boards show a GPU only through its driver's files.
    signs = {
        "dev/kfd": AMD,
        "dev/nvidiactl": NVIDIA,
        "usr/lib/wsl/lib/libcuda.so*": NVIDIA,
        "usr/lib/wsl/drivers/*/amdxc64.so": AMD,
        "usr/lib/wsl/drivers/*/*/amdxc64.so": AMD,
        "usr/lib/wsl/drivers/*/igd12um*64.dll": INTEL,
        "dev/dxg": OTHER,
        "dev/dri/renderD*": OTHER,
    }
    makers |= {maker for pattern, maker in signs.items() if any(root.glob(pattern))}
    return {maker for maker in makers if maker}


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii", errors="replace")
    except OSError:  # a container may list devices that it cannot read
        return ""


if sys.platform == "win32":
    import winreg

    _DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"

    def _windows_makers() -> set[str]:
        makers = set()
        for number in range(32):
            try:
                with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{_DISPLAY_ADAPTERS}\{number:04}") as key:
                    identifier = str(winreg.QueryValueEx(key, "MatchingDeviceId")[0]).upper()
            except OSError:  # numbers stay unused when adapters are removed
                continue
            makers |= {maker for vendor, maker in _PCI_VENDORS.items() if f"VEN_{vendor:04X}" in identifier}
            makers |= {QUALCOMM} if "QCOM" in identifier else set()
        return makers
