"""From kernels to object code, with the LLVM that is inside TVM."""

import hashlib
import json
import re
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from importlib import resources
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from accelc.runtime.devices import AMX, usable_cores
from accelc.runtime.errors import EngineError
from accelc.runtime.kernels.cpu_program import Symbols

from ..ops import Op
from ..search import FOR_THREADS, Schedule
from ..sizes import Dim, Size, larger
from . import InstructionSet, Processor
from .bf16 import PLACEHOLDER
from .code import Routine
from .image import join
from .templates import template_for

_LLVM_NAMES = {"asimddp": "dotprod", AMX: "amx-bf16"}


@dataclass(frozen=True)
class Entry:
    """A phase's function."""

    symbol: str
    tasks: Dim
    sizes: tuple[Size, ...]


@dataclass(frozen=True)
class ObjectCode:
    objects: dict[str, bytes]
    """Object files by name. Kernels have those of their subroutines in common."""
    entries: tuple[Entry, ...]
    """In the order in which to call them."""
    scratch: Dim
    workspace: Dim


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
    with ThreadPoolExecutor(usable_cores()) as executor:
        for op, schedule in kernels:
            if (key := _key(op, schedule, cpu)) in _compiled:
                continue
            symbol = f"kernel_{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}"
            try:
                routine = template_for(op, replace(cpu, threads=schedule.get(FOR_THREADS, cpu.threads))).routine(
                    schedule
                )
                _compiled[key] = executor.submit(_compile, routine, symbol, cpu, cpu.instructions.extensions_for(op))
            except (EngineError, RuntimeError, TypeError, ValueError) as error:
                _compiled[key] = Future()
                _compiled[key].set_exception(error)
    return [_compiled[_key(op, schedule, cpu)] for op, schedule in kernels]


@cache
def pool_code(instructions: InstructionSet) -> bytes:
    source = resources.files(__package__).joinpath("pool.ll").read_text(encoding="utf-8")
    if instructions.is_x86:
        source = source.replace("PAUSE", "call void @llvm.x86.sse2.pause()")
    else:
        source = source.replace("PAUSE", "call void @llvm.aarch64.hint(i32 1)").partition("; Only x86")[0]
    source = re.sub(r"(?m)^(define .*) {$", r"\1 #0 {", source)
    features = ",".join(_features(instructions, ()))
    attributes = f'attributes #0 = {{ nounwind "target-features"="{features}" }}'
    return _assemble(f'target triple = "{_triple(instructions)}"\n{source}\n{attributes}')


def joined(kernels: Iterable[ObjectCode], cpu: Processor) -> tuple[bytes, Symbols]:
    """With the thread pool."""
    objects = {name: code for kernel in kernels for name, code in kernel.objects.items()}
    code, symbols = join([pool_code(cpu.instructions), *objects.values()], cpu.instructions.is_x86)
    called = {name: offset for name, offset in symbols.offsets.items() if name not in objects}
    return code, replace(symbols, offsets=called)


def _key(op: Op, schedule: Schedule, cpu: Processor) -> _Key:
    return op, json.dumps(schedule, sort_keys=True), cpu


def _compile(routine: Routine, symbol: str, cpu: Processor, extensions: Collection[str]) -> ObjectCode:
    phases = {f"{symbol}_{number}": phase for number, phase in enumerate(routine.phases)}
    generate = partial(_generate, instructions=cpu.instructions, extensions=extensions)
    objects = {symbol: generate({name: phase.function for name, phase in phases.items()})}
    for phase in routine.phases:
        for name, function in phase.subroutines.items():
            if (name, cpu) not in _subroutines:
                _subroutines[name, cpu] = generate({name: function})
            objects[name] = _subroutines[name, cpu]
    workspace = reduce(larger, (phase.workspace for phase in routine.phases), 0)
    entries = tuple(Entry(name, phase.tasks, phase.sizes) for name, phase in phases.items())
    return ObjectCode(objects, entries, routine.scratch, workspace)


def _generate(functions: Mapping[str, Any], instructions: InstructionSet, extensions: Collection[str]) -> bytes:
    features = _features(instructions, extensions)
    processor = {"mtriple": _triple(instructions), "mcpu": instructions.llvm_cpu, "mattr": features}
    target = tvm.target.Target({"kind": "llvm", "opt-level": 2} | processor)
    named = {name: body.with_attr({"global_symbol": name, "target": target}) for name, body in functions.items()}
    module = tirx.transform.LowerIntrin()(tvm.IRModule(named))
    source = tvm.get_global_func("target.build.llvm")(module, target).inspect_source("ll")
    return _assemble(source.replace(PLACEHOLDER, "llvm.x86."))


def _triple(instructions: InstructionSet) -> str:
    """Of no system, so that LLVM calls nothing beyond standard C."""
    return f"{'x86_64' if instructions.is_x86 else 'aarch64'}-unknown-unknown-elf"


def _features(instructions: InstructionSet, extensions: Collection[str]) -> list[str]:
    """Windows and macOS keep a register of Arm's to themselves."""
    in_llvm = (f"+{_LLVM_NAMES.get(name, name)}" for name in sorted(extensions))
    return [*in_llvm, *["+reserve-x18"] * (not instructions.is_x86)]


def _assemble(source: str) -> bytes:
    """Windows keeps nothing safe below the stack's top, and grows a stack only page by page."""
    source = re.sub(r"(?m)^(attributes #\d+ = {)", r'\1 noredzone "probe-stack"="inline-asm"', source)
    with tempfile.TemporaryDirectory(prefix="accelc-") as folder:
        (path := Path(folder, "code.ll")).write_text(source, encoding="utf-8")
        module = tvm.get_global_func("ffi.Module.load_from_file.ll")(str(path), "ll")
        module.write_to_file(str(path := path.with_suffix(".o")))
        return path.read_bytes()
