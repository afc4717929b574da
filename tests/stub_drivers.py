"""Stand-ins for CUDA's and HIP's libraries, which enforce what the real ones document. Their C is in stub_driver/.

The fixtures put one in place, for this process and for those that it starts, and fail a test that breaks a rule or
leaks. A kernel takes a millisecond by a stub's clock, and computes nothing until it is given a twin for the host.
"""

import ctypes
import gc
import os
import re
import subprocess
import tempfile
import zlib
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

from accelc.runtime.launchers import comgr, launcher_class
from accelc.runtime.launchers.base import Kernel
from target_options import installed

_SOURCES = Path(__file__).with_name("stub_driver")
_FILES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so.7"}
_HEADERS = {"cuda": "headers/nvidia/cuda_runtime/include", "hip": "headers/usr/include"}
_VERSIONS = {"cuda": 12080, "hip": 70051831}
_GPUS = {
    "cuda": [("Stub GTX", "sm_75", 14, 4096), ("Stub RTX", "sm_89", 60, 8192)],
    "hip": [("Stub Radeon Graphics", "gfx90c:xnack-", 8, 16384), ("Stub Radeon RX", "gfx1100", 48, 8192)],
}
"""The better one is not the first, which is the one that a thread has unless it asks."""


class Stub:
    def __init__(self, provider, folder, patch, flags):
        self.provider, self._folder, self._patch = provider, folder, patch
        path = folder / _FILES[provider]  # a copy of its own has a state of its own
        path.write_bytes(_compiled(provider, flags))
        self.library = ctypes.CDLL(path)
        self.library.stub_twin_path.restype = ctypes.c_char_p
        patch.setattr(launcher_class(provider).driver_class, "libraries", staticmethod(lambda: [str(path)]))
        patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
        if provider == "hip":
            patch.setenv("ROCM_PATH", str(installed("comgr")))
        self.have(*_GPUS[provider])
        self.be_version(_VERSIONS[provider])

    def have(self, *gpus):
        """Each is a name, an architecture, a count of multiprocessors, and MiB of memory."""
        self._patch.setenv("STUB_GPUS", "".join(f"{','.join(map(str, gpu))};" for gpu in gpus))

    def be_version(self, number):
        self._patch.setenv("STUB_VERSION", str(number))

    def fail(self, fault):
        """From now on: `memory` runs out, an `image` is rejected, a kernel hits a bad `address` or a `timeout`, or
        CUDA's device is `busy`. An empty one ends that, though a lost device stays lost."""
        self._patch.setenv("STUB_FAULT", fault)

    def count(self, what):
        """Of live `objects`, of `graph_launches` or of `kernel_launches`, in this process."""
        return ctypes.c_int.in_dll(self.library, f"stub_{what}").value

    def take_violations(self):
        """Of every process."""
        path = self._folder / "violations"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return lines

    def add_twin(self, kernel, architecture, source):
        """From its next load on, the kernel computes what this CUDA C does."""
        image = comgr.link(kernel, architecture) if self.provider == "hip" else kernel.code
        if not (path := Path(self.library.stub_twin_path(image).decode())).exists():  # it may be loaded
            path.write_bytes(_twin(kernel.name, source))

    def add_twins_of_generated_kernels(self):
        """Of those that this process compiles from now on, so that whole graphs give their true results."""
        from accelc.engines.tvm.gpu import Gpu, codegen, dialects

        def generate(phase, name, gpu):
            binary, source = (
                dialects.generate(phase, name, gpu),
                dialects.cuda_source(phase, name, Gpu.typical("sm_75")),
            )
            self.add_twin(Kernel(name, binary.code, phase.threads, ()), gpu.architecture, source)
            return binary

        self._patch.setattr(codegen, "generate", generate)
        self._patch.setattr(codegen, "_compiled", {})

    def kernel(self, device, body, tensors, threads):
        """Real code for the device, named `probe`, that runs this CUDA C on the integer tensors t0, t1 and so on."""
        arguments = "".join(f"int* t{number}, " for number in range(tensors))
        source = f'extern "C" __global__ void __launch_bounds__({threads}) probe({arguments}int first) {{ {body} }}'
        architecture = device.gpu.architecture
        if self.provider == "cuda":
            from accelc.engines.tvm.gpu.nvrtc import compile_cuda

            code = compile_cuda(source, architecture).code
        else:
            code = _radeon_object(architecture, tensors, zlib.crc32(source.encode()) >> 1)
        kernel = Kernel("probe", code, threads, (True,) * tensors)
        self.add_twin(kernel, architecture, source)
        return kernel


@contextmanager
def stub_driver(provider, *flags):
    """The flags are gcc's."""
    with tempfile.TemporaryDirectory(prefix="stub-") as folder, pytest.MonkeyPatch.context() as patch:
        stub = Stub(provider, Path(folder), patch, flags)
        yield stub
        assert stub.take_violations() == []


@pytest.fixture(params=["cuda", "hip"])
def either_stub(request):
    """Each in turn."""
    yield from _without_leaks(request.param)


@pytest.fixture
def cuda_stub():
    yield from _without_leaks("cuda")


@pytest.fixture
def hip_stub():
    yield from _without_leaks("hip")


def _without_leaks(provider):
    with stub_driver(provider) as stub:
        yield stub
        gc.collect()
        assert stub.count("objects") == 0


def _built(*command, files=()):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in dict(files).items():
            Path(folder, name).write_text(text)
        subprocess.run([*command, "-shared", "-fPIC", "-I.", "-o", "built.so"], cwd=folder, check=True)
        return Path(folder, "built.so").read_bytes()


@cache
def _compiled(provider, flags):
    headers = installed(_HEADERS[provider])
    return _built("gcc", _SOURCES / f"{provider}.c", "-D_GNU_SOURCE", "-Werror", "-isystem", headers, *flags)


@cache
def _twin(name, source):
    kernel = re.sub(r"__shared__( alignas\(\d+\))?", r"\1 static", source.rpartition("// The rest is plain C++.")[2])
    definitions = f"-DKERNEL={name}", '-DKERNEL_FILE="kernel.cu"'
    return _built("g++", _SOURCES / "twin.cpp", "-std=c++17", *definitions, files={"kernel.cu": kernel})


def _radeon_object(architecture, tensors, mark):
    """One with the right arguments, which the mark tells from others. No stub can run its instructions."""
    from accelc.engines.tvm.gpu import Gpu
    from accelc.engines.tvm.gpu.code import Code
    from accelc.engines.tvm.gpu.dialects import generate
    from accelc.engines.tvm.gpu.routines import Tensor

    code = Code(gpu := Gpu.typical(architecture), groups=1, threads=1)
    for slot in range(tensors):
        code.store(Tensor(slot, "int32"), code.group, [mark])
    return generate(code.phase(), "probe", gpu).code
