"""Kernels that come from Relax, and whose schedules come from MetaSchedule."""

import hashlib
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from math import prod
from types import ModuleType
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import meta_schedule

from accelc.engines.tvm.cpu import LINE, Cpu

from .base import Kernel, Phase, Routine, Schedule, round_up
from .code import Code, Pointer

_SAMPLES = 48
"""How many of MetaSchedule's schedules are worth trying."""
_SLOWER = 20
"""Than a template, for each operation."""
_LARGEST_ON_STACK = 32 * 1024
"""In elements."""
_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Imported(Kernel):
    """A schedule is a MetaSchedule `trace`, or else says whether the outer loops are `parallel`."""

    operator: str
    digest: str
    outputs: int = field(compare=False)
    function: Any = field(compare=False, repr=False)

    @classmethod
    def of(cls, operator: str, function: Any, outputs: int) -> "Imported":
        function = function.with_attr("global_symbol", "main")
        return cls(operator, hashlib.sha256(function.script().encode()).hexdigest()[:24], outputs, function)

    @property
    def name(self) -> str:
        return f"Imported({self.operator} {self.digest})"

    @property
    def effort(self) -> float:
        """Only kernels of floats are tuned: made-up integers could be indices or divisors."""
        if any(buffer.dtype != "float32" for buffer in self.function.params):
            return 0
        sizes = sum(_elements(buffer) for buffer in self.function.params)
        return _SLOWER * (sizes + float(s_tir.analysis.estimate_tir_flops(self._module())))

    def default(self, cpu: Cpu) -> Schedule:
        return {"parallel": True}

    def plain(self, cpu: Cpu) -> Schedule:
        return {"parallel": False}

    def alternatives(self, best: Schedule, cpu: Cpu) -> Iterator[Schedule]:
        return ({"trace": trace} for trace in _traces(self, cpu))

    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine:
        scheduled = s_tir.Schedule(self._module())
        if "trace" in schedule:
            s_tir.schedule.Trace.apply_json_to_schedule(schedule["trace"], scheduled)
        elif schedule["parallel"]:
            _parallelize(scheduled, cpu)
        return self._split(_flattened(scheduled.mod), cpu)

    def _module(self) -> Any:
        return tvm.IRModule({"main": self.function})

    def _split(self, function: Any, cpu: Cpu) -> Routine:
        """Each outermost statement becomes a phase, and the buffers between them become scratch memory."""
        parameters = list(function.params)
        parameters = parameters[-self.outputs :] + parameters[: -self.outputs]
        statements = list(function.body.seq) if isinstance(function.body, tirx.SeqStmt) else [function.body]
        allocations = [statement.buffer for statement in statements if isinstance(statement, tirx.AllocBuffer)]
        floats = [round_up(_elements(buffer) * buffer.dtype.itemsize, 4 * LINE) // 4 for buffer in allocations]
        phases: list[Phase] = []
        definitions: list[Any] = []
        for statement in statements:
            if isinstance(statement, tirx.DeclBuffer | tirx.Bind):
                definitions.append(statement)
            elif not isinstance(statement, tirx.AllocBuffer):
                code = Code()
                for position, buffer in enumerate(parameters):
                    _place(code, buffer, code.tensor(position))
                for position, buffer in enumerate(allocations):
                    _place(code, buffer, code.scratch + sum(floats[:position]))
                for definition in definitions:
                    code.emit(definition)
                phases.append(_as_tasks(code, statement, cpu))
        return Routine(phases, 4 * sum(floats))


def _elements(buffer: Any) -> int:
    return prod(map(int, buffer.shape))


def _place(code: Code, buffer: Any, pointer: Pointer) -> None:
    if isinstance(buffer.elem_offset, tirx.Var):
        code.emit(tirx.Bind(buffer.elem_offset, tirx.const(0, buffer.elem_offset.ty)))
    address = tirx.reinterpret(tirx.buffer_data_pointer_type(buffer), tirx.address_of(pointer.load()))
    code.emit(tirx.DeclBuffer(buffer, data=address))


def _as_tasks(code: Code, statement: Any, cpu: Cpu) -> Phase:
    if not isinstance(statement, tirx.For) or statement.kind != tirx.ForKind.PARALLEL:
        code.emit(_serial(statement))
        return code.phase(1)
    tasks = min(int(statement.extent), _TASKS_PER_THREAD * cpu.threads)
    for index in code.share(tasks, int(statement.extent)):
        code.emit(tirx.Bind(statement.loop_var, (statement.min + index).astype(statement.loop_var.ty)))
        code.emit(_serial(statement.body))
    return code.phase(tasks)


def _serial(statement: Any) -> Any:
    """Only outermost loops can be shared among threads, and inner buffers live on a thread's stack."""

    def loop(old: Any) -> Any:
        is_parallel = old.kind == tirx.ForKind.PARALLEL
        return tirx.For(old.loop_var, old.min, old.extent, tirx.ForKind.SERIAL, old.body) if is_parallel else old

    def allocation(old: Any) -> Any:
        if _elements(old.buffer) > _LARGEST_ON_STACK:
            raise ValueError("a buffer inside a loop is too large for the stack")
        return old

    return tvm_ffi.structural_map(statement, [(tirx.For, loop), (tirx.AllocBuffer, allocation)])


def _parallelize(schedule: Any, cpu: Cpu) -> None:
    """Shares out each block's outer loops. LLVM vectorises the inner ones where it can."""
    root = schedule.get_sblock(schedule.mod["main"].body.block.name_hint)
    for block in schedule.get_child_blocks(root):
        loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
        extents = [int(schedule.get(loop).extent) for loop in loops]
        if len(loops) != len(axes) or prod(extents) < 4096:
            continue
        outer = 0
        while outer < len(loops) and axes[outer].iter_type == tirx.IterVar.DataPar:
            outer += 1
            if prod(extents[:outer]) >= _TASKS_PER_THREAD * cpu.threads:
                break
        if outer:
            with suppress(s_tir.ScheduleError):  # a block whose iterations depend on each other stays serial
                schedule.parallel(schedule.fuse(*loops[:outer]))


def _flattened(module: Any) -> Any:
    """The first half of TVM's own pipeline: to flat buffers and vectors, short of its calling convention."""
    blocks, loops = s_tir.transform, tirx.transform
    pipeline = [
        blocks.CanonicalizeLoop(),
        blocks.LowerInitBlock(),
        blocks.PlanAndUpdateBufferAllocationLocation(),
        blocks.ConvertBlocksToOpaque(),
        blocks.CompactBufferAllocation(),
        blocks.LowerMatchBuffer(),
        blocks.StmtSimplify(),
        blocks.LowerOpaqueBlock(),
        loops.FlattenBuffer(),
        loops.VectorizeLoop(),
        loops.UnrollLoop(),
        loops.StmtSimplify(),
        loops.RemoveNoOp(),
        blocks.RewriteUnsafeSelect(),
    ]
    return tvm.transform.Sequential(pipeline)(module)["main"]


@cache
def _traces(kernel: Imported, cpu: Cpu) -> list[Any]:
    """The same samples of MetaSchedule's design space each time, so that a search can go on from its records."""
    # A context imports the tensor intrinsics of every device, which takes most of a minute. These rules use none.
    sys.modules.setdefault("tvm.s_tir.tensor_intrin", ModuleType("tvm.s_tir.tensor_intrin"))
    space = meta_schedule.space_generator.PostOrderApply(sch_rules="llvm", postprocs="llvm", mutator_probs="llvm")
    context = meta_schedule.TuneContext(
        tvm.IRModule({"main": kernel.function}),
        target=tvm.target.Target({"kind": "llvm", "num-cores": cpu.threads}),
        space_generator=space,
        search_strategy="replay-trace",
        rand_state=1,
        num_threads=1,
        logger=logging.getLogger(__name__),
    )
    context.pre_tuning(_SAMPLES, _SAMPLES)
    traces = [candidate.sch.trace.as_json() for candidate in context.generate_measure_candidates() or ()]
    return list(json.loads(json.dumps(traces, default=lambda number: number.value)))  # some are still TIR constants
