"""Writes a network as the runner's two files: a library with a program for each GPU, and constants."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from accelc.runtime.errors import UnavailableError
from accelc.runtime.kernels.cpu_program import StoredGuard
from accelc.runtime.kernels.files import CONSTANTS, FORMAT_VERSION, LAYOUT, LIBRARY, write_library
from accelc.runtime.kernels.gpu_program import (
    ARENA,
    FIRST_PORT,
    MOST_ELEMENTS,
    SIZES,
    STRAYS,
    GpuProgram,
    Place,
    StoredKernel,
    StoredLaunch,
)
from accelc.runtime.kernels.recipes import Recipe
from accelc.runtime.launchers.base import ALIGNMENT
from accelc.runtime.records import to_json

from ..constants import Constants, files_in
from ..frontend.arena import plan_arena
from ..frontend.network import Launch, LoweredNetwork, ports_of, refusal
from ..frontend.views import Block, View
from ..ops import Op
from ..search import Schedule
from ..sizes import Dim, FormulaWriter, Size, bounds
from . import Gpu
from .codegen import compile_kernels
from .routines import TOLD, CompiledPhase, block_bytes, scratch_bytes, whole_bytes, window_of
from .templates import template_for


def link(network: LoweredNetwork, schedules: Mapping[Gpu, Mapping[Op, Schedule]], folder: Path) -> dict[str, Path]:
    files, members = files_in(folder), dict[str, bytes]()
    constants = Constants(files[CONSTANTS])
    for gpu, chosen in schedules.items():
        compiled = compile_network(network, chosen, gpu)
        kernels = (phase.kernel for phases in compiled.values() for phase in phases)
        members |= {f"{gpu.architecture}/{kernel.name}": kernel.code for kernel in kernels}
        program = _lay_out(network, chosen, compiled, gpu, constants)
        members[f"{gpu.architecture}/{LAYOUT}"] = json.dumps(to_json(program)).encode()
    write_library(files[LIBRARY], members)
    return files


def compile_network(
    network: LoweredNetwork, schedules: Mapping[Op, Schedule], gpu: Gpu
) -> dict[Launch, list[CompiledPhase]]:
    for launch in network.launches:
        if any(bounds(view.block.size)[0] // view.dtype.itemsize > MOST_ELEMENTS for view in launch.tensors):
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


def _lay_out(
    network: LoweredNetwork,
    schedules: Mapping[Op, Schedule],
    compiled: Mapping[Launch, list[CompiledPhase]],
    gpu: Gpu,
    constants: Constants,
) -> GpuProgram:
    ports = [*network.inputs.values(), *network.outputs.values()]
    homes: dict[Block, tuple[int, Dim]] = {view.block: (memory, 0) for memory, view in enumerate(ports, FIRST_PORT)}
    homes |= {check.stray.block: (STRAYS, place * ALIGNMENT) for place, check in enumerate(network.checks)}
    recipes: dict[Recipe, int] = {}
    told: dict[tuple[Size, ...], int] = {}
    number, sizes = FormulaWriter(network.axes), list[int]()

    def store(recipe: Recipe) -> Place:
        memory = recipes.setdefault(recipe, FIRST_PORT + len(ports) + len(recipes))
        return Place(memory, 0, whole_bytes(recipe.nbytes // recipe.dtype.itemsize, recipe.dtype))

    def tell(own: tuple[Size, ...]) -> Place:
        if own not in told:
            told[own] = 4 * len(sizes)
            sizes.extend([*map(number, own), *[0] * (-len(own) % (ALIGNMENT // 4))])
        return Place(SIZES, told[own], whole_bytes(len(own), np.int32))

    # A block's size is that on the host, so the arena is planned with a stand-in for each.
    stand_ins: dict[Block, Block] = {}
    scratch = {each: {slot: Block(size) for slot, size in scratch_bytes(compiled[each]).items()} for each in compiled}

    def in_arena(launch: Launch) -> list[Block]:
        views = (view for view in launch.tensors if not view.is_constant and view.block not in homes)
        return [stand_ins.setdefault(view.block, Block(block_bytes(view))) for view in views]

    offsets, arena = plan_arena(
        [[*in_arena(launch), *scratch[launch].values()] for launch in network.launches], ALIGNMENT
    )
    homes |= {block: (ARENA, offsets[stand_in]) for block, stand_in in stand_ins.items()}

    def place(view: View) -> Place:
        if view.block not in homes:
            homes[view.block] = store(constants.whole(view.block)).memory, 0
        (memory, start), window = homes[view.block], window_of(view)
        return Place(memory, number(start + window.start), number(window.count))

    launches = []
    for layer, launch in enumerate(network.launches):
        places = dict(enumerate(map(place, launch.tensors)))
        places |= {
            slot: Place(ARENA, number(offsets[block]), number(block.size)) for slot, block in scratch[launch].items()
        }
        if launch.weights:
            packed = template_for(launch.op, gpu).pack(constants.seen_by(launch.weights), schedules[launch.op])
            places[len(launch.tensors)] = store(packed)
        for phase in compiled[launch]:
            tensors = tuple(tell(phase.sizes) if each == TOLD else places[each.slot] for each in phase.tensors)
            launches.append(StoredLaunch(phase.kernel.name, number(phase.groups), number(phase.effort), tensors, layer))

    phases = [phase for each in compiled.values() for phase in each]
    return GpuProgram(
        FORMAT_VERSION,
        ports_of(network.inputs, number),
        ports_of(network.outputs, number),
        tuple(recipes),
        sizes=tuple(sizes),
        arena=number(arena),
        guards=tuple(StoredGuard(homes[c.stray.block][1], c.op_type, number(c.size)) for c in network.checks),
        kernels={phase.kernel.name: StoredKernel(phase.kernel.threads, phase.kernel.writable) for phase in phases},
        launches=tuple(launches),
        layers=tuple(launch.results for launch in network.launches),
        uses_half=any(tensor.dtype == "float16" for phase in phases for tensor in phase.tensors),
        formulas=number.formulas(network.conditions.items()),  # last, when it has all that are needed
    )
