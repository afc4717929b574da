"""Finds the system's cards among wgpu's adapters, and describes them."""

import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..devices import Device, GpuProperties, package_version
from ..errors import UnavailableError
from .cards import SOFTWARE_VENDORS, VULKAN_HINT, Card, dxgi_cards, numbered_as, vulkan_cards
from .wgpu_native import ffi, lib, text_of, text_view

_ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"


@dataclass(frozen=True)
class _Backend:
    title: str
    flag: int
    """Its WGPUInstanceBackend."""
    systems: tuple[str, ...]


_BACKENDS = {
    "d3d12": _Backend("Direct3D 12", 1 << 3, ("win32",)),
    "metal": _Backend("Metal", 1 << 2, ("darwin",)),
    "vulkan": _Backend("Vulkan", 1 << 0, ("linux", "win32")),
}


@dataclass(frozen=True)
class Adapter:
    device: Device
    card: Card
    handle: Any
    limits: Any
    features: tuple[int, ...]


def adapters(provider: str) -> list[Adapter]:
    """The most capable first. The system's stand-ins for a GPU are left out, as ONNX Runtime leaves them out."""
    backend = _BACKENDS[provider]
    if sys.platform not in backend.systems:
        raise UnavailableError(f"This system has no {backend.title}.")
    found, allows_software = _found(provider), os.environ.get(_ALLOW_SOFTWARE) == "1"
    if offered := [adapter for adapter in found if allows_software or not adapter.card.is_fallback]:
        return offered
    hint = VULKAN_HINT if sys.platform == "linux" else "Update the graphics driver."
    software = f" To allow a software adapter, good only for checks, set {_ALLOW_SOFTWARE}=1." * bool(found)
    raise UnavailableError(f"{backend.title} finds no GPU.", hint + software)


@cache
def _found(provider: str) -> list[Adapter]:
    cards, found = _cards(provider), dict[int, Adapter]()
    for compiler, extras in _compilers(provider):
        untaken = list(cards)
        for number, (handle, info) in enumerate(_listed(provider, extras)):
            listed = Card(text_of(info.device), info.vendorID, info.deviceID, index=number, rank=number)
            # wgpu tells no LUID, but keeps the system's order, which tells twins apart.
            if card := _take(untaken, listed) if cards else listed:
                found.setdefault(card.index, _describe(handle, info, card, compiler))
        if len(found) == len(cards):
            break
    return sorted(found.values(), key=lambda adapter: (adapter.device.software, adapter.card.rank, adapter.card.index))


def _cards(provider: str) -> list[Card]:
    """Empty for Metal, where no other provider has indices to agree with."""
    if provider == "vulkan":
        return numbered_as(vulkan_cards(), dxgi_cards()) if sys.platform == "win32" else vulkan_cards()
    return dxgi_cards() if provider == "d3d12" else []


def _take(cards: list[Card], like: Card) -> Card | None:
    for card in cards:
        if (card.name, card.vendor, card.model) == (like.name, like.vendor, like.model):
            cards.remove(card)
            return card
    return None


def _compilers(provider: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The better first. Only DXC gives fp16, but with it wgpu hides the cards that lack shader model 6."""
    if provider != "d3d12":
        yield "", {}
        return
    plugin = find_spec("onnxruntime_ep_webgpu")
    folders = [*((plugin and plugin.submodule_search_locations) or ()), Path(sys.executable).parent]
    if dxc := next((path for folder in folders if (path := Path(folder, "dxcompiler.dll")).is_file()), None):
        model, view = lib.WGPUDxcMaxShaderModel_V6_5, text_view(str(dxc).encode())
        yield "DXC", {"dx12ShaderCompiler": lib.WGPUDx12Compiler_Dxc, "dxcPath": view, "dxcMaxShaderModel": model}
    yield "FXC", {"dx12ShaderCompiler": lib.WGPUDx12Compiler_Fxc}


def _listed(provider: str, extras: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """The adapters of a new instance, which has no flags, and so no layer for debugging. They stay for good."""
    chain = {"sType": lib.WGPUSType_InstanceExtras}
    settings = ffi.new("WGPUInstanceExtras *", {"chain": chain, "backends": _BACKENDS[provider].flag, **extras})
    instance = lib.wgpuCreateInstance(ffi.new("WGPUInstanceDescriptor *", [ffi.addressof(settings.chain)]))
    handles = ffi.new("WGPUAdapter[256]")
    for handle in handles[0 : lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, handles)]:
        lib.wgpuAdapterGetInfo(handle, info := ffi.new("WGPUAdapterInfo *"))
        yield handle, info


def _describe(handle: Any, info: Any, card: Card, compiler: str) -> Adapter:
    lib.wgpuAdapterGetLimits(handle, limits := ffi.new("WGPULimits *"))
    wanted = (lib.WGPUFeatureName_ShaderF16, lib.WGPUFeatureName_TimestampQuery)
    features = tuple(feature for feature in wanted if lib.wgpuAdapterHasFeature(handle, feature))
    software = info.adapterType == lib.WGPUAdapterType_CPU or card.vendor in SOFTWARE_VENDORS
    is_discrete = info.adapterType == lib.WGPUAdapterType_DiscreteGPU and not software
    gpu = GpuProperties(
        "wgsl",
        units=2 if software else 32 if is_discrete else 8,
        shared_bytes=limits.maxComputeWorkgroupStorageSize,
        threads=min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX),
        half=lib.WGPUFeatureName_ShaderF16 in features,
    )
    # Vulkan's version is in the description, Direct3D's is in place of the vendor, and Metal's is the system's.
    driver = text_of(info.description) or card.driver or text_of(info.vendor) or platform.mac_ver()[0]
    driver = f"{driver} with {compiler}" if compiler else driver
    versions, memory = {"wgpu": package_version("wgpu")}, card.memory if is_discrete else 0
    device = Device(card.name, card.index, driver, software, versions, memory=memory, gpu=gpu)
    return Adapter(device, card, handle, limits, features)
