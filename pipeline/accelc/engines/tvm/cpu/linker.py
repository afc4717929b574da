"""Writes a network as the two files that the runner loads: a library of object code, and packed weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from accelc.runtime.errors import EngineError
from accelc.runtime.runners.tvm import ARENA, FIRST_BOUND, POOL, WEIGHTS
from accelc.runtime.runners.tvm_files import FORMAT_VERSION, LAYOUT, write_library
from accelc.runtime.runners.tvm_native import ALIGNMENT
from accelc.runtime.tensors import Array

from ..frontend.network import Launch, LoweredNetwork, plan_arena, refusal
from ..frontend.views import Block, View
from ..ops import Op
from ..search import Schedule
from . import Processor
from .codegen import ObjectCode, compile_kernels, directory_code, pool_code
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
    symbols = [symbol for kernel in compiled.values() for symbol in kernel.phases]
    folder.mkdir(parents=True, exist_ok=True)
    files = {"library": folder / "kernels.zip", "weights": folder / "packed-weights.bin"}
    with files["weights"].open("wb") as weights:
        layout = lay_out(network, schedules, compiled, cpu, weights)
    members = {
        LAYOUT: json.dumps(layout).encode(),
        POOL: pool_code(),
        "directory.o": directory_code(symbols),
        **{f"{name}.o": code for kernel in compiled.values() for name, code in kernel.objects.items()},
    }
    write_library(files["library"], members)
    return files


def lay_out(
    network: LoweredNetwork,
    schedules: Mapping[Op, Schedule],
    compiled: dict[Op, ObjectCode],
    cpu: Processor,
    file: BinaryIO,
) -> dict[str, Any]:
    """Writes the weights to `file`, and says what to call, on which offsets into which of the runner's memories."""
    scratch = {launch: Block(compiled[launch.op].scratch) for launch in network.launches}
    ends = [*network.inputs.values(), *network.outputs.values()]
    bound = {view.block: memory for memory, view in enumerate(ends, FIRST_BOUND)}

    def in_arena(launch: Launch) -> list[Block]:
        return [view.block for view in launch.tensors if not view.is_constant and view.block not in bound]

    moments = [[*in_arena(launch), scratch[launch]] for launch in network.launches]
    offsets = plan_arena([*moments, [check.stray.block for check in network.checks]], ALIGNMENT)
    stored: dict[Block, int] = {}
    packed: dict[tuple[Op, View], int] = {}

    def store(array: Array) -> int:
        start = file.tell()
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.write(bytes(-file.tell() % ALIGNMENT))
        return start

    def pack(launch: Launch) -> int:
        if launch.weights is None:
            return 0
        if (key := (launch.op, launch.weights)) not in packed:
            packed[key] = store(template_for(launch.op, cpu).pack(launch.weights.array(), schedules[launch.op]))
        return packed[key]

    def place(view: View) -> tuple[int, int]:
        if view.block in bound:
            return bound[view.block], view.start
        if view.block.content is None:
            return ARENA, offsets[view.block] + view.start
        if view.block not in stored:
            stored[view.block] = store(view.block.content)
        return WEIGHTS, stored[view.block] + view.start

    def describe(views: Mapping[str, View]) -> list[dict[str, Any]]:
        return [{"name": name, "shape": view.shape, "dtype": view.dtype.name} for name, view in views.items()]

    symbols = [symbol for kernel in compiled.values() for symbol in kernel.phases]
    calls, layers = [], []
    for launch in network.launches:
        places = [(ARENA, offsets[scratch[launch]]), (WEIGHTS, pack(launch)), *map(place, launch.tensors)]
        calls += [(symbols.index(symbol), tasks, places) for symbol, tasks in compiled[launch.op].phases.items()]
        layers.append({"results": [node.outputs[0].name for node in launch.nodes], "end": len(calls)})
    if len(calls) > _MOST_PHASES:
        raise EngineError(f"The graph needs {len(calls)} kernel calls, and the tvm engine can make {_MOST_PHASES}.")
    return {
        "format_version": FORMAT_VERSION,
        "inputs": describe(network.inputs),
        "outputs": describe(network.outputs),
        "guards": [{"offset": place(c.stray)[1], "operator": c.op_type, "size": c.size} for c in network.checks],
        "calls": calls,
        "layers": layers,
        "functions": len(symbols),
        "arena": max((offset + block.size for block, offset in offsets.items()), default=0),
        "weights": file.tell(),
        "workspace": max((kernel.workspace for kernel in compiled.values()), default=0),
    }
