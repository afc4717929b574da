"""Kernels that come from Relax. Each block of the function becomes one, with a thread for each of its results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, log, prod
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from accelc.runtime.errors import EngineError

from ...ops import ACCESS_EFFORT, Imported
from ...search import Schedule
from ...shapes import Dims, ceil_div
from ...sizes import Dim, is_open, size_of, usual
from ...tir import Expr, is_mask, shape_variables, unravel
from .. import Gpu
from ..code import Code, GpuTemplate, Phase, as_number, integer
from ..routines import Tensor
from ..translation import Translation, type_of
from .elementwise import kernel_over, points

_THREADS_FOR_A_UNIT = 1024
_SHORT_RUN, _LONG_RUN = 128, 2048
"""The most terms that a thread combines, where the device has threads to spare and where it has none."""


class ImportedTemplate(GpuTemplate[Imported]):
    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        root, outputs = _inlined(self.op.function), self.op.outputs
        parameters = list(self.op.function.params)
        homes = dict(zip(parameters[-outputs:] + parameters[:-outputs], tensors, strict=True))
        kernels = _Kernels(self.gpu, homes, sizes := dict(self.op.sizes), shape_variables(parameters))
        for buffer in root.alloc_buffers:
            homes[buffer] = kernels.scratch(prod(size_of(extent, sizes) for extent in buffer.shape), buffer)
        return [phase for statement in _statements(root.body) for phase in kernels.of(_Block.of(statement))]


def _inlined(function: Any) -> Any:
    """Its root block, once every elementwise result between two blocks is computed where it is read."""
    schedule = s_tir.Schedule(tvm.IRModule({"main": function}), error_render_level="none")
    for block in schedule.get_child_blocks(schedule.get_sblock(function.body.block.name_hint)):
        with suppress(s_tir.ScheduleError):  # reductions and outputs stay
            schedule.compute_inline(block)
    return schedule.mod["main"].body.block


def _statements(body: Any) -> list[Any]:
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def _nodes(tree: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(tree, (kind, found.append))
    return found


@dataclass(frozen=True)
class _Block:
    """Computes each element of some buffers on its own, as a formula or as a reduction."""

    kept: Sequence[Any]
    reduced: Sequence[Any]
    stores: Sequence[Any]
    formulas: Sequence[Expr]
    """For each store. In a reduction they read the totals so far from the buffers."""
    initial: Sequence[Expr]

    @classmethod
    def of(cls, statement: Any) -> "_Block":
        while isinstance(statement, tirx.For):
            statement = statement.body
        block = statement.block if isinstance(statement, s_tir.SBlockRealize) else None
        steps = _statements(block.body) if block else []
        if not block or not block.writes or not all(isinstance(step, tirx.Bind | tirx.BufferStore) for step in steps):
            raise EngineError("TVM has only a processor's code for it")
        bound = {step.var: step.value for step in steps if isinstance(step, tirx.Bind)}
        stores = [step for step in steps if isinstance(step, tirx.BufferStore)]
        return cls(
            [axis for axis in block.iter_vars if axis.iter_type != tirx.IterVar.CommReduce],
            [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce],
            stores,
            [bound.get(store.value, store.value) for store in stores],
            [store.value for store in _statements(block.init)] if block.init else [],
        )

    def totals(self, tree: Any) -> dict[Expr, int]:
        """Where it reads a total, with that total's number."""
        numbers = {store.buffer: number for number, store in enumerate(self.stores)}
        return {load: numbers[load.source] for load in _nodes(tree, ir.TensorLoad) if load.source in numbers}

    def terms(self, node: Expr) -> Iterator[Expr]:
        """The parts of a formula that it combines with the totals."""
        if not self.totals(node):
            yield node
        elif not isinstance(node, ir.TensorLoad):
            fields = ("a", "b", "condition", "true_value", "false_value")
            for part in (getattr(node, field) for field in fields if hasattr(node, field)):
                yield from self.terms(part)

    def terms_by_total(self) -> dict[Expr, int]:
        """Where a reduction has two totals, as ArgMax does, their types tell which takes a term."""
        numbers = {type_of(formula).kind: number for number, formula in enumerate(self.formulas)}
        if len(numbers) < len(self.formulas):
            raise EngineError("it reduces to several totals of one type")
        return {term: numbers[type_of(term).kind] for formula in self.formulas for term in self.terms(formula)}

    def reduces_rows(self) -> bool:
        """Whether neighbours in memory are terms of one result."""
        columns = [load.indices[-1] for load in _nodes(list(self.formulas), ir.TensorLoad) if load.indices]
        return not {axis.var for axis in self.reduced}.isdisjoint(_nodes(columns, ir.Var))


