import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from accelc.engines.tvm.gpu import nvrtc
from accelc.engines.tvm.gpu.nvrtc import architectures, compile_cuda
from accelc.runtime.errors import EngineError, UnavailableError

REVERSE = """
extern "C" __global__ void reverse(float* x) {
  __shared__ float tile[%d];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[63 - threadIdx.x];
}
"""
LOOK_UP = """
extern "C" __global__ void look_up(float* x, int index) {
  float table[100];
  for (int i = 0; i < 100; i++) table[i] = x[i];
  table[index] += 1;
  x[0] = table[int(x[100])];
}
"""


@pytest.mark.parametrize("architecture", ["sm_61", "sm_75", "sm_90", "sm_120"])
def test_old_and_new_cards_get_a_cubin_and_its_resources(architecture):
    assert architecture in architectures()
    cubin = compile_cuda(REVERSE % 64, architecture)
    assert cubin.code.startswith(b"\x7fELF")
    assert 0 < cubin.registers < 32
    assert (cubin.spilled_bytes, cubin.shared_bytes) == (0, 256)


def test_an_array_that_registers_cannot_hold_counts_as_spilled():
    assert compile_cuda(LOOK_UP, "sm_75").spilled_bytes == 400


def test_threads_compile_side_by_side():
    sizes = range(64, 72)
    with ThreadPoolExecutor(4) as pool:
        cubins = pool.map(lambda size: compile_cuda(REVERSE % size, "sm_75"), sizes)
    assert [cubin.shared_bytes for cubin in cubins] == [4 * size for size in sizes]


@pytest.mark.parametrize(
    ("source", "architecture", "message"),
    [
        (LOOK_UP.replace("x[i]", "y[i]"), "sm_75", r'kernel.cu\(4\): error: identifier "y" is undefined'),
        (REVERSE % 20_000, "sm_75", "too much shared data"),
        ("", "sm_75", "no kernel"),
        (LOOK_UP, "sm_35", "cannot compile for sm_35.\nIt knows sm_50"),
    ],
    ids=["syntax", "assembler", "empty", "architecture"],
)
def test_what_cannot_be_compiled_is_named(source, architecture, message):
    with pytest.raises(EngineError, match=message):
        compile_cuda(source, architecture)


@pytest.mark.skipif(
    not any(metadata.distributions(name="nvidia-cuda-nvrtc")), reason="Only PyTorch's build for CUDA brings that wheel."
)
def test_the_wheel_of_cuda_13_serves_where_it_is_alone():
    script = f"""
from accelc.engines.tvm.gpu import nvrtc
nvrtc._NAMES = nvrtc._NAMES[1:]
print(nvrtc.architectures()[0], nvrtc.compile_cuda({LOOK_UP!r}, "sm_90").spilled_bytes)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["sm_75", "400"]


def test_without_nvrtc_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(nvrtc, "_NAMES", ("libabsent.so",))
    nvrtc._first_installed.cache_clear()
    with pytest.raises(UnavailableError, match="pip install nvidia-cuda-nvrtc-cu12"):
        architectures()
