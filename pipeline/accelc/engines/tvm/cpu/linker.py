"""Writes a network as the two files that the runner loads: a library of machine code, and constants."""

import json
from collections.abc import Mapping
from functools import reduce
from pathlib import Path

from accelc.runtime.errors import EngineError
from accelc.runtime.kernels.cpu_program import (
    ARENA,
    CODE,
    FIRST_PORT,
    NOWHERE,
    WEIGHTS,
    Call,
    CpuProgram,
    Layer,
    StoredGuard,
    Symbols,
)
from accelc.runtime.kernels.files import CONSTANTS, FORMAT_VERSION, LAYOUT, LIBRARY, REST, write_library
from accelc.runtime.kernels.pool import ALIGNMENT
from accelc.runtime.kernels.recipes import Recipe
from accelc.runtime.records import to_json

from ..constants import Constants, WeightMemory, files_in
from ..frontend.arena import plan_arena
from ..frontend.network import Launch, LoweredNetwork, ports_of, refusal
from ..frontend.views import Block, View
from ..ops import Op
from ..search import Schedule
from ..sizes import Dim, FormulaWriter, larger
from . import Processor
from .codegen import ObjectCode, compile_kernels, joined
from .templates import template_for

_MOST_PHASES = 2**16
"""What the pool has room to count."""


def link(network: LoweredNetwork, schedules: Mapping[Op, Schedule], cpu: Processor, folder: Path) -> dict[str, Path]:
    op_types = {launch.op: launch.op_type for launch in network.launches}
    compiled = {}
    for op, result in zip(op_types, compile_kernels([(op, schedules[op]) for op in op_types], cpu), strict=True):
        if (error := result.exception()) is not None:
            raise refusal(op_types[op], error) from error
        compiled[op] = result.result()
    return write_files(network, schedules, compiled, cpu, joined(compiled.values(), cpu), folder)


def write_files(
    network: LoweredNetwork,
    schedules: Mapping[Op, Schedule],
    compiled: Mapping[Op, ObjectCode],
    cpu: Processor,
    image: tuple[bytes, Symbols],
    folder: Path,
) -> dict[str, Path]:
    """Needs nothing of TVM."""
    files, (code, symbols) = files_in(folder), image
    program = _lay_out(network, schedules, compiled, cpu, symbols, Constants(files[CONSTANTS]))
    write_library(files[LIBRARY], {LAYOUT: json.dumps(to_json(program)).encode(), CODE: code})
    if network.rest:
        network.rest.save(files.setdefault(REST, folder / "rest.onnx"))
    return files


def _lay_out(
    network: LoweredNetwork,
    schedules: Mapping[Op, Schedule],
    compiled: Mapping[Op, ObjectCode],
    cpu: Processor,
    symbols: Symbols,
    constants: Constants,
) -> CpuProgram:
    scratch = {launch: Block(compiled[launch.op].scratch) for launch in network.launches}
    ends = [*network.inputs.values(), *network.outputs.values()]
    bound = {view.block: memory for memory, view in enumerate(ends, FIRST_PORT)}

    def in_arena(launch: Launch) -> list[Block]:
        return [view.block for view in launch.tensors if not view.is_constant and view.block not in bound]

    moments = [[*in_arena(launch), scratch[launch]] for launch in network.launches]
    offsets, arena = plan_arena([*moments, [check.stray.block for check in network.checks]], ALIGNMENT)
    number, weights = FormulaWriter(network.axes), WeightMemory(ALIGNMENT)

    def store(recipe: Recipe) -> int:
        return weights.offset_of(recipe, recipe.nbytes)

    def pack(launch: Launch) -> int:
        if launch.weights is None:
            return 0
        return store(template_for(launch.op, cpu).pack(constants.seen_by(launch.weights), schedules[launch.op]))

    def place(view: View) -> tuple[int, Dim]:
        if view.block in bound:
            return bound[view.block], view.start
        if view.block.content is None:
            return ARENA, offsets[view.block] + view.start
        return WEIGHTS, store(constants.whole(view.block)) + view.start

    calls, layers, table = [], [], list[tuple[int, Dim]]()
    for launch in network.launches:
        places = [(ARENA, offsets[scratch[launch]]), (WEIGHTS, pack(launch)), *map(place, launch.tensors)]
        for entry in compiled[launch.op].entries:
            table += [(NOWHERE, size) for size in reversed(entry.sizes)]
            calls.append(Call(entry.symbol, number(entry.tasks), len(table)))
            table += places
        layers.append(Layer(launch.results, len(calls)))
    if len(calls) > _MOST_PHASES:
        raise EngineError(f"The graph needs {len(calls)} kernel calls, and the tvm engine can make {_MOST_PHASES}.")
    return CpuProgram(
        format_version=FORMAT_VERSION,
        inputs=ports_of(network.inputs, number),
        outputs=ports_of(network.outputs, number),
        symbols=symbols,
        calls=tuple(calls),
        memories=tuple(memory for memory, _ in table),
        offsets=tuple(number(offset) for _, offset in table),
        arena=number(arena),
        workspace=number(reduce(larger, dict.fromkeys(kernel.workspace for kernel in compiled.values()))),
        weights=weights.size,
        constants=weights.constants,
        guards=tuple(StoredGuard(number(place(c.stray)[1]), c.op_type, number(c.size)) for c in network.checks),
        layers=tuple(layers),
        formulas=number.formulas(network.conditions.items()),  # last, when it has all that are needed
    )
