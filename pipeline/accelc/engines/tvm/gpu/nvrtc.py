"""Compiles CUDA C with NVRTC, which needs neither a card nor a driver.

A cubin needs a driver of its compiler's major version, or a later one. So the NVRTC of CUDA 12 comes first: it serves
drivers from 525 on and cards from sm_50 on, where that of CUDA 13 needs 580 and sm_75.
"""

import ctypes
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from accelc.runtime.errors import EngineError, UnavailableError

_IN_WHEELS = ("nvidia/cuda_nvrtc/lib", "nvidia/cuda_nvrtc/bin", "nvidia/cu13/lib", "nvidia/cu13/bin/x86_64")
_NAMES = ("nvrtc64_120_0.dll", "nvrtc64_130_0.dll") if sys.platform == "win32" else ("libnvrtc.so.12", "libnvrtc.so.13")
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Cubin:
    code: bytes
    registers: int
    spilled_bytes: int
    """What each thread keeps in memory: its stack frame, and the stores of spilled registers."""
    shared_bytes: int


def architectures() -> list[str]:
    """Those that code can be compiled for, the oldest first."""
    return _nvrtc().architectures


def compile_cuda(source: str, architecture: str) -> Cubin:
    """The source can include no header. Threads may call this at once, and then compile side by side."""
    nvrtc = _nvrtc()
    if architecture not in nvrtc.architectures:
        raise EngineError(
            "NVRTC {}.{} cannot compile for {}.".format(*nvrtc.version, architecture),
            f"It knows {', '.join(nvrtc.architectures)}.",
        )
    code, log = nvrtc.compile(source, [f"--gpu-architecture={architecture}", "--fmad=true", "--ptxas-options=-v"])

    def most(what: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {what}", log)), default=0)

    if not (registers := most("registers")):
        raise EngineError("NVRTC finds no kernel in the source.")
    return Cubin(code, registers, most("bytes stack frame") + most("bytes spill stores"), most("bytes smem"))


class _Nvrtc:
    def __init__(self, library: Any) -> None:
        self._library = library
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        self._call("GetSupportedArchs", numbers := (ctypes.c_int * count.value)())
        self.version = major.value, minor.value
        self.architectures = [f"sm_{number}" for number in numbers]

    def compile(self, source: str, options: list[str]) -> tuple[bytes, str]:
        """The cubin, and the log."""
        if self.version >= (12, 9):  # its cache would start the driver, and skip the assembler that writes the log
            options = [*options, "--no-cache"]
        program, flags = ctypes.c_void_p(), (ctypes.c_char_p * len(options))(*map(str.encode, options))
        self._call("CreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            status = self._library.nvrtcCompileProgram(program, len(flags), flags)
            log = self._result(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                first = re.search(r"^.*\b(error|fatal)\b.*", log, re.MULTILINE)
                raise EngineError(f"NVRTC rejects a kernel: {first[0].strip() if first else self._text_of(status)}")
            return self._result(program, "CUBIN"), log
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _result(self, program: ctypes.c_void_p, name: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{name}Size", program, ctypes.byref(size))
        self._call(f"Get{name}", program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"nvrtc{name}")(*arguments):
            raise EngineError(f"nvrtc{name} failed: {self._text_of(status)}")

    def _text_of(self, status: int) -> str:
        return str(self._library.nvrtcGetErrorString(status).decode())


def _nvrtc() -> _Nvrtc:
    with _LOADING:
        return _first_installed()


@cache
def _first_installed() -> _Nvrtc:
    for path in _in_wheels():
        # NVRTC asks for these by their bare names, which only the system's folders or an earlier load can answer.
        for builtins in path.parent.glob("*nvrtc-builtins*"):
            if ".alt." not in builtins.name:
                ctypes.CDLL(str(builtins))
        return _Nvrtc(ctypes.CDLL(str(path)))
    for name in (*_NAMES, *(f"/usr/local/cuda/lib64/{name}" for name in _NAMES)):
        with suppress(OSError):
            return _Nvrtc(ctypes.CDLL(name, winmode=0))  # with this mode, Windows looks along PATH too
    raise UnavailableError(
        "NVRTC, which compiles CUDA kernels, is not installed.", "Run: pip install nvidia-cuda-nvrtc-cu12"
    )


def _in_wheels() -> Iterator[Path]:
    paths = (Path(site, folder, name) for name in _NAMES for site in sys.path for folder in _IN_WHEELS)
    return (path.resolve() for path in paths if path.is_file())
