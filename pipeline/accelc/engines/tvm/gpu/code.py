"""What a template for GPUs is, and the means by which it writes a kernel: groups, threads and their memories.

A thread computes on single numbers: floats in fp32, and integers in 32 bits. Only memory is read in vectors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Generic, TypeVar

import numpy as np
from tvm import ir, tirx

from accelc.runtime.launchers.base import MOST_GROUPS

from ..functions import Combine, Maths
from ..ops import ACCESS_EFFORT, Op
from ..search import Schedule, Template
from ..shapes import Dims
from ..sizes import Dim, Size, is_open
from ..tir import Expr, Variable, as_integer, bits_of, divide, is_mask, lanes_of, like, sequence, sizes_in, splat, typed
from . import VECTOR, Gpu
from .routines import TOLD, Tensor

OpType = TypeVar("OpType", bound=Op)

_UNBOUNDED = (1 << 30,)
_RADIX = 16
"""The threads whose values are combined between two barriers."""
MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000
"""Bits of a float."""


@dataclass(frozen=True)
class Phase:
    """One kernel of an operator: a TIR function of some tensors, and of the index of its first group."""

    function: Any
    groups: Dim
    threads: int
    bindings: tuple[tuple[Tensor, str], ...]
    """Each tensor with the type of its elements. One that is read in two ways comes twice."""
    shared_bytes: int
    effort: Dim
    sizes: tuple[Size, ...]
    """Those that it reads from the tensor `TOLD`."""
    confined: bool = False
    """To one compute unit, on a GPU that pairs them."""


@dataclass(frozen=True)
class GpuTemplate(Template, Generic[OpType], ABC):
    op: OpType
    gpu: Gpu

    @abstractmethod
    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        """They run one after another. Any schedule must do for any tensors, however they are typed and aligned."""


@dataclass(frozen=True)
class Shared:
    """Memory that a group's threads have in common."""

    code: "Code"
    buffer: Any
    lanes: int

    def load(self, index: Expr) -> list[Expr]:
        return self.code.parts(tirx.BufferLoad(self.buffer, [integer(index)]), self.lanes)

    def store(self, index: Expr, values: Sequence[Expr]) -> None:
        self.code.emit(tirx.BufferStore(self.buffer, vector(values), [integer(index)]))


