"""Products with weights in blocks of 8 or 4 bits."""

import operator
from collections.abc import Iterator, Sequence
from functools import partial, reduce

from accelc.graph.blocks import BLOCK
from accelc.runtime.kernels.recipes import Recipe

from ...ops import COLUMN_GROUP, BlockProduct, MatrixProduct, grouped_columns
from ...search import Schedule
from ...shapes import Axes, round_up
from ...tir import Expr, divide
from .. import VECTOR
from ..code import Code, GpuTemplate, Phase
from ..epilogue import Output
from ..factors import Matrices
from ..routines import Tensor
from .elementwise import kernel_over, points
from .few_rows import by_rows, has_many, row_by_row
from .product import PARTIAL_SUMS, ProductTemplate


class BlockProductTemplate(GpuTemplate[BlockProduct]):
    """Many rows widen the weights into scratch memory for an ordinary product, whose schedule this takes."""

    @property
    def _product(self) -> ProductTemplate:
        op = self.op
        product = MatrixProduct(Axes.of((), ()), op.rows, Axes((op.depth,), (1,)), op.columns, op.epilogue)
        return ProductTemplate(product, self.gpu)

    @property
    def _terms(self) -> int:
        """In a word."""
        return 32 // self.op.bits

    def default(self) -> Schedule:
        return self._product.default()

    def plain(self) -> Schedule:
        return self._product.plain()

    def alternatives(self, best: Schedule) -> Iterator[Schedule]:
        return self._product.alternatives(best)

    def pack(self, weights: Recipe, schedule: Schedule) -> Recipe:
        return grouped_columns(weights)

    def phases(self, schedule: Schedule, tensors: Sequence[Tensor]) -> list[Phase]:
        op, (*_, left, scales, words) = self.op, tensors

        def share(code: Code, start: Expr, column: Expr, word: Expr) -> list[Expr]:
            firsts = (start + word * self._terms + first for first in range(0, self._terms, VECTOR))
            terms = [term for at in firsts for term in code.load(left, at, VECTOR, (*op.rows.strides, 1))]
            columns = self._weights(code, words, scales, column, word)
            return [reduce(operator.add, map(operator.mul, terms, steps)) * scale for steps, scale in columns]

        def in_tiles() -> list[Phase]:
            widened = Tensor.scratch(PARTIAL_SUMS + 1, op.depth * round_up(op.columns, VECTOR) * has_many(op.rows.size))
            product, own = self._product, [*tensors[: op.epilogue.arity + 1], widened]
            rows = Matrices(left, product.op.batch, op.rows, product.op.depth)
            return [self._widening(words, scales, widened), *product.reading(rows, schedule, own)]

        output = Output(op.epilogue, tensors)
        one_by_one = partial(row_by_row, self.gpu, op.rows, op.columns, op.depth // self._terms, share, output)
        return by_rows(one_by_one, in_tiles, op.rows.size)

    def _widening(self, words: Tensor, scales: Tensor, widened: Tensor) -> Phase:
        pitch = round_up(self.op.columns, VECTOR)
        grid = (self.op.depth // self._terms, pitch // VECTOR)
        code = kernel_over(self.gpu, grid)
        for word, quad in points(code, grid):
            columns = self._weights(code, words, scales, code.let(quad * VECTOR), word)
            for term in range(self._terms):
                at = (word * self._terms + term) * pitch + quad * VECTOR
                code.store(widened, at, [steps[term] * scale for steps, scale in columns])
        return code.phase()

    def _weights(
        self, code: Code, words: Tensor, scales: Tensor, column: Expr, word: Expr
    ) -> list[tuple[list[Expr], Expr]]:
        """For each of four columns, a word's steps and their scale."""
        op, (group, lane) = self.op, divide(column, COLUMN_GROUP)
        block = group * (op.depth // BLOCK) + divide(word, BLOCK // self._terms)[0]
        loaded = code.load(words, (group * (op.depth // self._terms) + word) * COLUMN_GROUP + lane, VECTOR)

        def steps(bits: Expr) -> list[Expr]:
            fields = (bits >> shift & (1 << op.bits) - 1 for shift in range(0, 32, op.bits))
            return [(field - (1 << op.bits - 1)).astype("float32") for field in fields]

        return list(zip(map(steps, loaded), code.load(scales, block * COLUMN_GROUP + lane, VECTOR), strict=True))
