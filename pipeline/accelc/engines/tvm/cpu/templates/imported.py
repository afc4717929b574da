"""Kernels that come from Relax, and whose schedules come from MetaSchedule."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from math import prod
from types import ModuleType
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import meta_schedule

from accelc.runtime.errors import EngineError

from ...ops import Imported
from ...search import Schedule
from ...shapes import round_up
from ...sizes import THREADS, Dim, size_of, smaller, usual
from ...tir import shape_variables
from .. import LINE
from ..code import Code, CpuTemplate, Phase, Pointer, Routine, integer

_SAMPLES = 48
"""How many of MetaSchedule's schedules are worth trying."""
_LARGEST_ON_STACK = 32 * 1024
"""In elements."""
_TASKS_PER_THREAD = 4


class ImportedTemplate(CpuTemplate[Imported]):
    """A schedule is a MetaSchedule `trace`, or else says whether the outer loops are `parallel`."""

    def default(self) -> Schedule:
        return {"parallel": True}

    def plain(self) -> Schedule:
        return {"parallel": False}

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        return ({"trace": trace} for trace in _traces(self.op, self.cpu.threads))

    def routine(self, schedule: Schedule) -> Routine:
        scheduled = s_tir.Schedule(tvm.IRModule({"main": self.op.function}))
        if "trace" in schedule:
            s_tir.schedule.Trace.apply_json_to_schedule(schedule["trace"], scheduled)
        elif schedule["parallel"]:
            _parallelize(scheduled, self.cpu.threads, dict(self.op.sizes))
        return self._split(_flattened(scheduled.mod))

    def _split(self, function: Any) -> Routine:
        """Each outermost statement becomes a phase, and the buffers between them become scratch memory."""
        parameters, sizes = list(function.params), dict(self.op.sizes)
        parameters = parameters[-self.op.outputs :] + parameters[: -self.op.outputs]
        statements = list(function.body.seq) if isinstance(function.body, tirx.SeqStmt) else [function.body]
        allocations = [statement.buffer for statement in statements if isinstance(statement, tirx.AllocBuffer)]
        floats = [round_up(_elements(buffer, sizes) * buffer.dtype.itemsize, 4 * LINE) // 4 for buffer in allocations]
        phases: list[Phase] = []
        definitions: list[Any] = []
        for statement in statements:
            if isinstance(statement, tirx.DeclBuffer | tirx.Bind):
                definitions.append(statement)
            elif not isinstance(statement, tirx.AllocBuffer):
                code = Code()
                for variable in shape_variables(parameters):
                    code.emit(tirx.Bind(variable, integer(sizes[variable.name])))
                for position, buffer in enumerate(parameters):
                    _place(code, buffer, code.tensor(position))
                for position, buffer in enumerate(allocations):
                    _place(code, buffer, code.scratch + sum(floats[:position]))
                for definition in definitions:
                    code.emit(definition)
                phases.append(_as_tasks(code, statement, sizes))
        return Routine(phases, 4 * sum(floats))


def _elements(buffer: Any, sizes: Mapping[str, Dim]) -> Dim:
    return prod(size_of(extent, sizes) for extent in buffer.shape)


def _place(code: Code, buffer: Any, pointer: Pointer) -> None:
    if isinstance(buffer.elem_offset, tirx.Var):
        code.emit(tirx.Bind(buffer.elem_offset, tirx.const(0, buffer.elem_offset.ty)))
    address = tirx.reinterpret(tirx.buffer_data_pointer_type(buffer), tirx.address_of(pointer.load()))
    code.emit(tirx.DeclBuffer(buffer, data=address))


def _as_tasks(code: Code, statement: Any, sizes: Mapping[str, Dim]) -> Phase:
    if not isinstance(statement, tirx.For) or statement.kind != tirx.ForKind.PARALLEL:
        code.emit(_serial(statement))
        return code.phase(1)
    tasks = smaller(count := size_of(statement.extent, sizes), _TASKS_PER_THREAD * THREADS)
    for index in code.share(tasks, count):
        code.emit(tirx.Bind(statement.loop_var, (statement.min + integer(index)).astype(statement.loop_var.ty)))
        code.emit(_serial(statement.body))
    return code.phase(tasks)


def _serial(statement: Any) -> Any:
    """Only outermost loops can be shared among threads, and inner buffers live on a thread's stack."""

    def loop(old: Any) -> Any:
        is_parallel = old.kind == tirx.ForKind.PARALLEL
        return tirx.For(old.loop_var, old.min, old.extent, tirx.ForKind.SERIAL, old.body) if is_parallel else old

    def allocation(old: Any) -> Any:
        if _elements(old.buffer, {}) > _LARGEST_ON_STACK:
            raise EngineError("a buffer inside a loop is too large for the stack")
        return old

    changes = [(tirx.For, loop), (tirx.AllocBuffer, allocation), (tirx.Max, _keeping_nan), (tirx.Min, _keeping_nan)]
    return tvm_ffi.structural_map(statement, changes)


def _keeping_nan(extreme: Any) -> Any:
    """TVM's `min` and `max` give their second operand when either is NaN."""
    if not str(extreme.ty.dtype).startswith("float"):
        return extreme
    first = tirx.Var("first", extreme.ty)
    return tirx.Let(first, extreme.a, tirx.Select(tirx.isnan(first), first, type(extreme)(first, extreme.b)))


def _parallelize(schedule: Any, threads: int, sizes: Mapping[str, Dim]) -> None:
    """Shares out each block's outer loops. LLVM vectorises the inner ones where it can."""
    root = schedule.get_sblock(schedule.mod["main"].body.block.name_hint)
    for block in schedule.get_child_blocks(root):
        loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
        extents = [usual(size_of(schedule.get(loop).extent, sizes)) for loop in loops]
        if len(loops) != len(axes) or prod(extents) < 4096:
            continue
        outer = 0
        while outer < len(loops) and axes[outer].iter_type == tirx.IterVar.DataPar:
            outer += 1
            if prod(extents[:outer]) >= _TASKS_PER_THREAD * threads:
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
def _traces(op: Imported, threads: int) -> list[Any]:
    """The same samples of MetaSchedule's design space each time, so that a search can go on from its records."""
    # A context imports the tensor intrinsics of every device, which takes most of a minute. These rules use none.
    sys.modules.setdefault("tvm.s_tir.tensor_intrin", ModuleType("tvm.s_tir.tensor_intrin"))
    space = meta_schedule.space_generator.PostOrderApply(sch_rules="llvm", postprocs="llvm", mutator_probs="llvm")
    context = meta_schedule.TuneContext(
        tvm.IRModule({"main": op.function}),
        target=tvm.target.Target({"kind": "llvm", "num-cores": threads}),
        space_generator=space,
        search_strategy="replay-trace",
        rand_state=1,
        num_threads=1,
        logger=logging.getLogger(__name__),
    )
    context.pre_tuning(_SAMPLES, _SAMPLES)
    traces = [candidate.sch.trace.as_json() for candidate in context.generate_measure_candidates() or ()]
    return list(json.loads(json.dumps(traces, default=lambda number: number.value)))  # some are still TIR constants
