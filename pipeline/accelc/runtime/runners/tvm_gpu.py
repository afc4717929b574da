"""Runs what the TVM engine compiled for a GPU. Needs only a launcher."""

import heapq
import itertools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..devices import Device
from ..errors import COPY_AGAIN, EngineError, InputError, UnavailableError, advice, engine_errors
from ..forks import has_parents_driver, require_own_driver, uses_gpu
from ..kernels.files import CONSTANTS, LAYOUT, LIBRARY, read_layout, read_library
from ..kernels.formulas import Values
from ..kernels.gpu_program import MOST_ELEMENTS, GpuProgram, StoredLaunch, aligned_size, stored_bytes, stored_type
from ..kernels.recipes import Constant, Recipe, write_constants
from ..launchers import launcher_class
from ..launchers.base import ALIGNMENT, Dispatch, Kernel, Launcher, Memory, Recording, Span
from ..launchers.submissions import in_submissions
from ..records import from_json
from ..runner import CACHE, Buffer, Plan, Runner
from ..tensors import Array, Arrays
from .arguments import index_error, require_32_bits, require_type

Kept = TypeVar("Kept")

_WEIGHTS_IN_A_MEMORY = 128 * 2**20
_RECORDINGS = 32
"""Each set of sizes needs one. State goes back and forth between two sets of memories, so a loop needs two."""
_RUNS_AHEAD = 32
"""How far the host may get ahead of the device, since each run that waits takes some of the host's memory."""


