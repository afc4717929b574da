"""Links Radeon objects, as HIP requires. The linker is in comgr, a library that comes with HIP."""

import ctypes
import os
import struct
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_bool, c_char_p, c_size_t, c_uint64
from pathlib import Path
from typing import Any

from ..errors import EngineError, message_of
from .base import Kernel, load_library

ROCM_HINT = (
    "Install AMD's Adrenalin driver."
    if sys.platform == "win32"
    else "Install ROCm, join the groups render and video, and check it with rocminfo."
)
_LOG, _RELOCATABLE, _EXECUTABLE = 5, 7, 8  # kinds of data
_ELF_HEADER = struct.Struct("<4s12xH22xQ10xHH2x")


def rocm_libraries(name: str, versions: Sequence[int]) -> list[str]:
    """The names that one of AMD's libraries may have, and then its paths outside the loader's folders."""
    if sys.platform == "win32":
        return [*(f"{name}_{version}.dll" for version in versions), f"{name}.dll"]
    files = [*(f"lib{name}.so.{version}" for version in versions), f"lib{name}.so"]
    root = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    homes = [root, *sorted(root.glob("core*"))]  # from ROCm 7.13 on, it lies one folder deeper
    return [*files, *(str(home / "lib" / file) for home in homes for file in files)]


def libraries() -> list[str]:
    return rocm_libraries("amd_comgr", (3, 2))


def link(kernel: Kernel, processor: str) -> bytes:
    """The shared object that HIP loads."""
    library = load_library("AMD's library comgr", libraries(), ROCM_HINT)
    failure = f"The kernel {kernel.name} cannot be linked for {processor}"
    if not _is_whole_object(kernel.code):  # the linker would end the process
        raise EngineError(f"{failure}: its code is not a whole object file.")
    with ExitStack() as owned:
        return _Linker(library, owned, failure).link(kernel.code, processor)


def _is_whole_object(code: bytes) -> bool:
    if len(code) < _ELF_HEADER.size:
        return False
    magic, kind, table, entry_size, entries = _ELF_HEADER.unpack_from(code)
    return bool((magic, kind) == (b"\x7fELF", 1) and table + entry_size * entries <= len(code))


class _Linker:
    """Each of comgr's handles is a structure of one 64-bit number, which every ABI passes like the number."""

    def __init__(self, library: Any, owned: ExitStack, failure: str) -> None:
        self._library, self._owned, self._failure = library, owned, failure

    def link(self, code: bytes, processor: str) -> bytes:
        source = self._create("create_data", "release_data", _RELOCATABLE)
        self._call("set_data", source, c_size_t(len(code)), code)
        self._call("set_data_name", source, b"kernel.o")
        inputs, outputs = (self._create("create_data_set", "destroy_data_set") for _ in range(2))
        self._call("data_set_add", inputs, source)
        settings = self._create("create_action_info", "destroy_action_info")
        self._call("action_info_set_isa_name", settings, f"amdgcn-amd-amdhsa--{processor}".encode())
        self._call("action_info_set_logging", settings, c_bool(True))
        self._library.amd_comgr_get_version(byref(major := c_size_t()), byref(c_size_t()))
        link_to_executable = 7 if major.value >= 3 else 9  # comgr 3 dropped two actions, and numbered the rest anew
        if self._library.amd_comgr_do_action(link_to_executable, settings, inputs, outputs):
            log = self._result(outputs, _LOG).decode(errors="replace")
            cause = next((line for line in log.splitlines() if "error:" in line), log)
            raise EngineError(f"{self._failure}: {message_of(Exception(cause))}")
        return self._result(outputs, _EXECUTABLE)

    def _result(self, outputs: c_uint64, kind: int) -> bytes:
        data, size = self._create("action_data_get_data", "release_data", outputs, kind, c_size_t(0)), c_size_t()
        self._call("get_data", data, byref(size), None)
        self._call("get_data", data, byref(size), content := ctypes.create_string_buffer(size.value))
        return content.raw

    def _create(self, function: str, destroyer: str, *arguments: Any) -> c_uint64:
        self._call(function, *arguments, byref(handle := c_uint64()))
        self._owned.callback(self._call, destroyer, handle)
        return handle

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"amd_comgr_{function}")(*arguments):
            self._library.amd_comgr_status_string(status, byref(text := c_char_p()))
            raise EngineError(f"{self._failure}: comgr's {function} gave {(text.value or b'').decode() or status}.")
