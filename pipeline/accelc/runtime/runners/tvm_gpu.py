"""Runs what the TVM engine compiled for a GPU. Needs only a launcher."""

import heapq
import itertools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..devices import Device
from ..errors import EngineError, InputError, UnavailableError, engine_errors
from ..forks import has_parents_driver, require_own_driver, uses_gpu
from ..launchers import launcher_class
from ..launchers.base import ALIGNMENT, Dispatch, Kernel, Launcher, Memory, Recording, Span
from ..launchers.submissions import in_submissions
from ..records import from_json
from ..runner import Buffer, Plan, Runner
from ..tensors import Array, Arrays
from .arguments import index_error, require_32_bits, require_fit
from .gpu_program import Constant, GpuProgram, Port, StoredLaunch, stored_type
from .tvm_files import LAYOUT, read_layout, read_library, require_size

_WEIGHTS_IN_A_MEMORY = 128 * 2**20
_RECORDINGS = 8
"""State goes back and forth between two sets of memories, so a loop needs two."""
_RUNS_AHEAD = 32
"""How far the host may get ahead of the device, since each run that waits takes some of the host's memory."""


class GpuRunner(Runner):
    """Calls from several threads share the arena, and so take turns."""

    def __init__(self, root: Path, plan: Plan) -> None:
        require_own_driver()
        members = read_library(root, plan)
        self._launcher = launcher = launcher_class(plan.provider)(plan.provider, plan.device_index)
        library = root / plan.files["library"]
        architecture = _architecture_for(launcher, members, library)
        with engine_errors(f"{library} cannot be read"):
            self._program = program = from_json(GpuProgram, read_layout(members[f"{architecture}/{LAYOUT}"], library))
            kernels = [
                Kernel(name, members[f"{architecture}/{name}"], kernel.threads, kernel.writable)
                for name, kernel in program.kernels.items()
            ]
        require_size(root / plan.files["weights"], program.weights)
        _require_room(launcher, program)
        self._functions = {kernel.name: launcher.load(kernel) for kernel in kernels}
        self._arena = launcher.allocate(_whole(program.arena))
        self._strays = launcher.allocate(_whole(ALIGNMENT * len(program.guards)))
        self._constants = list(_uploaded(launcher, root / plan.files["weights"], program.constants))
        self._pool = _Pool(launcher)
        self._recordings: dict[tuple[int, ...], Recording] = {}
        self._runs_ahead = 0
        self._lock, self._is_open = threading.RLock(), True
        uses_gpu(self)

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        require_own_driver()
        return launcher_class(provider).devices(provider)

    def run(self, feeds: Arrays) -> dict[str, Array]:
        with self._turn():
            outputs = self.run_on_device(self._upload_all(feeds))
            return {name: self.download(outputs.pop(name)) for name in list(outputs)}

    def profile(self, feeds: Arrays, runs: int) -> list[tuple[list[str], list[float]]]:
        """For each layer in turn, the results of the nodes that it computes, and its seconds in each run."""
        with self._turn():
            ports = self._ports(self._upload_all(feeds))
            layers = itertools.groupby(self._program.launches, lambda launch: launch.layer)
            recordings = {layer: self._record(launches, ports) for layer, launches in layers}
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
            ports = self._ports(feeds)
            key = tuple(buffer.number for buffer in ports)
            recording = self._recordings.pop(key, None) or self._record(program.launches, ports)
            self._recordings[key] = recording
            if len(self._recordings) > _RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            self._launcher.run(recording)
            self._runs_ahead += 1
            if program.guards or self._runs_ahead == _RUNS_AHEAD:
                self._check_indices()
        return {port.name: buffer for port, buffer in zip(program.outputs, ports[len(program.inputs) :], strict=True)}

    def download(self, buffer: Buffer) -> Array:
        size = Port("", buffer.shape, buffer.dtype).stored_bytes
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
                del self._launcher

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
        buffer = self._pool.take(Port("", array.shape, array.dtype))
        self._launcher.write(buffer.memory, np.pad(stored, (0, 2)) if stored.size % 4 else stored)
        return buffer

    def _ports(self, feeds: Mapping[str, Buffer]) -> list["_DeviceArray"]:
        """The inputs, and new outputs."""
        for port in self._program.inputs:
            require_fit(port.name, feeds[port.name], port.shape, port.dtype)
        inputs = [self._own(feeds[port.name]) for port in self._program.inputs]
        return [*inputs, *map(self._pool.take, self._program.outputs)]

    def _own(self, buffer: Buffer) -> "_DeviceArray":
        """Another runner's number would name a recording of other memories."""
        if not isinstance(buffer, _DeviceArray) or buffer.pool() is not self._pool:
            raise InputError("A buffer on the device belongs to another model.")
        return buffer

    def _record(self, launches: Iterable[StoredLaunch], ports: Sequence["_DeviceArray"]) -> Recording:
        own = (self._arena, self._strays, *(port.memory for port in ports))
        starts = [*((memory, 0) for memory in own), *self._constants]

        def dispatch(launch: StoredLaunch) -> Dispatch:
            places = ((*starts[place.memory], place) for place in launch.tensors)
            spans = [Span(memory, start + place.offset, place.size) for memory, start, place in places]
            return Dispatch(self._functions[launch.kernel], range(launch.groups), spans)

        work = ((dispatch(launch), launch.effort) for launch in launches)
        return self._launcher.record(in_submissions(work, self._launcher.device))

    def _check_indices(self) -> None:
        """Waits for the device, even if there are none."""
        guards = self._program.guards
        strays = self._read(self._strays, _whole(ALIGNMENT * len(guards))).view(np.int32)
        for guard in guards:
            if stray := strays[guard.offset // strays.itemsize]:
                raise index_error(guard.operator, int(stray), guard.size)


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

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._numbers = itertools.count()
        self._free: dict[int, list[tuple[int, Memory]]] = defaultdict(list)
        self._dropped: deque[tuple[int, int, Memory]] = deque()  # the garbage collector adds to it at any moment

    def take(self, port: Port) -> _DeviceArray:
        while self._dropped:
            size, number, memory = self._dropped.popleft()
            heapq.heappush(self._free[size], (number, memory))
        free = self._free[size := _whole(port.stored_bytes)]
        number, memory = heapq.heappop(free) if free else (next(self._numbers), self._launcher.allocate(size))
        array = _DeviceArray(weakref.ref(self), memory, number, port.shape, port.dtype)
        weakref.finalize(array, self._dropped.append, (size, number, memory))
        return array


def _whole(size: int) -> int:
    return max(ALIGNMENT, size + -size % ALIGNMENT)


def _architecture_for(launcher: Launcher, members: Mapping[str, bytes], library: Path) -> str:
    offered, device = [name.partition("/")[0] for name in members if name.endswith(f"/{LAYOUT}")], launcher.device
    assert device.gpu is not None
    if not offered:
        raise EngineError(f"{library} cannot be read: it has no code for a GPU.", "Compile the model again.")
    if (architecture := launcher.best_architecture(device, offered)) is None:
        raise UnavailableError(
            f"Its kernels are for {', '.join(offered)}, and {device.name} is {device.gpu.architecture}.",
            f"Compile the model with --arch {device.gpu.architecture}, or run `accelc tune ARTIFACT` here.",
        )
    return architecture


def _require_room(launcher: Launcher, program: GpuProgram) -> None:
    """Some drivers would swap to the host's memory instead of failing, and be slow without a word."""
    device = launcher.device
    if program.uses_half and not (device.gpu and device.gpu.half):
        raise UnavailableError(f"{device.name} cannot run kernels in fp16 with this driver.", "Use fp32.")
    parts = [program.arena, *(port.stored_bytes for port in (*program.inputs, *program.outputs))]
    parts += [constant.size for constant in program.constants]
    hint = "Try a smaller batch, or --precision fp16."
    if device.memory and sum(parts) > device.memory:
        raise EngineError(f"The model needs {sum(parts) >> 20} MiB, and {device.name} has {device.memory >> 20}.", hint)
    if max(parts) > launcher.largest_memory:
        given = launcher.largest_memory >> 20
        raise EngineError(
            f"The model needs {max(parts) >> 20} MiB in one piece, and {device.name} gives {given}.", hint
        )


def _uploaded(launcher: Launcher, path: Path, constants: Sequence[Constant]) -> Iterator[tuple[Memory, int]]:
    """Each constant's memory, and its offset there. Neighbours in the file share one."""
    runs: list[list[Constant]] = []
    for constant in constants:
        follows = runs and constant.offset == runs[-1][-1].offset + runs[-1][-1].size
        if follows and constant.offset + constant.size - runs[-1][0].offset <= _WEIGHTS_IN_A_MEMORY:
            runs[-1].append(constant)
        else:
            runs.append([constant])
    for run in runs:
        memory = launcher.allocate(size := sum(constant.size for constant in run))
        launcher.write(memory, np.fromfile(path, np.uint8, size, offset=run[0].offset))
        yield from ((memory, constant.offset - run[0].offset) for constant in run)
