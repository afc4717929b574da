"""Runs what the TVM engine compiled for a CPU. Needs TVM's small FFI packages, not TVM itself."""

import math
import time
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from ..devices import Device, cpu_device
from ..runner import Buffer, Plan, Runner
from ..tensors import Array, Arrays
from .arguments import index_error, require_fit
from .tvm_files import LAYOUT, read_layout, read_library, require_size
from .tvm_native import Library, NativeCall, Pool, Program, aligned, allocate

POOL = "pool.o"
ARENA, WEIGHTS, FIRST_BOUND = range(3)
"""The memories that calls refer to. From `FIRST_BOUND` on they are the inputs and then the outputs."""


class TvmRunner(Runner):
    """Kernels read inputs and write outputs in place. Calls from several threads share the arena, and so take turns."""

    def __init__(self, root: Path, plan: Plan) -> None:
        objects = read_library(root, plan)
        layout = read_layout(objects.pop(LAYOUT, None), root / plan.files["library"])
        self._inputs, self._outputs = ([_Port(**port) for port in layout[side]] for side in ("inputs", "outputs"))
        arena = allocate(layout["arena"])
        self._memories = [arena, _read_weights(root / plan.files["weights"], layout["weights"])]
        self._guards = [(np.ndarray((), np.int64, arena, guard["offset"]), guard) for guard in layout["guards"]]
        self._pool = Pool(objects.pop(POOL), int(plan.settings["threads"]))
        self._library = Library(list(objects.values()), layout["functions"])
        self._workspaces = self._pool.workspaces(layout["workspace"])
        self._layers = layout["layers"]
        self._calls = [
            NativeCall(self._library.addresses[function], tasks, [0] * len(places))
            for function, tasks, places in layout["calls"]
        ]
        self._program = Program(self._calls, self._workspaces)
        places = [place for *_, places in layout["calls"] for place in places]
        self._memory_of, self._offset_of = np.array(places, np.int64).T.copy()
        self._starts = np.zeros(FIRST_BOUND + len(self._inputs) + len(self._outputs), np.int64)
        self._starts[:FIRST_BOUND] = [memory.ctypes.data for memory in self._memories]

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        return [cpu_device("apache-tvm-ffi", "apache-tvm-ffi-orcjit")]

    def run(self, feeds: Arrays) -> dict[str, Array]:
        return self._run(feeds, {port.name: port.new() for port in self._outputs})

    def profile(self, feeds: Arrays, runs: int) -> list[tuple[list[str], list[float]]]:
        """For each kernel in turn, the results of the nodes that it computes, and its seconds in each run."""
        tensors = [port.accept(feeds) for port in self._inputs] + [port.new() for port in self._outputs]
        with self._pool.turn:
            self._bind(tensors)
            addresses = iter(self._program.tensors.tolist())
            calls = [replace(call, tensors=list(islice(addresses, len(call.tensors)))) for call in self._calls]
            spans = pairwise([0, *(layer["end"] for layer in self._layers)])
            programs = [Program(calls[start:end], self._workspaces) for start, end in spans]
            seconds: list[list[float]] = [[] for _ in programs]
            for _ in range(runs):
                for program, times in zip(programs, seconds, strict=True):
                    start = time.perf_counter()
                    self._pool.run(program)
                    times.append(time.perf_counter() - start)
        return [(layer["results"], times) for layer, times in zip(self._layers, seconds, strict=True)]

    def upload(self, array: Array) -> Buffer:
        return aligned(array)

    def run_on_device(self, feeds: Mapping[str, Buffer]) -> dict[str, Buffer]:
        return self._run(feeds, {port.name: port.recycled() for port in self._outputs})

    def download(self, buffer: Buffer) -> Array:
        return np.array(buffer)

    def close(self) -> None:
        with self._pool.turn:
            self._pool.close()

    def _run(self, feeds: Arrays, outputs: dict[str, Array]) -> dict[str, Array]:
        tensors = [*(port.accept(feeds) for port in self._inputs), *outputs.values()]
        with self._pool.turn:
            self._bind(tensors)
            self._pool.run(self._program)
            for stray, guard in self._guards:
                if stray:
                    raise index_error(guard["operator"], int(stray), guard["size"])
        return outputs

    def _bind(self, tensors: Sequence[Array]) -> None:
        self._starts[FIRST_BOUND:] = [tensor.ctypes.data for tensor in tensors]
        np.add(self._starts[self._memory_of], self._offset_of, out=self._program.tensors)


class _Port:
    """An input or an output."""

    def __init__(self, name: str, shape: Sequence[int], dtype: str) -> None:
        self.name, self._shape, self._dtype = name, tuple(shape), np.dtype(dtype)
        self._bytes = math.prod(shape) * self._dtype.itemsize
        self._spare: deque[Array] = deque(maxlen=2)

    def accept(self, feeds: Arrays) -> Array:
        """Native code would read past the end of an array that is too small."""
        array = np.asarray(feeds[self.name], order="C")
        require_fit(self.name, array, self._shape, self._dtype)
        return array

    def new(self) -> Array:
        return np.empty(self._shape, self._dtype)

    def recycled(self) -> Array:
        """The memory of a buffer that has been dropped, if there is one: fresh pages are slow to touch."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = allocate(self._bytes)
        buffer = np.ndarray(self._shape, self._dtype, memory)
        weakref.finalize(buffer, self._spare.append, memory)
        return buffer


def _read_weights(path: Path, size: int) -> Array:
    require_size(path, size)
    weights = allocate(size)
    with path.open("rb") as file:
        file.readinto(weights.data)
    return weights
