"""Attention with a running softmax: when a block of keys raises a row's maximum, what was summed so far shrinks.

Steps of keys and of values take turns in one piece of shared memory. While one is multiplied, the next is on its way
into registers.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from math import inf, prod

import numpy as np
from tvm import tirx

from ...functions import Combine
from ...ops import ACCESS_EFFORT, Attention, Factor
from ...search import Schedule
from ...shapes import Axes, ceil_div, divisors, round_up
from ...sizes import Dim, axes_in, bounds, is_open, usual
from ...tir import Expr, Variable, divide, least, splat, unravel
from .. import VECTOR, Gpu
from ..blocking import Blocking, Heads, best_blockings, plain_blocking
from ..code import Code, GpuTemplate, Phase, choose
from ..epilogue import Output, OutputRow
from ..factors import Matrices, Panel, Quad, multiply_quad
from ..routines import Tensor
from .elementwise import kernel_over, lanes_for, points
from .few_rows import by_rows

_LOWEST = float(np.finfo(np.float32).min)
"""A maximum starts from this, and not from -inf, which would make NaN of a row whose first keys are masked."""
_COARSE_HALVES, _THEIR_SPACING = -32768.0, 32.0
_UNROLLED = 256
"""The multiply-adds that a loop's body should have."""

_FEW_KEYS, _LONG_CACHE = 128, 1024
"""Too few to share out among groups, and the length for which a cache is shared out best."""

_Tile = Sequence[Sequence[Variable]]


class AttentionTemplate(GpuTemplate[Attention]):
    """A schedule is a `Blocking`."""

    @property
    def heads(self) -> Heads:
        """For the cost model."""
        return usual(self._open_heads)

    @property
    def _open_heads(self) -> Heads:
        op = self.op
        are_turned = _matrices(Tensor(0), op.values, op.columns).lies_by_depth
        return Heads(op.batch.size, op.rows.size, op.length, op.depth.size, op.columns, are_turned)

    def default(self) -> Schedule:
        return best_blockings(self.heads, self.gpu)[0].schedule

    def plain(self) -> Schedule:
        return plain_blocking(self.heads).schedule

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        others = best_blockings(self.heads, self.gpu)
        near = (each for each in Blocking(**best).neighbours() if each.fits(self.heads, self.gpu))
        return (blocking.schedule for blocking in (*others[:4], *near, *others[4:10]))

    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        heads, blocking = self._open_heads, Blocking(**schedule)
        if is_open(heads.keys) or self._decodes:  # the splits were for one size
            blocking = replace(blocking, splits=1)
        in_blocks = partial(self._attending, heads, blocking, tensors)
        if not self._decodes:
            return in_blocks()
        fewest = int(bounds(heads.queries)[0])
        return by_rows(
            partial(self._for_one_token, replace(heads, queries=fewest), tensors), in_blocks, heads.queries, fewest
        )

    @property
    def _decodes(self) -> bool:
        """Whether a call can have many keys, and yet the queries of only one token."""
        queries, keys = self.op.rows.size, self.op.length
        return is_open(queries) and set(axes_in(queries)).isdisjoint(axes_in(keys)) and bounds(keys)[1] > _FEW_KEYS

    def _for_one_token(self, heads: Heads, tensors: Sequence[Tensor]) -> list[Phase]:
        """So few queries fill the device only if groups share the keys out. Each split gets some."""
        keys = _LONG_CACHE if is_open(heads.keys) else heads.keys
        blocking = best_blockings(replace(usual(heads), keys=keys), self.gpu)[0]
        blocks = ceil_div(heads.keys, blocking.scoring.width)
        return self._attending(heads, replace(blocking, splits=ceil_div(blocks, blocking.blocks(heads))), tensors)

    def _attending(self, heads: Heads, blocking: Blocking, tensors: Sequence[Tensor]) -> list[Phase]:
        op, output = self.op, Output(self.op.epilogue, tensors)
        group, rows = _Group(op, self.gpu, heads, blocking, tensors), heads.count * heads.queries
        code, tall = group.code, round_up(heads.queries, blocking.scoring.height) + ACCESS_EFFORT
        effort = op.batch.size * tall * op.length * (op.depth.size + op.columns)
        if blocking.splits == 1:
            for row, _, total, sums in group.results():
                group.finish(output.row(code, row), self._normalised(code, sums, total))
            return [code.phase(effort)]
        shape = (blocking.splits * rows, op.columns)
        parts, maxima, totals = (Tensor.scratch(n, size) for n, size in enumerate((prod(shape), shape[0], shape[0])))
        for row, maximum, total, sums in group.results():
            group.finish(Output.into(parts, shape).row(code, row), sums)
            for _ in code.when(group.across < 1):
                code.store(maxima, row, [maximum])
                code.store(totals, row, [total])
        return [code.phase(effort), self._merging(blocking.splits, rows, parts, maxima, totals, output)]

    def _merging(self, splits: Dim, rows: Dim, parts: Tensor, maxima: Tensor, totals: Tensor, output: Output) -> Phase:
        columns, lanes = self.op.columns, lanes_for(self.op.columns)
        grid = rows, columns // lanes
        code = kernel_over(self.gpu, grid)
        for row, across in points(code, grid):
            maximum, total, *sums = (code.variable(splat(start)) for start in (_LOWEST, 0.0, *[0.0] * lanes))
            for split in code.loop(splits):
                code.assign(maximum, tirx.max(maximum.load(), *code.load(maxima, split * rows + row)))
            for split in code.loop(splits):
                at = code.let(split * rows + row)
                share = code.let(code.exp(code.load(maxima, at)[0] - maximum.load()))
                terms = [*code.load(totals, at), *code.load(parts, at * columns + across * lanes, lanes)]
                for variable, term in zip((total, *sums), terms, strict=True):
                    code.assign(variable, term * share + variable.load())
            results = self._normalised(code, [each.load() for each in sums], total.load())
            output.row(code, row).finish(results, across * lanes)
        return code.phase(ACCESS_EFFORT * (splits + 1) * rows * columns)

    def _normalised(self, code: Code, sums: Sequence[Expr], total: Expr) -> list[Expr]:
        """The total is at least 1, or 0 if all of a row is masked, or NaN. In both those cases the softmax is NaN."""
        if not self.op.zeroes_nan:
            scale = code.let(1.0 / total)
            return [each * scale for each in sums]
        scale = code.let(choose(total < 0.5, splat(0.0), 1.0 / total))
        return [choose(code.is_nan(total), splat(0.0), each * scale) for each in sums]


