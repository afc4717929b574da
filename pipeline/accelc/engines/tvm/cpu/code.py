"""What a template for the CPU is, and the means by which it writes TIR: pointers, vectors and tasks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import tvm_ffi
from tvm import tirx
from tvm.ir import PointerType, PrimType

from ..ops import Op
from ..search import Schedule, Template
from ..shapes import round_up
from ..sizes import THREADS, Dim, Size, is_open, larger, smaller
from ..tir import Expr, as_integer, divide, lanes_of, sequence, sizes_in, splat
from . import LINE, Processor
from .maths import VectorMaths

OpType = TypeVar("OpType", bound=Op)

_UNBOUNDED = (1 << 40,)


@dataclass(frozen=True)
class Phase:
    """A TIR function of (addresses, task, workspace), whose tasks may run in any order, on any thread.

    The addresses are those of the scratch memory that a kernel's phases share, its packed weights, and its tensors.
    Before them, counting backwards, lie the values of its `sizes`.
    """

    function: Any
    tasks: Dim
    sizes: tuple[Size, ...]
    workspace: Dim
    """Bytes that the thread has to itself."""
    subroutines: dict[str, Any]
    """The TIR functions that it calls, by symbols that are derived from their content."""

    def only_if(self, runs: Dim) -> "Phase":
        """`runs` is one or zero in each call."""
        return replace(self, tasks=self.tasks * runs)


@dataclass(frozen=True)
class Routine:
    phases: list[Phase]
    scratch: Dim = 0
    """Bytes."""


@dataclass(frozen=True)
class CpuTemplate(Template, Generic[OpType], ABC):
    op: OpType
    cpu: Processor

    @abstractmethod
    def routine(self, schedule: Schedule) -> Routine: ...

    def tasks_for(self, elements: Dim, units: Dim) -> Dim:
        """Into how many tasks to split light work that comes in `units`: enough to balance, each worth handing out."""
        wanted = smaller(elements // 4096, 8 * THREADS)
        return larger(1, smaller(units, larger(smaller(wanted, THREADS), wanted // THREADS * THREADS)))


@dataclass(frozen=True)
class Pointer:
    buffer: Any
    offset: Expr = 0

    def __add__(self, elements: Expr) -> "Pointer":
        return replace(self, offset=self.offset + elements)

    def load(self, lanes: int = 1, stride: Dim = 1) -> Expr:
        if stride == 0:
            return splat(self.load(), lanes)
        return tirx.BufferLoad(self.buffer, self.indices(lanes, stride))

    def indices(self, lanes: int, stride: Dim) -> list[Expr]:
        start = integer(self.offset)
        return [tirx.Ramp(start, integer(stride), lanes) if lanes > 1 else start]


class Code(VectorMaths):
    """One phase of a kernel, in the making."""

    INDEX = "int64"

    def __init__(self) -> None:
        super().__init__()
        self._addresses = tirx.Var("addresses", PointerType(PrimType("int64")))
        self.task = tirx.Var("task", "int64")
        self._workspace = tirx.Var("workspace", PointerType(PrimType("float32")))
        self._declarations: list[Any] = []
        self._table = self._declare("int64", self._addresses)
        self._own = self._declare("float32", self._workspace)
        self._reserved: Dim = 0
        self._subroutines: dict[str, Any] = {}
        self.scratch = self._argument(0, "float32")
        self.weights = self._argument(1, "float32")

    def phase(self, tasks: Dim) -> Phase:
        sizes = sizes_in(sequence(self._statements))
        told = [tirx.Bind(variable, (self._table + ~place).load()) for place, variable in enumerate(sizes)]
        body = sequence([*self._declarations, *told, *self._statements])
        function = tirx.PrimFunc([self._addresses, self.task, self._workspace], body)
        return Phase(function, tasks, tuple(sizes.values()), 4 * self._reserved, self._subroutines)

    def tensor(self, position: int, dtype: str = "float32") -> Pointer:
        return self._argument(2 + position, "uint8" if dtype == "bool" else dtype)

    def reserve(self, floats: Dim) -> Pointer:
        """Memory that the thread has to itself while its task runs."""
        start = self._reserved
        self._reserved += round_up(floats, LINE)
        return Pointer(self._own.buffer, start)

    def at(self, pointer: Pointer) -> Pointer:
        """Computes an address here, once."""
        return replace(pointer, offset=self.let(pointer.offset))

    def store(self, pointer: Pointer, value: Expr, stride: Dim = 1) -> None:
        self.emit(tirx.BufferStore(pointer.buffer, value, pointer.indices(lanes_of(value), stride)))

    def prefetch(self, pointer: Pointer, level: int) -> None:
        address = tirx.address_of(pointer.load())
        self.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 4 - level, 1)))

    def part(self, number: Expr, parts: Dim, total: Dim) -> tuple[Expr, Expr]:
        """The length and start of one of `parts` nearly equal parts of `range(total)`."""
        if total % parts == 0:
            return total // parts, self.let(number * (total // parts))
        start = self.let(divide(number * total, parts)[0])
        return self.let(divide((number + 1) * total, parts)[0] - start), start

    def share(self, tasks: Dim, total: Dim) -> Iterator[Expr]:
        """Loops over this task's part of `range(total)`."""
        return self.loop(*self.part(self.task, tasks, total))

    def vectors(self, count: Dim, lanes: int, together: int = 1) -> Iterator[tuple[Expr, int]]:
        """Loops over `range(count)` in whole vectors, then a shorter one. Gives each one's start and length.

        Vectors that are taken `together` count as one long one, and LLVM interleaves their instructions.
        """
        if is_open(count):
            done: Dim = 0
            for size in dict.fromkeys((together * lanes, lanes, min(4, lanes), 1)):
                for vector in self.loop((count - done) // size):
                    yield vector * size + done, size
                if (done := count - count % size) == count:
                    break
            return
        for vector in self.loop(count // (together * lanes)):
            yield vector * (together * lanes), together * lanes
        if whole := count // lanes % together * lanes:
            yield count - count % lanes - whole, whole
        if rest := count % lanes:
            yield count - rest, rest

    def lengths(self, block: Expr, size: int, total: Dim) -> Iterator[Dim]:
        """Branches on whether a block is the shorter last one of `total`, so that its length is known."""
        whole, rest = divmod(total, size)
        if not (whole and rest):
            yield rest or size
            return
        for _ in self.when(self.below(block, whole)):
            yield size
        for _ in self.when(self.below(whole - 1, block)):
            yield rest

    def transposed(self, square: Sequence[Expr]) -> Sequence[Expr]:
        """Each round interleaves the upper half of the vectors with the lower."""
        lanes, half = len(square), len(square) // 2
        orders = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(square[:half], square[half:], strict=True)
            square = [self.held(tirx.Shuffle(list(pair), order)) for pair in pairs for order in orders]
        return square

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Writes a subroutine, and a call to it. It is compiled alone, since LLVM would otherwise inline it and give
        its registers to the constants of the code around it."""
        with self._nested() as body:
            yield
        used = list(tirx.analysis.undefined_vars(sequence(body), []))
        addresses = {name: tirx.Var("address", name.data.ty) for name in used if tirx.is_buffer_var(name)}
        declarations = [tirx.DeclBuffer(buffer, data=address) for buffer, address in addresses.items()]
        function = tirx.PrimFunc([addresses.get(name, name) for name in used], sequence([*declarations, *body]))
        symbol = f"subroutine_{tvm_ffi.structural_hash(function):x}"
        self._subroutines[symbol] = function
        arguments = [name.data if name in addresses else name for name in used]
        self.emit(tirx.Evaluate(tirx.call_extern("void", symbol, *arguments)))

    def _argument(self, position: int, dtype: str) -> Pointer:
        return self._declare(dtype, tirx.reinterpret(PointerType(PrimType(dtype)), (self._table + position).load()))

    def _declare(self, dtype: str, address: Expr) -> Pointer:
        buffer = tirx.decl_buffer(_UNBOUNDED, dtype, "memory", layout=None)
        self._declarations.append(tirx.DeclBuffer(buffer, data=address))
        return Pointer(buffer)


def integer(value: Expr) -> Expr:
    return as_integer(value, Code.INDEX)


def choose(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return tirx.Select(condition, integer(chosen), integer(otherwise))
