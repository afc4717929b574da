"""Runs what the TVM engine compiled for a CPU. Needs only NumPy, unless a rest of the graph is left to ONNX Runtime."""

import math
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..devices import Device, cpu_device, usable_cores
from ..errors import InputError, engine_errors
from ..kernels import format_1
from ..kernels.cpu_program import ARENA, CODE, FIRST_PORT, WEIGHTS, Call, CpuProgram
from ..kernels.files import CONSTANTS, LAYOUT, LIBRARY, REST, read_layout, read_library
from ..kernels.machine_code import MachineCode, load_code
from ..kernels.pool import MOST_TASKS, Crew, Phases, Pool, aligned, allocate
from ..kernels.recipes import write_constants
from ..records import from_json
from ..runner import CACHE, Buffer, Plan, Runner, runner_class
from ..tensors import Array, Arrays
from .arguments import index_error, require_type

_SIZES_REMEMBERED = 512

_Shape = tuple[int, ...]


class TvmRunner(Runner):
    """Kernels read inputs and write outputs in place. Calls that run side by side each have an arena."""

    def __init__(self, root: Path, plan: Plan) -> None:
        self._program, self._code = program, code = _read(root, plan)
        self._weights = allocate(program.weights)
        write_constants(self._weights, program.constants, root, plan.files[CONSTANTS])
        self._memories = np.array(program.memories)
        self._sized = lru_cache(_SIZES_REMEMBERED)(partial(_Sized.of, program, np.array(program.offsets, np.int64)))
        self._crew = Crew(code, int(plan.settings.get("threads") or usable_cores()))
        self._desks: list[_Desk] = []
        self._cache_addresses: dict[int, int] = {}
        self._spare: dict[int, deque[Array]] = defaultdict(lambda: deque(maxlen=2 * len(program.outputs)))
        self._rest = None
        if REST in plan.files:  # its threads must not spin while the kernels run
            settings = {"threads": plan.settings.get("threads", 0), "spinning": False}
            self._rest = runner_class("ort", "cpu")(root, Plan("ort", "cpu", plan.files[REST], settings=settings))

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        return [cpu_device()]

    def run(self, feeds: Arrays) -> dict[str, Array]:
        return self._run(feeds, np.empty)

    def profile(self, feeds: Arrays, runs: int) -> list[tuple[list[str], list[float]]]:
        """For each kernel in turn, the results of the nodes that it computes, and its seconds in each run."""
        layers = self._program.layers
        spans = [slice(*ends) for ends in pairwise([0, *(layer.end for layer in layers)])]
        parts = [self._phases(self._program.calls[span]) for span in spans]
        seconds: list[list[float]] = [[] for _ in layers]
        with self._set_up(feeds, np.empty) as (pool, desk, sized, _):
            for span, phases in zip(spans, parts, strict=True):
                phases.table[:], phases.tasks[:] = desk.phases.table, sized.tasks[span]
            for _ in range(runs):
                for phases, times in zip(parts, seconds, strict=True):
                    start = time.perf_counter()
                    pool.run(phases, sized.workspace)
                    times.append(time.perf_counter() - start)
        return [(list(layer.results), times) for layer, times in zip(layers, seconds, strict=True)]

    def upload(self, array: Array) -> Buffer:
        return aligned(array)

    def borrow(self, array: Array) -> Buffer:
        return array

    def hand_over(self, buffer: Buffer) -> Array:
        return np.asarray(buffer)

    def run_on_device(self, feeds: Mapping[str, Buffer]) -> dict[str, Buffer]:
        return self._run(feeds, self._recycled)

    def upload_cache(self, array: Array) -> Buffer:
        """A decoder has dozens, and to ask NumPy where each lies would take a small model 2% of every step."""
        buffer = aligned(array)
        self._cache_addresses[id(buffer)] = buffer.ctypes.data
        weakref.finalize(buffer, self._cache_addresses.pop, id(buffer))
        return buffer

    def run_in_place(self, feeds: Mapping[str, Buffer], rows: int) -> dict[str, Buffer]:
        return self._run(feeds, np.empty, rows)

    def download(self, buffer: Buffer) -> Array:
        return np.array(buffer)

    def close(self) -> None:
        self._crew.close()
        if self._rest:
            self._rest.close()

    def _run(self, feeds: Arrays, new: Callable[[_Shape, Any], Array], rows: int | None = None) -> dict[str, Array]:
        with self._set_up(feeds, new, rows) as (pool, desk, sized, outputs):
            pool.run(desk.phases, sized.workspace, sized.most_tasks)
            for offset, operator, size in sized.guards:
                if stray := np.ndarray((), np.int64, desk.arena, offset).item():
                    raise index_error(operator, stray, size)
        return self._rest.run({**feeds, **outputs}) if self._rest else outputs

    @contextmanager
    def _set_up(
        self, feeds: Arrays, new: Callable[[_Shape, Any], Array], rows: int | None = None
    ) -> Iterator[tuple[Pool, "_Desk", "_Sized", dict[str, Array]]]:
        program = self._program
        inputs = [
            require_type(port.name, np.asarray(feeds[port.name], order="C"), port.dtype) for port in program.inputs
        ]
        pool, desk = self._crew.take(), None
        try:
            sized = self._sized(tuple([array.shape for array in inputs]), pool.threads, rows)
            outputs = {
                port.name: new(shape, port.dtype) for port, shape in zip(program.outputs, sized.outputs, strict=True)
            }
            desk = self._free_desk()
            known, tensors = self._cache_addresses.get, (*inputs, *outputs.values())
            desk.lay_out(sized, self._memories, [known(id(tensor)) or tensor.ctypes.data for tensor in tensors])
            yield pool, desk, sized, outputs
        finally:
            self._desks += [desk] if desk else []
            self._crew.give_back(pool)

    def _free_desk(self) -> "_Desk":
        try:
            return self._desks.pop()
        except IndexError:
            ports = len(self._program.inputs) + len(self._program.outputs)
            return _Desk(self._phases(self._program.calls), self._weights, ports)

    def _phases(self, calls: Sequence[Call]) -> Phases:
        functions = [self._code.addresses[call.function] for call in calls]
        return Phases(functions, [call.table for call in calls], len(self._memories))

    def _recycled(self, shape: _Shape, dtype: np.dtype[Any]) -> Array:
        """The memory of a buffer that has been dropped, if there is one: fresh pages are slow to touch."""
        spare = self._spare[size := math.prod(shape) * dtype.itemsize]
        try:
            memory = spare.pop()
        except IndexError:
            memory = allocate(size)
        buffer = np.ndarray(shape, dtype, memory)
        weakref.finalize(buffer, spare.append, memory)
        return buffer