class GpuRunner(Runner):
    """Calls from several threads share the arena, and so take turns."""

    def __init__(self, root: Path, plan: Plan, beside: "GpuRunner | None" = None) -> None:
        require_own_driver()
        members = read_library(root, plan)
        launcher = beside._launcher if beside else launcher_class(plan.provider)(plan.provider, plan.device_index)
        self._launcher: Launcher = launcher
        library = root / plan.files[LIBRARY]
        architecture = _architecture_for(launcher, members, library)
        with engine_errors(f"{library} cannot be read"):
            self._program = program = from_json(GpuProgram, read_layout(members[f"{architecture}/{LAYOUT}"], library))
            kernels = [
                Kernel(name, members[f"{architecture}/{name}"], kernel.threads, kernel.writable)
                for name, kernel in program.kernels.items()
            ]
        if program.uses_half and not (launcher.device.gpu and launcher.device.gpu.half):
            raise UnavailableError(f"{launcher.device.name} cannot run kernels in fp16 with this driver.", "Use fp32.")
        _require_room(launcher, program, None if program.formulas.axes else Values(()))
        self._functions = {kernel.name: launcher.load(kernel) for kernel in kernels}
        self._arena_bytes = aligned_size(max(0, program.arena))
        self._arena = launcher.allocate(self._arena_bytes)
        self._strays = launcher.allocate(aligned_size(ALIGNMENT * len(program.guards)))
        self._constants = list(_uploaded(launcher, root, plan.files[CONSTANTS], program.constants))
        self._pool: _Pool = beside._pool if beside else _Pool(launcher, sizes_vary=bool(program.formulas.axes))
        self._values: dict[object, tuple[Values, Memory]] = {}
        self._recordings: dict[object, Recording] = {}
        self._runs_ahead = 0
        self._lock: threading.RLock = beside._lock if beside else threading.RLock()
        self._is_open = True
        uses_gpu(self)

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        require_own_driver()
        return launcher_class(provider).devices(provider)

    def sibling(self, root: Path, plan: Plan) -> "GpuRunner":
        with self._turn():
            return GpuRunner(root, plan, self)

    def run(self, feeds: Arrays) -> dict[str, Array]:
        with self._turn():
            outputs = self.run_on_device(self._upload_all(feeds))
            return {name: self.download(outputs.pop(name)) for name in list(outputs)}

    def profile(self, feeds: Arrays, runs: int) -> list[tuple[list[str], list[float]]]:
        """For each layer in turn, the results of the nodes that it computes, and its seconds in each run."""
        with self._turn():
            ports, value, sizes = self._ports(self._upload_all(feeds))
            layers = itertools.groupby(self._program.launches, lambda launch: launch.layer)
            recordings = {layer: self._record(launches, ports, value, sizes) for layer, launches in layers}
            seconds = [[self._launcher.seconds(recording) for recording in recordings.values()] for _ in range(runs)]
        names = (list(self._program.layers[layer]) for layer in recordings)
        return list(zip(names, map(list, zip(*seconds, strict=True)), strict=True))

    def upload(self, array: Array) -> Buffer:
        require_32_bits("a GPU", {"": array})
        with self._turn():
            return self._upload(array)

    def run_on_device(self, feeds: Mapping[str, Buffer]) -> dict[str, Buffer]:
        program = self._program
        with self._turn():
            ports, value, sizes = self._ports(feeds)
            key = tuple((buffer.number, buffer.shape) for buffer in ports)
            recording = _recent(self._recordings, key, lambda: self._record(program.launches, ports, value, sizes))
            self._launcher.run(recording)
            self._runs_ahead += 1
            if program.guards or self._runs_ahead == _RUNS_AHEAD:
                self._check_indices(value)
        return {port.name: buffer for port, buffer in zip(program.outputs, ports[len(program.inputs) :], strict=True)}

    def run_in_place(self, feeds: Mapping[str, Buffer], rows: int) -> dict[str, Buffer]:
        caches = ((name, buffer) for name, buffer in feeds.items() if name.startswith(CACHE))
        used = {name: replace(buffer, shape=(rows, *buffer.shape[1:])) for name, buffer in caches}
        return self.run_on_device({**feeds, **used})

    def download(self, buffer: Buffer) -> Array:
        size = prod(buffer.shape) * stored_type(buffer.dtype).itemsize
        with self._turn():
            content = self._read(self._own(buffer).memory, size + size % 4)
        return content[:size].view(stored_type(buffer.dtype)).reshape(buffer.shape).astype(buffer.dtype, copy=False)

    def close(self) -> None:
        if has_parents_driver():  # and perhaps a lock that one of its threads held
            return
        with self._lock:
            if self._is_open:
                self._is_open = False
                del self._recordings, self._functions, self._constants, self._arena, self._strays, self._pool
                del self._launcher, self._values

    @contextmanager
    def _turn(self) -> Iterator[None]:
        require_own_driver()
        with self._lock:
            if not self._is_open:
                raise EngineError("This model is closed.")
            yield

    def _read(self, memory: Memory, size: int) -> Array:
        self._runs_ahead = 0
        return self._launcher.read(memory, size)

    def _upload_all(self, feeds: Arrays) -> dict[str, Buffer]:
        require_32_bits("a GPU", feeds)
        return {port.name: self._upload(np.asarray(feeds[port.name])) for port in self._program.inputs}

    def _upload(self, array: Array) -> "_DeviceArray":
        stored = np.ascontiguousarray(array, stored_type(array.dtype)).reshape(-1).view(np.uint8)
        buffer = self._pool.take(array.shape, array.dtype)
        self._launcher.write(buffer.memory, np.pad(stored, (0, 2)) if stored.size % 4 else stored)
        return buffer

    def _ports(self, feeds: Mapping[str, Buffer]) -> tuple[list["_DeviceArray"], Values, Memory]:
        """The inputs and new outputs, and what follows from their sizes."""
        program = self._program
        inputs = [self._own(require_type(port.name, feeds[port.name], port.dtype)) for port in program.inputs]
        shapes = tuple(buffer.shape for buffer in inputs)
        value, sizes = _recent(self._values, shapes, lambda: self._make_room(shapes))
        return [*inputs, *(self._pool.take(value.shape(port), port.dtype) for port in program.outputs)], value, sizes

    def _make_room(self, shapes: Sequence[tuple[int, ...]]) -> tuple[Values, Memory]:
        program, launcher = self._program, self._launcher
        value = program.formulas.for_inputs(program.inputs, shapes)
        sizes = value.all(np.array(program.sizes, np.int64))
        if program.formulas.axes:
            _require_room(launcher, program, value)
            largest = max(value(place.size) for launch in program.launches for place in launch.tensors)
            if max(largest // (2 if program.uses_half else 4), sizes.max(initial=0)) > MOST_ELEMENTS:
                raise EngineError("A GPU's kernels count elements in 32 bits, and this call has more.", "Give less.")
        if value(program.arena) > self._arena_bytes:
            self._recordings.clear()
            self._arena_bytes = aligned_size(value(program.arena))
            self._arena = launcher.allocate(self._arena_bytes)
        memory = launcher.allocate(aligned_size(4 * sizes.size))
        if sizes.size:
            launcher.write(memory, sizes.astype(np.int32).view(np.uint8))
        return value, memory

    def _own(self, buffer: Buffer) -> "_DeviceArray":
        """Another runner's number would name a recording of other memories."""
        if not isinstance(buffer, _DeviceArray) or buffer.pool() is not self._pool:
            raise InputError("A buffer on the device belongs to another model.")
        return buffer

    def _record(
        self, launches: Iterable[StoredLaunch], ports: Sequence["_DeviceArray"], value: Values, sizes: Memory
    ) -> Recording:
        own = (self._arena, self._strays, sizes, *(port.memory for port in ports))
        starts = [*((memory, 0) for memory in own), *self._constants]

        def dispatch(launch: StoredLaunch) -> Dispatch:
            places = ((*starts[place.memory], place) for place in launch.tensors)
            spans = [Span(memory, start + value(place.offset), value(place.size)) for memory, start, place in places]
            return Dispatch(self._functions[launch.kernel], range(value(launch.groups)), spans)

        work = ((dispatch(launch), value(launch.effort)) for launch in launches)
        return self._launcher.record(in_submissions(work, self._launcher.device))

    def _check_indices(self, value: Values) -> None:
        """Waits for the device, even if there are none."""
        guards = self._program.guards
        strays = self._read(self._strays, aligned_size(ALIGNMENT * len(guards))).view(np.int32)
        for guard in guards:
            if stray := strays[guard.offset // strays.itemsize]:
                raise index_error(guard.operator, int(stray), value(guard.size))


@dataclass(frozen=True)
class _DeviceArray:
    pool: "weakref.ref[_Pool]"
    memory: Memory
    number: int
    """Names its memory, which later arrays will have too."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _Pool:
    """Hands the memory of dropped arrays out again, the oldest first, so that a loop meets its own recordings."""

    def __init__(self, launcher: Launcher, sizes_vary: bool) -> None:
        self._launcher, self._sizes_vary = launcher, sizes_vary
        self._numbers = itertools.count()
        self._free: dict[int, list[tuple[int, Memory]]] = defaultdict(list)
        self._dropped: deque[tuple[int, int, Memory]] = deque()  # the garbage collector adds to it at any moment

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> _DeviceArray:
        while self._dropped:
            size, number, memory = self._dropped.popleft()
            heapq.heappush(self._free[size], (number, memory))
        size = stored_bytes(shape, dtype)
        if self._sizes_vary:  # or every size would keep memories of its own
            size = min(1 << (size - 1).bit_length(), max(size, self._launcher.largest_memory))
        free = self._free[size]
        number, memory = heapq.heappop(free) if free else (next(self._numbers), self._launcher.allocate(size))
        array = _DeviceArray(weakref.ref(self), memory, number, shape, dtype)
        weakref.finalize(array, self._dropped.append, (size, number, memory))
        return array


def _recent(kept: dict[object, Kept], key: object, make: Callable[[], Kept]) -> Kept:
    kept[key] = kept.pop(key) if key in kept else make()
    if len(kept) > _RECORDINGS:
        del kept[next(iter(kept))]
    return kept[key]


def _architecture_for(launcher: Launcher, members: Mapping[str, bytes], library: Path) -> str:
    offered, device = [name.partition("/")[0] for name in members if name.endswith(f"/{LAYOUT}")], launcher.device
    assert device.gpu is not None
    if not offered:
        raise EngineError(f"{library} cannot be read: it has no code for a GPU.", COPY_AGAIN)
    if (architecture := launcher.best_architecture(device, offered)) is None:
        raise UnavailableError(
            f"Its kernels are for {', '.join(offered)}, and {device.name} is {device.gpu.architecture}.",
            advice(f"Compile the model with --arch {device.gpu.architecture}, or run `accelc tune ARTIFACT` here."),
        )
    return architecture


def _require_room(launcher: Launcher, program: GpuProgram, value: Values | None) -> None:
    """Some drivers would swap to the host's memory instead of failing, and be slow without a word."""
    device, parts = launcher.device, [0, *(stored_bytes(each.shape, each.dtype) for each in program.constants)]
    if value:
        ports = (*program.inputs, *program.outputs)
        parts += [value(program.arena), *(stored_bytes(value.shape(port), port.dtype) for port in ports)]
    hint = "Try a smaller batch, or --precision fp16."
    if device.memory and sum(parts) > device.memory:
        raise EngineError(f"The model needs {sum(parts) >> 20} MiB, and {device.name} has {device.memory >> 20}.", hint)
    if max(parts) > launcher.largest_memory:
        given = launcher.largest_memory >> 20
        raise EngineError(
            f"The model needs {max(parts) >> 20} MiB in one piece, and {device.name} gives {given}.", hint
        )


def _uploaded(launcher: Launcher, root: Path, own: str, recipes: Sequence[Recipe]) -> Iterator[tuple[Memory, int]]:
    """Each constant's memory, and its offset there. Neighbours share one."""
    runs: list[list[Constant]] = []
    ends: list[int] = []
    for recipe in recipes:
        size = stored_bytes(recipe.shape, recipe.dtype)
        if not runs or ends[-1] + size > _WEIGHTS_IN_A_MEMORY:
            runs.append([])
            ends.append(0)
        runs[-1].append(Constant(ends[-1], recipe))
        ends[-1] += size
    for run, size in zip(runs, ends, strict=True):
        memory, content = launcher.allocate(size), np.zeros(size, np.uint8)
        write_constants(content, run, root, own, stored_type)
        launcher.write(memory, content)
        yield from ((memory, constant.offset) for constant in run)