class Code(Maths):
    """One kernel, in the making. Every thread of a group must reach each of its barriers."""

    INDEX = "int32"

    def __init__(self, gpu: Gpu, groups: Dim, threads: int) -> None:
        super().__init__()
        self.gpu, self.groups, self.threads = gpu, groups, threads
        self.thread, self._block, self._first = (tirx.Var(name, "int32") for name in ("lane", "block", "first"))
        self._bindings: dict[tuple[Tensor, str], tuple[Any, Any]] = {}
        self._declarations: list[Any] = []
        self._shared_bytes = 0
        self.group = self.let(self._block + self._first)

    def phase(self, effort: Dim | None = None) -> Phase:
        """Without an effort, each thread is taken to pass a vector or two through memory."""
        sizes, groups = sizes_in(sequence(self._statements)), MOST_GROUPS if is_open(self.groups) else self.groups
        told = [tirx.Bind(variable, self.fetch(TOLD, place, 1)) for place, variable in enumerate(sizes)]
        body = sequence([*self._declarations, *told, *self._statements])
        for tag, index, count in (("threadIdx.x", self.thread, self.threads), ("blockIdx.x", self._block, groups)):
            body = tirx.AttrStmt(tirx.IterVar(ir.Range(0, count), index, 1, tag), "thread_extent", count, body)
        function = tirx.PrimFunc([*(address for address, _ in self._bindings.values()), self._first], body)
        effort = effort or 2 * VECTOR * ACCESS_EFFORT * self.groups * self.threads
        return Phase(
            function,
            self.groups,
            self.threads,
            tuple(self._bindings),
            self._shared_bytes,
            effort,
            tuple(sizes.values()),
        )

    def let(self, value: Expr) -> Expr:
        """Choices come in long chains here."""
        return super().let(self.held(value) if isinstance(value, tirx.Select) else value)

    def rolled(self, count: int) -> Iterator[Expr]:
        """A loop whose count compilers cannot tell. Were it unrolled, each turn's addresses would hold registers."""
        return self.loop(count if count <= 1 else self.let(tirx.min(self._first, 0) + count))

    def load(self, tensor: Tensor, at: Expr, lanes: int = 1, strides: Dims = (1,)) -> list[Expr]:
        """Neighbours along the last of `strides`. `at` is a sum of their multiples, the last by a multiple of `lanes`.

        Floats come in fp32, and booleans as a mask.
        """
        if lanes > 1 and not _are_a_vector(tensor, lanes, strides):
            if strides[-1] == 0:
                return self.load(tensor, at) * lanes
            return [value for lane in range(lanes) for value in self.load(tensor, at + lane * strides[-1])]
        values = self.widened(self.fetch(tensor, at, lanes))
        return [tirx.NE(each, integer(0)) for each in values] if tensor.dtype == "bool" else values

    def fetch(self, tensor: Tensor, at: Expr, lanes: int) -> Expr:
        """One aligned vector, as it is stored. A thread does not wait for it until it is `widened`."""
        index = in_vectors(at + tensor.offset, lanes)
        if not self._lacks_type(tensor):
            return tirx.reinterpret(typed(tensor.stored, lanes), tirx.BufferLoad(self._buffer(tensor, lanes), [index]))
        address = self.binding(tensor, "float16")[0]
        return tirx.call_extern(typed("float32", lanes), "vload_half" + "4" * (lanes > 1), index, address)

    def widened(self, fetched: Expr) -> list[Expr]:
        lanes = lanes_of(fetched)
        return self.parts(fetched.astype(typed("float32", lanes)) if "float" in str(fetched.ty) else fetched, lanes)

    def load_if(
        self, condition: Expr, tensor: Tensor, at: Expr, lanes: int = 1, strides: Dims = (1,), otherwise: float = 0.0
    ) -> list[Expr]:
        """Of floats. Touches no memory where the condition fails."""
        held = [self.variable(splat(otherwise)) for _ in range(lanes)]
        for _ in self.when(condition):
            for variable, value in zip(held, self.load(tensor, at, lanes, strides), strict=True):
                self.assign(variable, value)
        return [variable.load() for variable in held]

    def store(self, tensor: Tensor, at: Expr, values: Sequence[Expr], strides: Dims = (1,)) -> None:
        if (lanes := len(values)) > 1 and not _are_a_vector(tensor, lanes, strides):
            for lane, value in enumerate(values):
                self.store(tensor, at + lane * strides[-1], [value])
            return
        index = in_vectors(at + tensor.offset, lanes)
        value = vector([as_number(integer(each)) for each in values])
        if self._lacks_type(tensor):
            self.call("vstore_half" + "4" * (lanes > 1), value, index, self.binding(tensor, "float16")[0])
        else:
            buffer, stored = self._buffer(tensor, lanes), value.astype(typed(tensor.stored, lanes))
            self.emit(tirx.BufferStore(buffer, tirx.reinterpret(buffer.dtype, stored), [index]))

    def binding(self, tensor: Tensor, dtype: str) -> tuple[Any, Any]:
        """The argument through which a tensor is seen as elements of this type, and a buffer at that address."""
        if (tensor, dtype) not in self._bindings:
            name = f"tensor{len(self._bindings)}"
            address = tirx.Var(name, ir.PointerType(ir.PrimType(dtype), "global"))
            buffer = tirx.decl_buffer(_UNBOUNDED, dtype, name, layout=None)
            self._declarations.append(tirx.DeclBuffer(buffer, data=address))
            self._bindings[tensor, dtype] = address, buffer
        return self._bindings[tensor, dtype]

    def shared(self, count: int, lanes: int = 1, dtype: str = "float32") -> Shared:
        buffer = tirx.decl_buffer((count,), typed(dtype, lanes), "near", scope="shared", layout=None)
        self._declarations.append(tirx.AllocBuffer(buffer))
        self._shared_bytes += count * lanes * np.dtype(dtype).itemsize
        return Shared(self, buffer, lanes)

    def barrier(self) -> None:
        if self.gpu.dialect == "amdgpu":  # TVM's own does not wait for the wave's stores to shared memory
            self.call("workgroup_barrier")
        else:
            self.emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    def settle(self, sums: Iterable[Variable]) -> None:
        """Has them computed by now. LLVM would put that off until their use, past barriers, and spill their terms."""
        for variable in sums if self.gpu.dialect == "amdgpu" else ():
            self.assign(variable, tirx.call_extern("float32", "settled", variable.load()))

    def call(self, name: str, *arguments: Expr) -> None:
        self.emit(tirx.Evaluate(tirx.call_extern("void", name, *arguments)))

    def parts(self, value: Expr, lanes: int) -> list[Expr]:
        """TVM's generator for WGSL takes every integer that is bound to a name for an index, and so for no vector."""
        whole = self.variable(value).load() if str(value.ty.dtype).startswith("int32x") else self.let(value)
        return [tirx.Shuffle([whole], [lane]) for lane in range(lanes)] if lanes > 1 else [whole]

    def across(self, values: Sequence[Expr], combine: Combine, team: int, apart: int = 1) -> list[Expr]:
        """Combines each value among teams of threads that are `apart`, and gives all of them the result. Not in loops.

        Both numbers are powers of two.
        """
        while team > 1:
            radix = min(team, _RADIX)
            board = self.shared(self.threads, len(values), str(values[0].ty.dtype))
            board.store(self.thread, values)
            self.barrier()
            first = self.let(self.thread & ~((radix - 1) * apart))
            posted = zip(*(board.load(first + member * apart) for member in range(radix)), strict=True)
            values = [reduce(lambda total, value: self.let(combine(total, value)), each) for each in posted]
            team, apart = team // radix, apart * radix
        return list(values)

    def clip(self, x: Expr, low: float, high: float) -> Expr:
        """A GPU's `min` and `max` drop NaN."""
        x = self.let(x)
        x = x if low == -math.inf else self.let(tirx.Select(x < like(x, low), like(x, low), x))
        return x if high == math.inf else tirx.Select(x > like(x, high), like(x, high), x)

    def larger(self, first: Expr, second: Expr) -> Expr:
        first, second = self.let(first), self.let(second)
        return tirx.Select(tirx.Or(first > second, self.is_nan(first)), first, second)

    def smaller(self, first: Expr, second: Expr) -> Expr:
        first, second = self.let(first), self.let(second)
        return tirx.Select(tirx.Or(first < second, self.is_nan(first)), first, second)

    def is_nan(self, x: Expr) -> Expr:
        """By its bits, since a shader's compiler may take every number to equal itself."""
        return bits_of(x) & MAGNITUDE > INFINITY

    def exp(self, x: Expr) -> Expr:
        return tirx.exp(x)

    def log(self, x: Expr) -> Expr:
        return tirx.log(x)

    def quantise(self, x: Expr, zero: Expr | None = None) -> Expr:
        rounded = tirx.nearbyint(x)
        return self.clip(rounded if zero is None else rounded + zero, 0, 255).astype("int32")

    def _buffer(self, tensor: Tensor, lanes: int) -> Any:
        """TVM tells LLVM that a vector is aligned only as its elements are, so fp16 goes as words to stay whole."""
        in_words = self.gpu.dialect == "amdgpu" and tensor.dtype == "float16" and lanes > 1
        return self.binding(tensor, typed("uint32", lanes // 2) if in_words else typed(tensor.stored, lanes))[1]

    def _lacks_type(self, tensor: Tensor) -> bool:
        """Every OpenCL device has functions that load and store fp16, but not every one has the type."""
        return tensor.dtype == "float16" and self.gpu.dialect == "opencl"


def _are_a_vector(tensor: Tensor, lanes: int, strides: Dims) -> bool:
    return lanes == VECTOR and strides[-1] == 1 and tensor.is_aligned(*strides[:-1])


def in_vectors(at: Expr, lanes: int) -> Expr:
    """Divides what it can term by term. After a shift of the whole sum, compilers work out each address anew."""

    def split(term: Expr) -> tuple[Expr, Expr]:
        if isinstance(term, int | tirx.IntImm):
            return divmod(int(term), lanes)
        if isinstance(term, tirx.Add):
            (first, rest), (second, more) = split(term.a), split(term.b)
            return first + second, rest + more
        if isinstance(term, tirx.Mul) and isinstance(term.b, tirx.IntImm) and int(term.b) % lanes == 0:
            return term.a * (int(term.b) // lanes), 0
        return 0, term

    whole, rest = split(at)
    return integer(divide(rest, lanes)[0] + whole)


def integer(value: Expr) -> Expr:
    return as_integer(value, Code.INDEX)


def choose(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return tirx.Select(condition, integer(chosen), integer(otherwise))


def as_number(value: Expr) -> Expr:
    return choose(value, 1, 0) if is_mask(value) else value


def vector(values: Sequence[Expr]) -> Expr:
    return tirx.Shuffle(list(values), list(range(len(values)))) if len(values) > 1 else values[0]


def power_of_two(least: float) -> int:
    """The smallest that is no less."""
    return 1 << max(0, math.ceil(least) - 1).bit_length()
