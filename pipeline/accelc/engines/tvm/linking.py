"""Writes a network as the two files that the runner loads: a library of object code, and packed weights."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from accelc.runtime.errors import EngineError
from accelc.runtime.runners.tvm import ARENA, FIRST_BOUND, FORMAT_VERSION, LAYOUT, POOL, WEIGHTS
from accelc.runtime.runners.tvm_native import ALIGNMENT
from accelc.runtime.tensors import Array

from .codegen import Compiled, compile_kernels, directory_code, pool_code
from .cpu import Cpu
from .kernels.base import Kernel, Schedule
from .memory import plan_arena
from .network import Network, Step
from .views import Block, View

_MOST_PHASES = 2**16
"""What the pool has room to count."""


def link(network: Network, schedules: Mapping[Kernel, Schedule], cpu: Cpu, folder: Path) -> dict[str, Path]:
    compiled = _compile(network, schedules, cpu)
    symbols = [symbol for kernel in compiled.values() for symbol in kernel.phases]
    folder.mkdir(parents=True, exist_ok=True)
    files = {"library": folder / "kernels.zip", "weights": folder / "packed-weights.bin"}
    with files["weights"].open("wb") as weights:
        layout = _lay_out(network, schedules, compiled, cpu, weights)
    members = {
        LAYOUT: json.dumps(layout).encode(),
        POOL: pool_code(),
        "directory.o": directory_code(symbols),
        **{f"{name}.o": code for kernel in compiled.values() for name, code in kernel.objects.items()},
    }
    with zipfile.ZipFile(files["library"], "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return files


def _compile(network: Network, schedules: Mapping[Kernel, Schedule], cpu: Cpu) -> dict[Kernel, Compiled]:
    operators = {step.kernel: step.operator for step in network.steps}
    results = compile_kernels([(kernel, schedules[kernel]) for kernel in operators], cpu)
    for operator, result in zip(operators.values(), results, strict=True):
        if (error := result.exception()) is not None:
            reason = str(error).strip().partition("\n")[0]
            message = f"TVM cannot compile the operator {operator}: {reason}"
            raise EngineError(message, "Use another engine for this model.") from error
    return {kernel: result.result() for kernel, result in zip(operators, results, strict=True)}


def _lay_out(
    network: Network,
    schedules: Mapping[Kernel, Schedule],
    compiled: Mapping[Kernel, Compiled],
    cpu: Cpu,
    file: BinaryIO,
) -> dict[str, Any]:
    """Writes the weights to `file`, and says what to call, on which offsets into which of the runner's memories."""
    scratch = {step: Block(compiled[step.kernel].scratch) for step in network.steps}
    ends = [*network.inputs.values(), *network.outputs.values()]
    bound = {view.block: memory for memory, view in enumerate(ends, FIRST_BOUND)}

    def in_arena(step: Step) -> list[Block]:
        return [view.block for view in step.tensors if not view.is_constant and view.block not in bound]

    moments = [[*in_arena(step), scratch[step]] for step in network.steps]
    offsets = plan_arena([*moments, [check.stray.block for check in network.checks]])
    stored: dict[Block, int] = {}
    packed: dict[object, int] = {}

    def store(array: Array) -> int:
        start = file.tell()
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.write(bytes(-file.tell() % ALIGNMENT))
        return start

    def pack(step: Step) -> int:
        """The slices of a batch share their layer's weights."""
        if step.weights is None:
            return 0
        key = step.kernel, step.weights.ctypes.data, step.weights.strides
        if key not in packed:
            packed[key] = store(step.kernel.pack(step.weights, schedules[step.kernel], cpu))
        return packed[key]

    def place(view: View) -> tuple[int, int]:
        skipped = view.offset * view.dtype.itemsize
        if view.block in bound:
            return bound[view.block], skipped
        if view.block.content is None:
            return ARENA, offsets[view.block] + skipped
        if view.block not in stored:
            stored[view.block] = store(view.block.content)
        return WEIGHTS, stored[view.block] + skipped

    def describe(views: Mapping[str, View]) -> list[dict[str, Any]]:
        return [{"name": name, "shape": view.shape, "dtype": view.dtype.name} for name, view in views.items()]

    symbols = [symbol for kernel in compiled.values() for symbol in kernel.phases]
    calls, layers = [], []
    for step in network.steps:
        places = [(ARENA, offsets[scratch[step]]), (WEIGHTS, pack(step)), *map(place, step.tensors)]
        calls += [(symbols.index(symbol), tasks, places) for symbol, tasks in compiled[step.kernel].phases.items()]
        layers.append({"results": [node.outputs[0].name for node in step.nodes], "end": len(calls)})
    if len(calls) > _MOST_PHASES:
        raise EngineError(f"The graph needs {len(calls)} kernel calls, and the tvm engine can make {_MOST_PHASES}.")
    return {
        "format_version": FORMAT_VERSION,
        "inputs": describe(network.inputs),
        "outputs": describe(network.outputs),
        "guards": [{"offset": place(c.stray)[1], "operator": c.operator, "size": c.size} for c in network.checks],
        "calls": calls,
        "layers": layers,
        "functions": len(symbols),
        "arena": max((offset + block.size for block, offset in offsets.items()), default=0),
        "weights": file.tell(),
        "workspace": max((kernel.workspace for kernel in compiled.values()), default=0),
    }
