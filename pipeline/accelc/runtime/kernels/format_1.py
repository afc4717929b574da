"""Opens a processor's kernels of the first format: object files for one system, and weights that are packed."""

import ctypes
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from ..errors import COPY_AGAIN, EngineError, UnavailableError
from .cpu_program import ARENA, Call, CpuProgram, Layer, StoredGuard, Symbols
from .formulas import Formulas, Port
from .machine_code import GIVING_WAY, MachineCode
from .recipes import Constant, Recipe, Source

_POOL = "pool.o"
_YIELD, _SLEEP = 1, 3
"""Words of the pool's state."""


def import_without_torch(name: str) -> Any:
    """TVM's packages import PyTorch wherever it is installed, which takes seconds, but work as well without it."""
    modules: dict[str, Any] = sys.modules
    hide = name not in modules and "torch" not in modules
    if hide:
        modules["torch"] = None
    try:
        return import_module(name)
    except ImportError as error:
        raise UnavailableError(f"The tvm engine cannot be imported: {error}", "Reinstall its packages.") from error
    finally:
        if hide:
            del modules["torch"]


def program_of(layout: Mapping[str, Any]) -> CpuProgram:
    calls, places = [], list[tuple[int, int]]()
    for function, tasks, own in layout["calls"]:
        calls.append(Call(str(function), tasks, len(places)))
        places += own
    inputs, outputs = (
        tuple(Port(port["name"], tuple(port["shape"]), np.dtype(port["dtype"])) for port in layout[side])
        for side in ("inputs", "outputs")
    )
    size, byte = layout["weights"], np.dtype(np.uint8)
    return CpuProgram(
        1, inputs, outputs, Formulas(), Symbols({}), tuple(calls),
        tuple(ARENA + memory for memory, _ in places), tuple(offset for _, offset in places),
        layout["arena"], layout["workspace"], size, (Constant(0, Recipe((size,), byte, Source("", byte, size))),),
        tuple(StoredGuard(**guard) for guard in layout["guards"]),
        tuple(Layer(tuple(layer["results"]), layer["end"]) for layer in layout["layers"]),
    )  # fmt: skip


def code_of(objects: Mapping[str, bytes], functions: int) -> MachineCode:
    try:
        session = import_without_torch("tvm_ffi_orcjit").default_session()
        pool = session.load_module([objects[_POOL]])
        kernels = session.load_module([code for name, code in objects.items() if name != _POOL])
    except RuntimeError as error:
        raise EngineError(f"TVM's compiled code cannot be loaded: {error}", COPY_AGAIN) from error
    table = np.zeros(functions, np.int64)
    kernels["locate"](table.ctypes.data)
    addresses = {str(number): address for number, address in enumerate(table.tolist())}
    return MachineCode(addresses, _told_how_to_wait(pool["lead"]), _told_how_to_wait(pool["assist"]), (pool, kernels))


def _told_how_to_wait(entry: Callable[..., object]) -> Callable[..., object]:
    """This pool finds the system's functions in its state."""
    if sys.platform == "win32":
        functions = [ctypes.windll.kernel32.SwitchToThread, None]
    else:
        functions = [getattr(ctypes.CDLL(None), name) for name in GIVING_WAY]
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]

    def call(state: int, *arguments: int) -> object:
        words = (ctypes.c_int64 * (_SLEEP + 1)).from_address(state)
        words[_YIELD], words[_SLEEP] = addresses
        return entry(state, *arguments)

    return call
