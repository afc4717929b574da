"""From kernels to object code, with the LLVM that is inside TVM."""

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from accelc.runtime.errors import EngineError

from ..ops import Op
from ..search import Schedule
from . import Processor
from .code import Routine
from .templates import template_for


@dataclass(frozen=True)
class ObjectCode:
    objects: dict[str, bytes]
    """Object files by name. Kernels have those of their subroutines in common."""
    phases: dict[str, int]
    """The number of tasks for each of its functions, in the order in which to call them."""
    scratch: int
    workspace: int


_Key = tuple[Op, str, Processor]
_compiled: dict[_Key, Future[ObjectCode]] = {}
"""Kept for the life of the worker, so that a build reuses what the search compiled."""
_subroutines: dict[tuple[str, Processor], bytes] = {}


def is_compiled(op: Op, schedule: Schedule, cpu: Processor) -> bool:
    return _key(op, schedule, cpu) in _compiled


def compile_kernels(kernels: Sequence[tuple[Op, Schedule]], cpu: Processor) -> list[Future[ObjectCode]]:
    """Gives finished futures, so that each kernel fails alone.

    This thread writes the TIR, which needs the interpreter, while the others run LLVM, which does not.
    """
    with ThreadPoolExecutor(cpu.threads) as executor:
        for op, schedule in kernels:
            if (key := _key(op, schedule, cpu)) in _compiled:
                continue
            symbol = f"kernel_{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}"
            try:
                _compiled[key] = executor.submit(_compile, template_for(op, cpu).routine(schedule), symbol, cpu)
            except (EngineError, RuntimeError, TypeError, ValueError) as error:
                _compiled[key] = Future()
                _compiled[key].set_exception(error)
    return [_compiled[_key(op, schedule, cpu)] for op, schedule in kernels]


@cache
def pool_code() -> bytes:
    source = resources.files(__package__).joinpath("pool.ll").read_text(encoding="utf-8")
    pause = "call void @llvm.x86.sse2.pause()" if _triple().startswith("x86") else "call void @llvm.aarch64.hint(i32 1)"
    return _assemble(source.replace("PAUSE", pause))


def directory_code(symbols: Sequence[str]) -> bytes:
    """The function `locate(table)`, which writes the address of each symbol into a table."""
    declarations = "".join(f"declare void @{symbol}(ptr, i64, ptr)\n" for symbol in symbols)
    addresses = f"[{len(symbols)} x ptr]"
    return _assemble(
        f"""{declarations}
        define dllexport i32 @__tvm_ffi_locate(ptr %self, ptr %arguments, i32 %count, ptr %result) {{
          %first = getelementptr i64, ptr %arguments, i64 1
          %table = load ptr, ptr %first
          store {addresses} [{", ".join(f"ptr @{symbol}" for symbol in symbols)}], ptr %table
          ret i32 0
        }}"""
    )


def _key(op: Op, schedule: Schedule, cpu: Processor) -> _Key:
    return op, json.dumps(schedule, sort_keys=True), cpu


def _compile(routine: Routine, symbol: str, cpu: Processor) -> ObjectCode:
    phases = {f"{symbol}_{number}": phase for number, phase in enumerate(routine.phases)}
    objects = {symbol: _generate({name: phase.function for name, phase in phases.items()}, cpu)}
    for phase in routine.phases:
        for name, function in phase.subroutines.items():
            if (name, cpu) not in _subroutines:
                _subroutines[name, cpu] = _generate({name: function}, cpu)
            objects[name] = _subroutines[name, cpu]
    workspace = max((phase.workspace for phase in routine.phases), default=0)
    return ObjectCode(objects, {name: phase.tasks for name, phase in phases.items()}, routine.scratch, workspace)


def _generate(functions: Mapping[str, Any], cpu: Processor) -> bytes:
    processor = {"mtriple": _triple(), "mcpu": cpu.instructions.llvm_cpu, "mattr": cpu.instructions.llvm_extensions}
    target = tvm.target.Target({"kind": "llvm", "opt-level": 2} | processor)
    named = {name: body.with_attr({"global_symbol": name, "target": target}) for name, body in functions.items()}
    module = tirx.transform.LowerIntrin()(tvm.IRModule(named))
    return _object_code(tvm.get_global_func("target.build.llvm")(module, target))


def _triple() -> str:
    return str(tvm.get_global_func("tvm.codegen.llvm.GetDefaultTargetTriple")())


def _assemble(source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="accelc-") as folder:
        (path := Path(folder, "code.ll")).write_text(f'target triple = "{_triple()}"\n{source}', encoding="utf-8")
        return _object_code(tvm.get_global_func("ffi.Module.load_from_file.ll")(str(path), "ll"))


def _object_code(module: Any) -> bytes:
    with tempfile.TemporaryDirectory(prefix="accelc-") as folder:
        module.write_to_file(str(path := Path(folder, "code.o")))
        return path.read_bytes()