class _Kernels:
    def __init__(
        self, gpu: Gpu, homes: Mapping[Any, Tensor], sizes: Mapping[str, Dim], variables: Sequence[Any]
    ) -> None:
        self._gpu, self._homes, self._sizes, self._variables, self._scratches = gpu, homes, sizes, variables, 0

    def _shape(self, axes: Sequence[Any]) -> Dims:
        return tuple(size_of(axis.dom.extent, self._sizes) for axis in axes)

    def scratch(self, size: Dim, buffer: Any) -> Tensor:
        self._scratches += 1
        return Tensor.unrounded(self._scratches - 1, size, str(buffer.dtype))

    def of(self, block: _Block) -> Iterator[Phase]:
        """A long reduction takes several kernels, each of which leaves partial totals as the terms of the next."""
        results, terms = prod(self._shape(block.kept)), prod(self._shape(block.reduced))
        longest = _SHORT_RUN if usual(results) < _THREADS_FOR_A_UNIT * self._gpu.units else _LONG_RUN
        sources: list[Tensor] = []
        for left in range(0 if is_open(terms) else ceil(log(terms, longest)), 1, -1):
            parts = ceil_div(terms, ceil(terms ** (1 / left)))
            targets = [self.scratch(results * parts, store.buffer) for store in block.stores]
            yield self._kernel(block, terms, parts, sources, targets)
            terms, sources = parts, targets
        yield self._kernel(block, terms, 1, sources, [])

    def _kernel(
        self, block: _Block, terms: Dim, parts: int, sources: Sequence[Tensor], targets: Sequence[Tensor]
    ) -> Phase:
        """Without `sources` it starts from the block's own terms, and without `targets` it stores the results."""
        results, by_rows = prod(self._shape(block.kept)), not sources and block.reduces_rows()
        grid = (results, parts) if by_rows else (parts, results)
        code = kernel_over(self._gpu, grid)
        translation = Translation(code, self._homes, self._sizes)
        translation.known |= {variable: integer(self._sizes[variable.name]) for variable in self._variables}
        for point in points(code, grid):
            result, part = point if by_rows else point[::-1]
            translation.place(block.kept, unravel(result, self._shape(block.kept)))
            totals = [code.variable(translation.initial(value)) for value in block.initial]
            for step in code.loop(ceil_div(terms, parts)):
                term = code.let(step * parts + part)
                for _ in code.when(terms % parts == 0 or code.below(term, terms)):
                    if sources:
                        partial = [code.load(source, term * results + result)[0] for source in sources]
                        translation.known |= {node: partial[n] for node, n in block.terms_by_total().items()}
                    else:
                        translation.place(block.reduced, unravel(term, self._shape(block.reduced)))
                    _combine(code, translation, block, totals)
            values = [total.load() for total in totals] or list(map(translation.value, block.formulas))
            for number, (store, value) in enumerate(zip(block.stores, values, strict=True)):
                if targets:
                    code.store(targets[number], part * results + result, [value])
                else:
                    code.store(self._homes[store.buffer], translation.offset(store.buffer, store.indices), [value])
        accesses = len(_nodes(list(block.formulas), (ir.TensorLoad, ir.Call))) + 1
        return code.phase(ACCESS_EFFORT * accesses * results * terms)


def _combine(code: Code, translation: Translation, block: _Block, totals: Sequence[Any]) -> None:
    if not totals:
        return
    for load, number in block.totals(list(block.formulas)).items():
        translation.known[load] = totals[number].load() > 0 if is_mask(load) else totals[number].load()
    values = [code.held(as_number(translation.value(formula))) for formula in block.formulas]
    for total, value in zip(totals, values, strict=True):
        code.assign(total, value)
