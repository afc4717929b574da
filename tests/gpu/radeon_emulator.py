"""A launcher that runs Radeon machine code on the emulator in tinygrad's repository, which needs clang.

The emulator runs one wave at a time and finishes every instruction at once, so it cannot notice a missing wait.
"""

import ctypes
import struct
import time
from dataclasses import dataclass
from importlib import import_module
from unittest import mock

import numpy as np

from accelc.engines.tvm.gpu import Gpu
from accelc.engines.tvm.shapes import ceil_div
from accelc.runtime.devices import Device
from accelc.runtime.launchers.base import Launcher, device_at

FAMILIES = {"gfx1100": "rdna3", "gfx1201": "rdna4", "gfx942": "cdna"}
"""The emulator's name for each architecture. A device's index is its place here."""

_SHARED_GRANULE, _SHARED_SHIFT = 512, 15
"""Where a card's command processor would tell a kernel the size of its shared memory."""
_ONLY_THE_ARGUMENTS_ADDRESS = 8


@dataclass(frozen=True)
class _Function:
    text: ctypes.Array
    threads: int
    settings: int
    granules: int
    """Of shared memory."""
    private_bytes: int


class EmulatedRadeon(Launcher):
    largest_memory = 2**30

    def __init__(self, provider, index):
        self.device = device_at(index, self.devices(provider), provider)
        self._emulator = import_module("test.mockgpu.amd.emu")

    @classmethod
    def devices(cls, provider):
        return [Device(name, index, software=True, gpu=Gpu.typical(name)) for index, name in enumerate(FAMILIES)]

    def allocate(self, size):
        """What no kernel has written is NaN."""
        return np.full(size, 255, np.uint8)

    def write(self, memory, content):
        memory[: content.size] = content

    def read(self, memory, size):
        return memory[:size].copy()

    def load(self, kernel):
        sections = _sections(kernel.code)
        shared, private, settings, preloaded = struct.unpack_from("<II44xIH", sections[".rodata"])
        assert preloaded & 0x7F == _ONLY_THE_ARGUMENTS_ADDRESS
        text = ctypes.create_string_buffer(sections[".text"] + bytes(16))  # the decoder reads ahead
        return _Function(text, kernel.threads, settings, ceil_div(shared, _SHARED_GRANULE), private)

    def record(self, submissions):
        return [dispatch for dispatches in submissions for dispatch in dispatches]

    def run(self, recording):
        for dispatch in recording:
            function, addresses = dispatch.function, [s.memory.ctypes.data + s.offset for s in dispatch.tensors]
            arguments = np.uint64([*addresses, dispatch.groups.start, *[0] * 8])  # a load may take more than it needs
            code = ctypes.addressof(function.text), len(function.text)
            grid = len(dispatch.groups), 1, 1, function.threads, 1, 1
            settings = function.settings | function.granules << _SHARED_SHIFT
            with self._room_behind(function.granules * _SHARED_GRANULE):
                self._emulator.run_asm(
                    *code, *grid, arguments.ctypes.data, settings, function.private_bytes, FAMILIES[self.device.name]
                )

    def seconds(self, recording):
        start = time.perf_counter()
        self.run(recording)
        return time.perf_counter() - start

    def _room_behind(self, shared_bytes):
        """The emulator reads shared memory for idle lanes too, at whatever 32-bit address their registers hold."""
        real = self._emulator.Buffer

        def buffer(device, words, *arguments, **options):
            return real(device, words + 2**30 * (4 * words == shared_bytes), *arguments, **options)

        return mock.patch.object(self._emulator, "Buffer", buffer)


def _sections(elf):
    """The content of each, by its name."""
    table, count, names = struct.unpack_from("<40xQ12xHH", elf)
    headers = [struct.unpack_from("<I20xQQ", elf, table + 64 * number) for number in range(count)]
    strings = elf[headers[names][1] :]
    return {strings[name : strings.index(0, name)].decode(): elf[start : start + size] for name, start, size in headers}
