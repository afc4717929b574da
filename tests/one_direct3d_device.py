"""Has Wine give the same Direct3D device to all who ask for one, as Windows does for each adapter."""

import ctypes
import struct
import uuid
from ctypes import byref, c_long, c_size_t, c_ulong, c_void_p

_ID3D12_DEVICE = uuid.UUID("189819f1-1db6-4b57-be54-1821339b85f7").bytes_le
_FEATURE_LEVEL_11_0, _EXECUTE_READ_WRITE = 0xB000, 0x40
_kept = []


def install():
    create, device = ctypes.WinDLL("d3d12").D3D12CreateDevice, c_void_p()
    assert create(None, _FEATURE_LEVEL_11_0, _ID3D12_DEVICE, byref(device)) == 0
    methods = ctypes.cast(device, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    query_interface = ctypes.WINFUNCTYPE(c_long, c_void_p, c_void_p, c_void_p)(methods[0])

    @ctypes.WINFUNCTYPE(c_long, c_void_p, c_long, c_void_p, c_void_p)
    def give_the_same(_adapter, _level, interface, answer):
        return query_interface(device, interface, answer) if answer else 1  # S_FALSE says that there could be one

    _kept.append(give_the_same)
    # mov rax, give_the_same; jmp rax
    jump = struct.pack("<2sQ2s", b"\x48\xb8", ctypes.cast(give_the_same, c_void_p).value, b"\xff\xe0")
    assert ctypes.windll.kernel32.VirtualProtect(create, c_size_t(len(jump)), _EXECUTE_READ_WRITE, byref(c_ulong()))
    ctypes.memmove(create, jump, len(jump))
