"""Kernels that look at each element once."""

from dataclasses import dataclass
from math import prod

from tvm import tirx

from accelc.engines.tvm.cpu import Cpu
from accelc.engines.tvm.views import Dims

from .base import Kernel, Routine, Schedule, ceil_div, tasks_for
from .code import Code, choose, divide, integer, offset_of, within
from .epilogue import Epilogue

_BLOCK = 1024
"""Long rows are split into blocks of this many columns, so that even a single row makes several tasks."""


@dataclass(frozen=True)
class Map(Kernel):
    """Passes a tensor through an epilogue. Without operations that is a copy, of any type, into another layout."""

    strides: Dims
    dtype: str
    epilogue: Epilogue

    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine:
        shape = self.epilogue.shape
        blocks = ceil_div(shape[-1], _BLOCK)
        units = prod(shape[:-1]) * blocks
        tasks = tasks_for(prod(shape), units, cpu)
        code = Code()
        source = code.tensor(self.epilogue.arity, self.dtype)
        for unit in code.share(tasks, units):
            row, block = divide(unit, blocks)
            start = code.at(source + offset_of(row, shape[:-1], self.strides[:-1]))
            finish = self.epilogue.row(code, row)
            for length in code.lengths(block, _BLOCK, shape[-1]):
                for place, lanes in code.vectors(length, cpu.lanes):
                    column = code.let(block * _BLOCK + place)
                    finish((start + column * self.strides[-1]).load(lanes, self.strides[-1]), column)
        return Routine([code.phase(tasks)])


@dataclass(frozen=True)
class Guard(Kernel):
    """Makes indices safe to use: negative ones count from the end, and those out of range become 0.

    Its tensors are the safe indices, the last index out of range (or 0, which never is), and the given indices.
    """

    count: int
    stride: int
    size: int
    dtype: str

    def routine(self, schedule: Schedule, cpu: Cpu) -> Routine:
        code = Code()
        safe, stray, given = code.tensor(0, self.dtype), code.tensor(1, "int64"), code.tensor(2, self.dtype)
        code.store(stray, integer(0))
        for position in code.loop(self.count):
            index = code.let((given + position * self.stride).load().astype("int64"))
            wrapped = code.let(choose(index < 0, index + self.size, index))
            valid = code.let(within(wrapped, self.size))
            code.store(safe + position * self.stride, choose(valid, wrapped, 0).astype(self.dtype))
            for _ in code.when(tirx.Not(valid)):
                code.store(stray, index)
        return Routine([code.phase(1)])