@dataclass(frozen=True, eq=False)
class _Sized:
    """A program's numbers, for some sizes of its inputs and some number of threads."""

    outputs: list[_Shape]
    offsets: Array
    tasks: Array
    most_tasks: int
    arena: int
    workspace: int
    guards: list[tuple[int, str, int]]

    @classmethod
    def of(
        cls, program: CpuProgram, offsets: Array, shapes: tuple[_Shape, ...], threads: int, rows: int | None
    ) -> "_Sized":
        """`rows` is how much of each cache is used."""
        shapes = tuple(
            (min(rows, shape[0]), *shape[1:]) if rows and port.name.startswith(CACHE) else shape
            for port, shape in zip(program.inputs, shapes, strict=True)
        )
        value = program.formulas.for_inputs(program.inputs, shapes, threads)
        tasks = np.array([value(call.tasks) for call in program.calls])
        if (most := int(tasks.max())) > MOST_TASKS:
            raise InputError(
                f"Inputs of the shapes {list(shapes)} are too large for one call.", "Give a smaller batch."
            )
        guards = [(value(guard.offset), guard.operator, value(guard.size)) for guard in program.guards]
        outputs = list(map(value.shape, program.outputs))
        return cls(outputs, value.all(offsets), tasks, most, value(program.arena), value(program.workspace), guards)


class _Desk:
    """What one call has to itself. Its arena grows to the largest that it has needed."""

    def __init__(self, phases: Phases, weights: Array, ports: int) -> None:
        self.phases, self.arena = phases, allocate(0)
        self._starts = np.zeros(FIRST_PORT + ports, np.int64)
        self._starts[WEIGHTS] = weights.ctypes.data

    def lay_out(self, sized: _Sized, memories: Array, addresses: Sequence[int]) -> None:
        if sized.arena > self.arena.size:
            self.arena = allocate(0)  # so that both are never held
            self.arena = allocate(sized.arena)
            self._starts[ARENA] = self.arena.ctypes.data
        self._starts[FIRST_PORT:] = addresses
        np.add(self._starts[memories], sized.offsets, out=self.phases.table)
        self.phases.tasks[:] = sized.tasks


def _read(root: Path, plan: Plan) -> tuple[CpuProgram, MachineCode]:
    members = read_library(root, plan)
    with engine_errors(f"{root / plan.files[LIBRARY]} cannot be read"):
        layout = read_layout(members.pop(LAYOUT, None), root / plan.files[LIBRARY])
        if layout["format_version"] == 1:
            return format_1.program_of(layout), format_1.code_of(members, layout["functions"])
        program = from_json(CpuProgram, layout)
        return program, load_code(members[CODE], program.symbols)
