"""Writes a network as the runner's two files: a library with a program for each GPU, and packed weights."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from accelc.runtime.errors import UnavailableError
from accelc.runtime.launchers.base import ALIGNMENT
from accelc.runtime.records import to_json
from accelc.runtime.runners.gpu_program import (
    ARENA,
    FIRST_PORT,
    STRAYS,
    Constant,
    GpuProgram,
    Place,
    Port,
    StoredGuard,
    StoredKernel,
    StoredLaunch,
)
from accelc.runtime.runners.tvm_files import FORMAT_VERSION, LAYOUT, write_library
from accelc.runtime.tensors import Array

from ..frontend.network import Launch, LoweredNetwork, plan_arena, refusal
from ..frontend.views import Block, View
from ..ops import Op
from ..search import Schedule
from . import Gpu
from .codegen import compile_kernels
from .routines import CompiledPhase, as_stored, scratch_bytes, stored_bytes, window_of
from .templates import template_for

_MOST_ELEMENTS = 2**31 - 2**16
"""What a kernel's indices can count, with room for the threads that overhang."""


def link(network: LoweredNetwork, schedules: Mapping[Gpu, Mapping[Op, Schedule]], folder: Path) -> dict[str, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    files = {"library": folder / "kernels.zip", "weights": folder / "packed-weights.bin"}
    members: dict[str, bytes] = {}
    programs = {}
    with files["weights"].open("wb") as file:
        weights = _Weights(file)
        for gpu, chosen in schedules.items():
            compiled = compile_network(network, chosen, gpu)
            programs[gpu] = _lay_out(network, chosen, compiled, gpu, weights)
            kernels = (phase.kernel for phases in compiled.values() for phase in phases)
            members |= {f"{gpu.architecture}/{kernel.name}": kernel.code for kernel in kernels}
        for gpu, program in programs.items():
            layout = to_json(replace(program, weights=file.tell()))
            members[f"{gpu.architecture}/{LAYOUT}"] = json.dumps(layout).encode()
    write_library(files["library"], members)
    return files


def compile_network(
    network: LoweredNetwork, schedules: Mapping[Op, Schedule], gpu: Gpu
) -> dict[Launch, list[CompiledPhase]]:
    for launch in network.launches:
        if any(view.block.size // view.dtype.itemsize > _MOST_ELEMENTS for view in launch.tensors):
            raise refusal(launch.op_type, "a GPU's kernels count elements in 32 bits")
        constants = (view.block.content for view in launch.tensors if view.dtype == np.int64)
        if any(array is not None and (array != array.astype(np.int32)).any() for array in constants):
            raise refusal(launch.op_type, "a GPU's kernels cannot hold constant integers beyond 32 bits")
    results = compile_kernels([(launch, schedules[launch.op]) for launch in network.launches], gpu)
    for launch, result in zip(network.launches, results, strict=True):
        if (error := result.exception()) is not None:
            if isinstance(error, UnavailableError):
                raise error
            raise refusal(launch.op_type, error) from error
    return {launch: result.result() for launch, result in zip(network.launches, results, strict=True)}


class _Weights:
    """Stores what is equal only once, whichever architectures read it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._stored: dict[bytes, Constant] = {}

    def store(self, array: Array) -> Constant:
        content = as_stored(array)
        if (digest := hashlib.sha256(content.data).digest()) not in self._stored:
            self._stored[digest] = Constant(self._file.tell(), content.size)
            self._file.write(content.data)
        return self._stored[digest]


def _lay_out(
    network: LoweredNetwork,
    schedules: Mapping[Op, Schedule],
    compiled: Mapping[Launch, list[CompiledPhase]],
    gpu: Gpu,
    weights: _Weights,
) -> GpuProgram:
    ports = [*network.inputs.values(), *network.outputs.values()]
    homes = {view.block: (memory, 0) for memory, view in enumerate(ports, FIRST_PORT)}
    homes |= {check.stray.block: (STRAYS, number * ALIGNMENT) for number, check in enumerate(network.checks)}
    constants: dict[Constant, int] = {}

    def store(array: Array) -> Place:
        constant = weights.store(array)
        return Place(constants.setdefault(constant, FIRST_PORT + len(ports) + len(constants)), 0, constant.size)

    # A block's size is that on the host, so the arena is planned with a stand-in for each.
    stand_ins: dict[Block, Block] = {}
    scratch = {each: {slot: Block(size) for slot, size in scratch_bytes(compiled[each]).items()} for each in compiled}

    def in_arena(launch: Launch) -> list[Block]:
        views = (view for view in launch.tensors if not view.is_constant and view.block not in homes)
        return [stand_ins.setdefault(view.block, Block(stored_bytes(view))) for view in views]

    offsets = plan_arena([[*in_arena(launch), *scratch[launch].values()] for launch in network.launches], ALIGNMENT)
    homes |= {block: (ARENA, offsets[stand_in]) for block, stand_in in stand_ins.items()}

    def place(view: View) -> Place:
        if view.block not in homes:
            assert view.block.content is not None
            homes[view.block] = store(view.block.content).memory, 0
        (memory, start), window = homes[view.block], window_of(view)
        return Place(memory, start + window.start, len(window))

    launches = []
    for layer, launch in enumerate(network.launches):
        places = dict(enumerate(map(place, launch.tensors)))
        places |= {slot: Place(ARENA, offsets[block], block.size) for slot, block in scratch[launch].items()}
        if launch.weights:
            packed = template_for(launch.op, gpu).pack(launch.weights.array(), schedules[launch.op])
            places[len(launch.tensors)] = store(packed)
        for phase in compiled[launch]:
            tensors = tuple(places[tensor.slot] for tensor in phase.tensors)
            launches.append(StoredLaunch(phase.kernel.name, phase.groups, phase.effort, tensors, layer))

    def describe(views: Mapping[str, View]) -> tuple[Port, ...]:
        return tuple(Port(name, view.shape, view.dtype) for name, view in views.items())

    phases = [phase for each in compiled.values() for phase in each]
    return GpuProgram(
        FORMAT_VERSION,
        describe(network.inputs),
        describe(network.outputs),
        tuple(constants),
        weights=0,
        arena=max((offset + block.size for block, offset in offsets.items()), default=0),
        guards=tuple(StoredGuard(homes[check.stray.block][1], check.op_type, check.size) for check in network.checks),
        kernels={phase.kernel.name: StoredKernel(phase.kernel.threads, phase.kernel.writable) for phase in phases},
        launches=tuple(launches),
        layers=tuple(tuple(str(node.outputs[0].name) for node in launch.nodes) for launch in network.launches),
        uses_half=any(tensor.dtype == "float16" for phase in phases for tensor in phase.tensors),
    )
