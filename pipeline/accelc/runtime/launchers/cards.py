"""The graphics adapters as the system lists them, which gives each the same index for every provider."""

import ctypes
import struct
import uuid
from ctypes import byref, c_uint32, c_void_p
from dataclasses import dataclass, replace
from typing import Any

from ..errors import UnavailableError
from .base import load_library

SOFTWARE_VENDORS = (0x1414, 0x10005)
"""Microsoft's Basic Render Driver, and Mesa's llvmpipe."""
VULKAN_HINT = "Install a recent Vulkan driver (on Debian and Ubuntu: apt install libvulkan1 mesa-vulkan-drivers)."


@dataclass(frozen=True)
class Card:
    name: str
    vendor: int
    model: int
    index: int = 0
    rank: int = 0
    """The most capable card has the lowest."""
    memory: int = 0
    """In bytes. An integrated card has little of its own, or counts the host's."""
    driver: str = ""
    is_fallback: bool = False
    """Whether the system itself says that it computes on the CPU."""
    luid: bytes | None = None
    """What Windows knows it by, until the next boot."""


def vulkan_cards() -> list[Card]:
    """In the driver's order. Their indices follow their kinds, as the choice of ONNX Runtime's WebGPU plugin does."""
    vulkan = load_library("Vulkan", ["vulkan-1.dll" if hasattr(ctypes, "WinDLL") else "libvulkan.so.1"], VULKAN_HINT)
    version_1_1 = 1 << 22 | 1 << 12
    application = ctypes.create_string_buffer(struct.pack("iPPIPII", 0, 0, 0, 0, 0, 0, version_1_1))
    request = ctypes.create_string_buffer(struct.pack("iPIP", 1, 0, 0, ctypes.addressof(application)), 64)
    instance, count, handles = c_void_p(), c_uint32(64), (c_void_p * 64)()
    if status := vulkan.vkCreateInstance(request, None, byref(instance)):
        raise UnavailableError(f"Vulkan does not work (vkCreateInstance gave error {status}).", VULKAN_HINT)
    status = vulkan.vkEnumeratePhysicalDevices(instance, byref(count), handles)
    cards = [] if status else [_vulkan_card(vulkan, c_void_p(handle)) for handle in handles[: count.value]]
    vulkan.vkDestroyInstance(instance, None)
    if not cards:
        raise UnavailableError("Vulkan finds no device.", VULKAN_HINT)
    order = sorted(range(len(cards)), key=lambda number: cards[number].rank)
    return [replace(card, index=order.index(number)) for number, card in enumerate(cards)]


def _vulkan_card(vulkan: Any, handle: c_void_p) -> Card:
    identity = ctypes.create_string_buffer(struct.pack("i", 1000071004), 64)  # VkPhysicalDeviceIDProperties
    properties = ctypes.create_string_buffer(struct.pack("iP", 1000059001, ctypes.addressof(identity)), 1024)
    vulkan.vkGetPhysicalDeviceProperties2(handle, properties)
    version, vendor, model, kind, name = struct.unpack_from("20x4I256s", properties)
    luid, has_luid = struct.unpack_from("48x8s4xI", identity)
    vulkan.vkGetPhysicalDeviceMemoryProperties(handle, memories := ctypes.create_string_buffer(520))
    (heaps,) = struct.unpack_from("260xI", memories)
    sizes = [size for size, flags in struct.iter_unpack("QI4x", memories.raw[264:][: 16 * heaps]) if flags & 1]
    minor, patch = (version >> 14 & 0xFF, version >> 6 & 0xFF) if vendor == 0x10DE else (version >> 12 & 0x3FF, version)
    return Card(
        name.partition(b"\0")[0].decode(errors="replace"),
        vendor,
        model,
        rank={2: 0, 1: 1, 4: 3}.get(kind, 2),  # discrete, integrated, any other, CPU
        memory=max(sizes, default=0),
        driver=f"{version >> 22}.{minor}.{patch & 0xFFF}",
        is_fallback=kind == 4,
        luid=luid if has_luid else None,
    )


_DXGI_FACTORY_6 = uuid.UUID("c1b6694f-ff09-44a9-b03c-77900a0a1d17").bytes_le
_DXGI_ADAPTER_1 = uuid.UUID("29038f61-3839-4626-91fd-086879011a05").bytes_le
# Places in the interfaces' tables of methods.
_RELEASE, _GET_DESC_1, _ENUM_ADAPTERS_1, _ENUM_ADAPTER_BY_GPU_PREFERENCE = 2, 10, 12, 29
_HIGH_PERFORMANCE = _SOFTWARE_FLAG = 2


def dxgi_cards() -> list[Card]:
    """Windows' own list, whose indices and ranks DirectML has too. Adapter 0 drives the display."""
    hint, factory = "Direct3D 12 needs Windows 10 1903 or later.", c_void_p()
    if status := load_library("DXGI", ["dxgi.dll"], hint).CreateDXGIFactory1(_DXGI_FACTORY_6, byref(factory)):
        raise UnavailableError(f"Windows does not list its graphics adapters (error {status & 0xFFFFFFFF:08X}).", hint)

    def listed(method: int, *arguments: Any) -> list[Card]:
        cards: list[Card] = []
        while not _call(factory, method, c_uint32(len(cards)), *arguments, ctypes.pointer(adapter := c_void_p())):
            _call(adapter, _GET_DESC_1, ctypes.pointer(description := ctypes.create_string_buffer(312)))
            _call(adapter, _RELEASE)
            text, vendor, model, memory, luid, flags = struct.unpack_from("256s2I8xQ16x8sI", description)
            name, is_fallback = text.decode("utf-16-le", "replace").partition("\0")[0], bool(flags & _SOFTWARE_FLAG)
            cards.append(Card(name, vendor, model, len(cards), memory=memory, is_fallback=is_fallback, luid=luid))
        return cards

    cards = listed(_ENUM_ADAPTERS_1)
    preferred = listed(_ENUM_ADAPTER_BY_GPU_PREFERENCE, c_uint32(_HIGH_PERFORMANCE), ctypes.c_char_p(_DXGI_ADAPTER_1))
    _call(factory, _RELEASE)
    ranks = {card.luid: card.index for card in preferred}
    return [replace(card, rank=ranks.get(card.luid, len(cards))) for card in cards]


def numbered_as(cards: list[Card], listed: list[Card]) -> list[Card]:
    """With the indices and ranks that they have in another list. Those that it lacks come after all of its own."""
    known, strangers, numbered = {card.luid: card for card in listed}, len(listed), []
    for card in cards:
        if same := known.pop(card.luid, None):
            numbered.append(replace(card, index=same.index, rank=same.rank, is_fallback=same.is_fallback))
        else:
            numbered.append(replace(card, index=strangers, rank=strangers))
            strangers += 1
    return numbered


def _call(interface: c_void_p, method: int, *arguments: Any) -> int:
    """A method of a COM interface. 64-bit Windows has only one calling convention."""
    address = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0][method]
    return int(ctypes.CFUNCTYPE(ctypes.c_int32, c_void_p, *map(type, arguments))(address)(interface, *arguments))
