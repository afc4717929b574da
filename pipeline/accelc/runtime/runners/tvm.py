"""Runs what the TVM engine compiled. Needs TVM's small FFI packages, not TVM itself."""

import json
import threading
import time
import zipfile
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..devices import Device, cpu_device
from ..errors import EngineError, InputError, UnavailableError
from ..runner import Buffer, Plan, Runner
from ..tensors import Array, Arrays
from .tvm_native import Call, Library, Pool, Program, allocate

LAYOUT = "layout.json"
POOL = "pool.o"


class TvmRunner(Runner):
    """Holds all the memory that a call needs, so calls from several threads take turns."""

    def __init__(self, root: Path, plan: Plan) -> None:
        layout, objects = _read_library(root, plan)
        weights = _read_weights(root / plan.files["weights"], layout["weights"])
        arena = allocate(layout["arena"])

        def tensor(place: dict[str, Any]) -> Array:
            return np.ndarray(place["shape"], place["dtype"], arena, place["offset"])

        self._inputs = {name: tensor(place) for name, place in layout["inputs"].items()}
        self._outputs = {name: tensor(place) for name, place in layout["outputs"].items()}
        self._guards = [(tensor(guard), guard["operator"], guard["size"]) for guard in layout["guards"]]
        self._memory = {"arena": arena, "weights": weights}
        self._pool = Pool(objects.pop(POOL), int(plan.settings["threads"]))
        self._library = Library(list(objects.values()), layout["functions"])
        starts = {name: memory.ctypes.data for name, memory in self._memory.items()}
        calls = [
            Call(self._library.addresses[function], tasks, [starts[memory] + offset for memory, offset in places])
            for function, tasks, places in layout["calls"]
        ]
        self._calls, self._layers = calls, layout["layers"]
        self._workspaces = self._pool.workspaces(layout["workspace"])
        self._program = Program(calls, self._workspaces)
        self._turn = threading.Lock()

    @classmethod
    def devices(cls, provider: str) -> list[Device]:
        if provider != "llvm":
            raise UnavailableError(f"The tvm engine has no provider {provider!r}.", "Its provider is 'llvm'.")
        return [cpu_device("apache-tvm-ffi", "apache-tvm-ffi-orcjit")]

    def run(self, feeds: Arrays) -> dict[str, Array]:
        with self._turn:
            for name, tensor in self._inputs.items():
                tensor[...] = feeds[name]
            self._pool.run(self._program)
            for stray, operator, size in self._guards:
                if stray:
                    raise InputError(
                        f"{operator} was given the index {stray}, for an axis of size {size}.",
                        f"Check the integer inputs: its indices must lie in {-size}..{size - 1}.",
                    )
            return {name: tensor.copy() for name, tensor in self._outputs.items()}

    def profile(self, feeds: Arrays, runs: int) -> list[tuple[list[str], list[float]]]:
        """For each kernel in turn, the results of the nodes that it computes, and its seconds in each run."""
        ends = [layer["end"] for layer in self._layers]
        programs = [Program(self._calls[start:end], self._workspaces) for start, end in pairwise([0, *ends])]
        seconds: list[list[float]] = [[] for _ in programs]
        with self._turn:
            for _ in range(runs):
                for name, tensor in self._inputs.items():
                    tensor[...] = feeds[name]
                for program, times in zip(programs, seconds, strict=True):
                    start = time.perf_counter()
                    self._pool.run(program)
                    times.append(time.perf_counter() - start)
        return [(layer["results"], times) for layer, times in zip(self._layers, seconds, strict=True)]

    def upload(self, array: Array) -> Buffer:
        return array.copy()

    def run_on_device(self, feeds: Mapping[str, Buffer]) -> dict[str, Buffer]:
        return self.run(feeds)

    def download(self, buffer: Buffer) -> Array:
        return np.array(buffer)

    def close(self) -> None:
        with self._turn:
            self._pool.close()


def _read_library(root: Path, plan: Plan) -> tuple[dict[str, Any], dict[str, bytes]]:
    if not {"library", "weights"} <= plan.files.keys():
        raise EngineError("The tvm engine has no compiled code for this graph.", "Run: accelc tune ARTIFACT")
    path = root / plan.files["library"]
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        return json.loads(members.pop(LAYOUT)), members
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise EngineError(f"{path} cannot be read: {error}", "Compile the model again.") from error


def _read_weights(path: Path, size: int) -> Array:
    if not path.is_file() or path.stat().st_size != size:
        raise EngineError(f"{path} is missing, or does not have its {size} bytes.", "Compile the model again.")
    weights = allocate(size)
    with path.open("rb") as file:
        file.readinto(weights.data)
    return weights
