"""A network as it is stored for one kind of processor: which function to call on which memory, and how often."""

from dataclasses import dataclass

from .formulas import Formulas, Number, Port
from .recipes import Constant

CODE = "code.bin"
"""The library's member that holds the machine code."""
NOWHERE, ARENA, WEIGHTS, FIRST_PORT = range(4)
"""The memories that calls refer to. An offset from nowhere is a plain number. Inputs, then outputs, come last."""


@dataclass(frozen=True)
class StoredGuard:
    """After a run, an integer at this place holds an index that was out of range, or else zero."""

    offset: Number
    operator: str
    size: Number


@dataclass(frozen=True)
class Symbols:
    """Of machine code that can lie at any address, on any system."""

    offsets: dict[str, int]
    imports: tuple[str, ...] = ()
    """The C library's functions. The code ends in a word for each one's address, and one that is 1 on Windows."""


@dataclass(frozen=True)
class Call:
    """Once for each task, on any thread, after the call before it has ended."""

    function: str
    tasks: Number
    table: int
    """Where its addresses begin in the program's table. The sizes that it needs lie just before."""


@dataclass(frozen=True)
class Layer:
    results: tuple[str, ...]
    """Of the nodes that it computes."""
    end: int
    """Of its calls."""


@dataclass(frozen=True)
class CpuProgram:
    format_version: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    formulas: Formulas
    symbols: Symbols
    calls: tuple[Call, ...]
    memories: tuple[int, ...]
    offsets: tuple[Number, ...]
    """With `memories`, the table."""
    arena: Number
    workspace: Number
    """Bytes for each thread."""
    weights: int
    constants: tuple[Constant, ...]
    guards: tuple[StoredGuard, ...]
    layers: tuple[Layer, ...]
