"""From a TIR function to what a launcher loads: TVM's generator for each dialect, and what has to be mended in it."""

import re
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.target.codegen import llvm_get_cpu_archlist

from accelc.runtime.errors import EngineError

from . import Dialect, Gpu
from .code import Phase
from .nvrtc import compile_cuda
from .routines import Binary

_DEVICE_KERNEL = 2
"""TVM's calling convention for one."""
_OPENCL_TYPES = {"float32": "float", "float16": "half", "int32": "int"}
_linked = threading.local()


def _keep(code: bytes) -> bytes:
    _linked.code = bytes(code)
    return code


# Without these two, the generator for Radeons looks for ROCm's device libraries and for a linker.
tvm.register_global_func("tvm_callback_rocm_bitcode_path", lambda: [str(Path(__file__).with_name("amdgpu.ll"))], True)
tvm.register_global_func("tvm_callback_rocm_link", _keep, True)


def generate(phase: Phase, name: str, gpu: Gpu) -> Binary:
    return _GENERATORS[gpu.dialect](phase, name, gpu)


def cuda_source(phase: Phase, name: str, gpu: Gpu) -> str:
    source: str = _built(phase.function, name, {"kind": "cuda", "arch": gpu.architecture}).inspect_source()
    return Path(__file__).with_name("prelude.cu").read_text(encoding="utf-8") + source[source.rindex('extern "C"') :]


def cuda_binary(source: str, gpu: Gpu) -> Binary:
    """The assembler may spill a few registers to fit one more group into a unit, unless it is told that one will do."""
    cubin = compile_cuda(source, gpu.architecture)
    if cubin.spilled_bytes:
        source = re.sub(r"(__launch_bounds__\(\d+)\)", r"\1, 1)", source)
        cubin = compile_cuda(source, gpu.architecture)
    return Binary(cubin.code, source, cubin.registers, cubin.spilled_bytes)


def _wgsl(phase: Phase, name: str, gpu: Gpu) -> Binary:
    """TVM folds long grids into a second axis, where launchers split them instead."""
    target = {"kind": "webgpu", "max_shared_memory_per_block": gpu.shared_bytes}
    source = _built(_with_exact_constants(phase.function), name, target).inspect_source()
    source = re.sub(r"(?m)^.*(packGridDimX|num_workgroups).*\n", "", source).replace("blockIdx.z * gridDim.x + ", "")
    source = source.replace("-2147483648i", "i32(-2147483648)")  # the sign is no part of a literal
    # TVM's variables are arrays of one, which Direct3D's older compiler is slow to see through.
    source = re.sub(r"\b(variable\w*)(?:\[0i\]|( : )array<(.*), 1>)", r"\1\2\3", source)
    for number, (tensor, _) in enumerate(phase.bindings):
        if not tensor.is_constant:
            source = source.replace(
                f"@binding({number}) var<storage, read>", f"@binding({number}) var<storage, read_write>"
            )
    return Binary(source.encode(), source)


def _opencl(phase: Phase, name: str, gpu: Gpu) -> Binary:
    """OpenCL has no addresses inside a buffer, so the kernel adds the offsets."""
    source = _built(_with_exact_constants(phase.function), name, {"kind": "opencl"}).inspect_source()
    body = source[source.rindex("__kernel") :].partition("\n")[2]
    body = re.sub(r"\b((?:float|int)4)\(", r"(\1)(", body)  # TVM makes vectors as C++ would
    arguments, addresses = "", ""
    for number, (_, dtype) in enumerate(phase.bindings):
        element, _, lanes = dtype.partition("x")
        pointer = f"__global {_OPENCL_TYPES[element]}{lanes}*"
        arguments += f"__global char* memory{number}, ulong offset{number}, "
        addresses += f"  {pointer} restrict tensor{number} = ({pointer})(memory{number} + offset{number});\n"
    size = f"__attribute__((reqd_work_group_size({phase.threads}, 1, 1)))"
    source = f"__kernel {size} void {name}({arguments}int first) {{\n{addresses}{body}"
    return Binary(source.encode(), source)


def _cuda(phase: Phase, name: str, gpu: Gpu) -> Binary:
    return cuda_binary(cuda_source(phase, name, gpu), gpu)


def _amdgpu(phase: Phase, name: str, gpu: Gpu) -> Binary:
    if gpu.architecture not in (known := radeon_architectures()):  # LLVM would end the process
        raise EngineError(f"TVM's LLVM cannot compile for {gpu.architecture}.", f"It knows {', '.join(known)}.")
    # LLVM would otherwise join fp16 neighbours into accesses that are not aligned, which the emulator
    # that tests this code cannot run.
    features = ["-unaligned-access-mode", *["+cumode"] * phase.confined]
    target = {"kind": "rocm", "mcpu": gpu.architecture, "mattr": features, "thread_warp_size": gpu.wave}
    assembly = _built(phase.function, name, target).inspect_source("asm")
    figures = dict(re.findall(r"\.(\w+): +(\d+)", assembly))
    return Binary(_linked.code, assembly, int(figures["vgpr_count"]), int(figures["private_segment_fixed_size"]))


@cache
def radeon_architectures() -> list[str]:
    """Those that LLVM knows, from Polaris on."""
    names = llvm_get_cpu_archlist(tvm.target.Target({"kind": "llvm", "mtriple": "amdgcn-amd-amdhsa"}))
    return [str(name) for name in names if re.fullmatch(r"gfx[89]\w\w|gfx1\w{3}", name)]


_GENERATORS: dict[Dialect, Callable[[Phase, str, Gpu], Binary]] = {
    "wgsl": _wgsl,
    "opencl": _opencl,
    "cuda": _cuda,
    "amdgpu": _amdgpu,
}


def _built(function: Any, name: str, settings: dict[str, Any]) -> Any:
    target = tvm.target.Target(settings)
    attributes = {"global_symbol": name, "target": target, "calling_conv": _DEVICE_KERNEL, "tirx.noalias": True}
    function = function.with_attr(attributes | {"tirx.kernel_launch_params": ["blockIdx.x", "threadIdx.x"]})
    module = tirx.transform.LowerIntrin()(tvm.IRModule({name: function}))
    return tvm.get_global_func(f"target.build.{settings['kind']}")(module, target)


def _with_exact_constants(function: Any) -> Any:
    """TVM prints floats with seven digits, and has no spelling for infinity. Their bits need neither."""

    def exact(constant: Any) -> Any:
        with np.errstate(over="ignore"):
            number = np.float32(constant.value)
            if np.isfinite(number) and np.float32(f"{number:e}") == number:
                return constant
        return tirx.reinterpret("float32", tirx.IntImm("uint32", int(number.view(np.uint32))))

    return tvm_ffi.structural_map(function, (tirx.FloatImm, exact))