class _Group:
    """A thread's keys are neighbours in fours, and so are the columns of its results."""

    def __init__(self, op: Attention, gpu: Gpu, heads: Heads, blocking: Blocking, tensors: Sequence[Tensor]) -> None:
        self._op, self._heads, self._blocking = op, heads, blocking
        self._scoring, self._weighing, grid = blocking.scoring, blocking.weighing(heads), blocking.grid(heads)
        self.code = code = Code(gpu, prod(grid), self._scoring.threads)
        self._split, self._head, tall = map(code.let, unravel(code.group, grid))
        self._down, self.across = map(code.let, divide(code.thread, blocking.across))
        self._near_queries, self._stage, self._weights = (
            code.shared(n, VECTOR) for n in blocking.shared_vectors(heads)
        )
        lanes = lanes_for(blocking.rows)
        self._board = code.shared(blocking.rows // lanes * code.threads, lanes)

        queries, keys, values = tensors[-3:]
        self._keys, self._values = _matrices(keys, op.keys, op.length), _matrices(values, op.values, op.columns)
        top, depth = code.let(tall * self._scoring.height), round_up(heads.depth, blocking.depth)
        matrices = Matrices(queries, op.batch, op.rows, op.depth)
        self._queries = Panel(code, matrices, self._head, top, self._scoring.height, depth, in_fours=False)
        self._rows = [code.let(top + row) for row in self._queries.indices(self._down, blocking.down, blocking.rows)]
        operands = iter(tensors[op.epilogue.arity :])  # an epilogue's own output is never touched, so any will do
        self._epilogues = [Output(each, [queries, *(next(operands) for _ in each.tensors[1:])]) for each in op.scoring]

    def results(self) -> Iterator[tuple[Expr, Expr, Expr, list[Expr]]]:
        """Each of a thread's rows, counted through all splits, with its maximum, its total weight and its sums."""
        code, heads, blocking, width = self.code, self._heads, self._blocking, self._scoring.width
        share, blocks = blocking.blocks(heads), ceil_div(heads.keys, width)
        first = code.let(self._split * share if blocking.splits != 1 else 0)
        self._queries.fetch(0, overhangs=heads.depth % blocking.depth > 0)
        keys = self._fetch_keys(first * width, 0)
        self._queries.put(self._near_queries, 0)
        keys.put(self._stage, 0)
        maxima, totals = ([code.variable(splat(start)) for _ in self._rows] for start in (_LOWEST, 0.0))
        sums = self._zeros(self._weighing.columns)
        for block in code.loop(code.let(least(blocks - first, share)) if blocks % share else share, first):
            edge = code.let(block * width)
            scores, values = self._scores(edge)
            self._soften(scores, maxima, totals, sums)
            values.put(self._stage, 0)
            self._weigh(edge, values, sums, code.let(least(block + 1, blocks - 1) * width) if share != 1 else None)
        all_totals = self._along_rows([total.load() for total in totals], operator.add)
        for row, maximum, total, line in zip(self._rows, maxima, all_totals, sums, strict=True):
            for _ in code.when(heads.queries % self._scoring.height == 0 or code.below(row, heads.queries)):
                number = code.let((self._split * heads.count + self._head) * heads.queries + row)
                yield number, maximum.load(), total, [each.load() for each in line]

    def finish(self, row: OutputRow, results: Sequence[Expr]) -> None:
        for at in range(0, len(results), VECTOR):
            row.finish(results[at : at + VECTOR], self.code.let(self._column(at)), self._weighing.width)

    def _scores(self, edge: Expr) -> tuple[list[list[Expr]], Panel]:
        """For the keys from `edge` on, whose first step is staged. Their first values are fetched meanwhile."""
        code, blocking, steps = self.code, self._blocking, ceil_div(self._heads.depth, self._blocking.depth)
        products, keys = self._zeros(blocking.columns), self._key_panel(edge)

        def multiply(step: Expr) -> None:
            def queries(quad: Expr) -> Quad:
                return self._queries.read(self._near_queries, 0, quad, self._down, blocking.down, blocking.rows)

            self._multiply(queries, keys, step, blocking.depth, products)

        for step in code.rolled(steps - 1):
            code.barrier()
            following = self._fetch_keys(edge, step + 1)
            multiply(step)
            code.barrier()
            following.put(self._stage, 0)
        code.barrier()
        values = self._fetch_values(edge)
        multiply(steps - 1)
        return [self._applied(row, edge, line) for row, line in zip(self._rows, products, strict=True)], values

    def _applied(self, row: Expr, edge: Expr, products: Sequence[Variable]) -> list[Expr]:
        """Through the scores' epilogues. Rows and keys past the end read the last one's operands."""
        code, heads, lanes = self.code, self._heads, lanes_for(self._heads.keys)
        number = self._head * heads.queries + least(row, heads.queries - 1)
        rows, is_whole = [output.row(code, number) for output in self._epilogues], heads.keys % self._scoring.width == 0
        results = []
        for at in range(0, len(products), lanes):
            key, scores = code.let(edge + self._column(at)), [each.load() for each in products[at : at + lanes]]
            for each in rows:
                applied = each.applied(scores, key if is_whole else code.let(least(key, heads.keys - lanes)))
                scores = [_as_stored(code, stored[0], each.output) for stored in applied]
            results += [
                code.let(choose(is_whole or code.below(key, heads.keys), score, splat(-inf))) for score in scores
            ]
        return results

    def _soften(
        self, scores: Sequence[Sequence[Expr]], maxima: Sequence[Variable], totals: Sequence[Variable], sums: _Tile
    ) -> None:
        """Posts the scores' weights. Threads keep their own parts of the totals until the end."""
        code = self.code
        own = [reduce(tirx.max, line, maximum.load()) for line, maximum in zip(scores, maxima, strict=True)]
        for row, largest in enumerate(self._along_rows(own, tirx.max)):
            shrinking = code.let(code.exp(maxima[row].load() - largest))
            weights = [code.let(code.exp(score - largest)) for score in scores[row]]
            code.assign(maxima[row], largest)
            code.assign(totals[row], totals[row].load() * shrinking + reduce(operator.add, weights))
            for variable in sums[row]:
                code.assign(variable, variable.load() * shrinking)
            for at in range(0, len(weights), VECTOR):
                quad = self.across + at // VECTOR * self._blocking.across
                self._weights.store(self._weights_at(row, quad), weights[at : at + VECTOR])

    def _weigh(self, edge: Expr, values: Panel, sums: _Tile, next_edge: Expr | None) -> None:
        """Adds up the values from `edge` on, whose first step is staged, and stages that of the next keys."""
        code, span, steps = self.code, self._blocking.span, self._scoring.width // self._blocking.span

        def weights(quad: Expr) -> Quad:
            vectors = [self._weights.load(self._weights_at(row, quad)) for row in range(len(sums))]
            return lambda term: [vector[term] for vector in vectors]

        for step in code.rolled(steps - 1):
            code.barrier()
            following = self._fetch_values(edge + (step + 1) * span)
            self._multiply(weights, values, step, span, sums)
            code.barrier()
            following.put(self._stage, 0)
        code.barrier()
        keys = None if next_edge is None else self._fetch_keys(next_edge, 0)
        self._multiply(weights, values, steps - 1, span, sums)
        if keys:
            code.barrier()
            keys.put(self._stage, 0)

    def _multiply(self, left: Callable[[Expr], Quad], right: Panel, step: Expr, terms: int, sums: _Tile) -> None:
        """By the step that is staged. `left` reads a quad of terms, counted through all steps."""
        quads, columns = terms // VECTOR, len(sums[0])
        unrolled = max(n for n in divisors(quads) if n == 1 or n * VECTOR * len(sums) * columns <= _UNROLLED)
        for turn in self.code.loop(quads // unrolled):
            for quad in (turn * unrolled + number for number in range(unrolled)):
                rights = right.read(self._stage, 0, quad, self.across, self._blocking.across, columns)
                multiply_quad(self.code, left(step * quads + quad), rights, sums)
            self.code.settle(chain(*sums))

    def _along_rows(self, values: Sequence[Expr], combine: Combine) -> list[Expr]:
        """Combines each value among the threads that share its row. This takes a barrier."""
        code, lanes, across = self.code, self._board.lanes, self._blocking.across
        starts = range(0, len(values) // lanes * code.threads, code.threads)
        for number, start in enumerate(starts):
            self._board.store(start + code.thread, values[number * lanes : (number + 1) * lanes])
        code.barrier()
        results = []
        for start in starts:
            posted = (self._board.load(self._down * across + (start + member)) for member in range(across))
            results += [code.let(reduce(combine, each)) for each in zip(*posted, strict=True)]
        return results

    def _key_panel(self, edge: Expr) -> Panel:
        return Panel(self.code, self._keys, self._head, edge, self._scoring.width, self._blocking.depth, in_fours=True)

    def _fetch_keys(self, edge: Expr, step: Expr) -> Panel:
        panel, depth = self._key_panel(edge), self._blocking.depth
        panel.fetch(self.code.let(step * depth), overhangs=self._heads.depth % depth > 0)
        return panel

    def _fetch_values(self, first: Expr) -> Panel:
        panel = Panel(self.code, self._values, self._head, 0, self._weighing.width, self._blocking.span, in_fours=True)
        panel.fetch(self.code.let(first), overhangs=self._heads.keys % self._scoring.width != 0)
        return panel

    def _weights_at(self, row: int, quad: Expr) -> Expr:
        """Of a thread's row, for a quad of keys. An odd pitch spreads a row over the banks."""
        return quad * (self._scoring.height | 1) + self._down + row * self._blocking.down

    def _column(self, number: int) -> Expr:
        return (self.across + number // VECTOR * self._blocking.across) * VECTOR + number % VECTOR

    def _zeros(self, columns: int) -> list[list[Variable]]:
        return [[self.code.variable(splat(0.0)) for _ in range(columns)] for _ in self._rows]


def _matrices(tensor: Tensor, factor: Factor, columns: int) -> Matrices:
    return Matrices(tensor, factor.batch, Axes((columns,), (factor.across,)), factor.depth)


def _as_stored(code: Code, score: Expr, output: Output) -> Expr:
    """A mask of the lowest fp16 swallows a score, and so gives equal weights to a row that is all masked."""
    if output.epilogue.tensors[0].dtype != "float16" or len(output.tensors) == 1:
        return score
    return code.let(
        choose(score < _COARSE_HALVES, tirx.nearbyint(score * (1 / _THEIR_SPACING)) * _THEIR_SPACING, score)
    )
