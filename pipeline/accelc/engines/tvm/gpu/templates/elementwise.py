"""Kernels that look at each element once."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import prod

from tvm import tirx

from ...ops import ACCESS_EFFORT, Count, Guard, Map, Put, Take
from ...search import Schedule
from ...shapes import Dims, ceil_div
from ...sizes import Dim, bounds
from ...tir import Expr, offset_of, unravel, within
from .. import VECTOR, Gpu
from ..code import Code, GpuTemplate, Phase, choose, integer, power_of_two
from ..epilogue import Output
from ..routines import Tensor

_THREADS = 128
_BAND = 8
"""The floats in the smallest piece that a GPU fetches from memory."""
_GUARDED_BY_A_GROUP = 8192


def lanes_for(columns: Dim) -> int:
    return 1 if columns % VECTOR else VECTOR


def kernel_over(gpu: Gpu, grid: Dims) -> Code:
    """With a thread for each point of a grid, which `points` then gives."""
    threads = min(_THREADS, gpu.threads, max(gpu.wave, power_of_two(min(_THREADS, bounds(prod(grid))[1]))))
    return Code(gpu, ceil_div(prod(grid), threads), threads)


def points(code: Code, grid: Dims) -> Iterator[list[Expr]]:
    index = code.let(code.group * code.threads + code.thread)
    for _ in code.when(prod(grid) % code.threads == 0 or code.below(index, prod(grid))):
        yield list(map(code.let, unravel(index, grid)))


class MapTemplate(GpuTemplate[Map]):
    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        """Where a tensor is contiguous down the rows, neighbouring threads take a band of them."""
        epilogue, strides = self.op.epilogue, self.op.source.strides
        *outer, height, width = (1, *epilogue.shape)
        walks = (tensor.strides for tensor in (self.op.source, *epilogue.tensors))
        band = _BAND if any(walk[-2:-1] == (1,) and walk[-1] not in (-1, 0, 1) for walk in walks) else 1
        lanes = lanes_for(width)
        grid = (prod(outer), ceil_div(height, band), width // lanes, band)
        code = kernel_over(self.gpu, grid)
        for matrix, down, across, below in points(code, grid):
            for _ in code.when(height % band == 0 or code.below(down * band + below, height)):
                row, column = code.let(matrix * height + down * band + below), code.let(across * lanes)
                at = offset_of(row, epilogue.shape[:-1], strides[:-1]) + column * strides[-1]
                values = code.load(tensors[epilogue.arity], code.let(at), lanes, strides)
                Output(epilogue, tensors).row(code, row).finish(values, column)
        return [code.phase()]


class TakeTemplate(GpuTemplate[Take]):
    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        op, (source, indices, *weights) = self.op, tensors[self.op.epilogue.arity :]
        outer, width = op.epilogue.shape[:-1], op.epilogue.shape[-1]
        lanes = 1 if op.indices.strides[-1] else lanes_for(width)
        grid = (prod(outer), width // lanes)
        code = kernel_over(self.gpu, grid)
        for row, across in points(code, grid):
            column = code.let(across * lanes)
            start, entry = (
                code.let(offset_of(row, outer, walk.strides[:-1]) + column * walk.strides[-1])
                for walk in (op.source, op.indices)
            )
            taps = []
            for tap in range(op.taps):
                (index,) = code.load(indices, entry + tap)
                values = code.load(source, start + index * op.stride, lanes, (op.stride, *op.source.strides))
                factor = code.load(weights[0], entry + tap)[0] if weights else None
                taps.append([value if factor is None else value * factor for value in values])
            results = [reduce(operator.add, terms) for terms in zip(*taps, strict=True)]
            Output(op.epilogue, tensors).row(code, row).finish(results, column)
        return [code.phase()]


class PutTemplate(GpuTemplate[Put]):
    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        (target, indices, source), (rows, *inner), strides = tensors, self.op.shape, self.op.strides
        lanes, width = lanes_for(inner[-1]), prod(inner)
        code = kernel_over(self.gpu, grid := (rows, width // lanes))
        for row, across in points(code, grid):
            at = code.let(row * strides[0] + offset_of(across * lanes, tuple(inner), strides[1:]))
            code.store(
                target, code.load(indices, row)[0] * width + across * lanes, code.load(source, at, lanes, strides)
            )
        return [code.phase()]


class CountTemplate(GpuTemplate[Count]):
    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        code = kernel_over(self.gpu, (self.op.count,))
        for (position,) in points(code, (self.op.count,)):
            code.store(tensors[0], position, [position * self.op.step + self.op.start])
        return [code.phase()]


class GuardTemplate(GpuTemplate[Guard]):
    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        """Each group reports for its own indices. If there are several, one more reports for them all."""
        op, (safe, stray, given) = self.op, tensors
        groups = ceil_div(op.count, _GUARDED_BY_A_GROUP)
        strays = Tensor.scratch(0, groups, "int32") if groups != 1 else stray

        def check(code: Code, position: Expr) -> Expr:
            (index,) = code.load(given, position * op.stride)
            wrapped = code.let(choose(index < 0, index + op.size, index))
            code.store(safe, position * op.stride, [choose(within(wrapped, op.size), wrapped, 0)])
            return choose(within(wrapped, op.size), 0, index)

        phases = [self._report(check, op.count, groups, strays)]
        if groups != 1:
            phases.append(self._report(lambda code, group: code.load(strays, group)[0], groups, 1, stray))
        return phases

    def _report(self, stray_at: Callable[[Code, Expr], Expr], count: Dim, groups: Dim, strays: Tensor) -> Phase:
        code = Code(self.gpu, groups, min(self.gpu.threads, 256, power_of_two(min(256, bounds(count)[1]))))
        found = code.variable(integer(0))
        for step in code.loop(ceil_div(count, groups * code.threads)):
            position = code.let((step * groups + code.group) * code.threads + code.thread)
            for _ in code.when(code.below(position, count)):
                code.assign(found, _either(found.load(), stray_at(code, position)))
        any_found = code.across([found.load()], _either, code.threads)
        for _ in code.when(code.thread < 1):
            code.store(strays, code.group, any_found)
        return code.phase(ACCESS_EFFORT * count * ceil_div(self.gpu.units, groups))


def _either(stray: Expr, other: Expr) -> Expr:
    return choose(tirx.EQ(stray, integer(0)), other, stray)
