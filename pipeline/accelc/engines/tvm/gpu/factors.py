"""The factors of a product, and their way from the device's memory through shared memory into registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..ops import ImageWindow
from ..shapes import Axes, ceil_div
from ..sizes import Dim, bounds, usual
from ..tir import Expr, Variable, all_of, divide, least, offset_of, splat, unravel, within
from . import VECTOR
from .code import Code, Shared
from .routines import Tensor

Quad = Callable[[int], Sequence[Expr]]
"""Gives a thread's values of a factor for each of four terms."""
ResultRow = tuple[Expr, Sequence[tuple[Expr, Sequence[Expr]]]]
"""A row of a tile, and some vectors of its results with their columns."""


@dataclass(frozen=True)
class Matrices:
    """One factor. Its `own` axes are the rows of a left one, and the columns of a right one."""

    tensor: Tensor
    batch: Axes
    own: Axes
    depth: Axes
    window: ImageWindow | None = None
    """For a convolution's patches, whose own axes are (image, y, x) and whose depth is (y, x, channel)."""

    @property
    def lies_by_depth(self) -> bool:
        depth, own = usual((self.depth.strides[-1], self.own.strides[-1]))
        return bool(self.own.size == 1 or (self.depth.size != 1 and abs(depth) <= abs(own)))

    def has_runs(self, by_depth: bool, length: int = VECTOR) -> bool:
        """Whether so many neighbours are contiguous, aligned, and all inside the image or all outside."""
        along, other = (self.depth, self.own) if by_depth else (self.own, self.depth)
        if self.padded_axes and not (by_depth and self.channels % length == 0):
            return False
        walks = (self.batch, other, Axes(along.shape[:-1], along.strides[:-1]))
        apart = [stride for axes in walks for size, stride in zip(axes.shape, axes.strides, strict=True) if size != 1]
        counts = (along.shape[-1], self.tensor.offset, self._before, *apart)
        return along.strides[-1] == 1 and all(count % length == 0 for count in counts)

    def line(self, code: Code, batch: Expr, own: Expr) -> "Line":
        """All the terms for one of its own indices."""
        start = offset_of(batch, self.batch.shape, self.batch.strides) + offset_of(
            own, self.own.shape, self.own.strides
        )
        corner = {}
        if window := self.window:
            places = unravel(own, (window.image[0], *window.places))[1:]
            corner = {a: code.let(places[a] * window.step[a] - window.before[a]) for a in self.padded_axes}
        return Line(self, code, code.let(start - self._before), corner)

    @property
    def padded_axes(self) -> list[int]:
        window = self.window
        return [
            a for a in (0, 1) if window and (window.before[a] or bounds(window.reach(a) - window.image[1 + a])[1] > 0)
        ]

    @property
    def channels(self) -> Dim:
        return self.depth.size // (self.window.size[0] * self.window.size[1] if self.window else 1)

    @property
    def _before(self) -> Dim:
        return sum(self.window.before[a] * self.window.strides[1 + a] for a in (0, 1)) if self.window else 0


@dataclass(frozen=True)
class Line:
    matrices: Matrices
    code: Code
    start: Expr
    corner: dict[int, Expr]
    """Along each axis that is padded, where its window starts in the image."""

    def term(self, first: Expr, later: Expr, block: int) -> tuple[Expr, Expr]:
        """The offset of term `first + later`, and whether that lies in the image. `first` starts a block of terms.

        Where blocks do not cross the ends of axes, all threads divide the same number, and each only adds to that.
        """
        matrices, depth, window = self.matrices, self.matrices.depth, self.matrices.window
        if len(depth.shape) == 1 or depth.shape[-1] % block == 0:
            offset = offset_of(first, depth.shape, depth.strides) + later * depth.strides[-1]
        else:
            offset = offset_of(first + later, depth.shape, depth.strides)
        if window is None:
            return self.start + offset, True
        taps = unravel(first + later if matrices.channels % block else first, (*window.size, matrices.channels))
        places = {axis: self.code.let(edge + taps[axis] * window.dilation[axis]) for axis, edge in self.corner.items()}
        return self.start + offset, all_of(*(within(place, window.image[1 + axis]) for axis, place in places.items()))


class Panel:
    """The part of a factor that one group reads: `size` of its own indices from `first` on, `depth` terms a step.

    Its vectors keep their direction in shared memory, so no thread writes a part of one. Own indices past the end
    repeat the last, since their results are dropped; terms past the end are zero.
    """

    def __init__(
        self, code: Code, matrices: Matrices, batch: Expr, first: Expr, size: int, depth: int, in_fours: bool
    ) -> None:
        """Each thread multiplies by groups of four neighbours if `in_fours`, and otherwise by single indices."""
        self._code, self._matrices, self._size, self._depth, self._in_fours = code, matrices, size, depth, in_fours
        self._by_depth = matrices.lies_by_depth or not in_fours
        self._lanes = VECTOR if matrices.has_runs(self._by_depth) else 1
        self._zero = splat(0.0, self._lanes).astype(code.fetch(matrices.tensor, 0, self._lanes).ty)
        self._pitch = depth // VECTOR | 1 if self._by_depth else size // VECTOR  # an odd one spreads over the banks
        count, across = size * depth // VECTOR, (depth if self._by_depth else size) // VECTOR
        self._vectors = []
        for number in range(ceil_div(count, code.threads)):
            if code.threads % across == 0:
                outer, inner = divide(code.thread, across)
                outer += number * code.threads // across
            else:
                outer, inner = divide(code.thread + number * code.threads, across)
            own, term = map(code.let, (outer, inner * VECTOR) if self._by_depth else (inner * VECTOR, outer))
            slot = code.let((self._row_of(own) if self._by_depth else term) * self._pitch + inner)
            exists = (number + 1) * code.threads <= count or code.thread < count - number * code.threads
            held = [code.variable(self._zero) for _ in range(VECTOR // self._lanes)]
            self._vectors.append((exists, slot, held, self._sources(batch, first + own, term)))

    def fetch(self, first: Expr, overhangs: bool) -> None:
        """Starts to load a step into registers. `overhangs` says whether steps may reach past the last term."""
        code, matrices = self._code, self._matrices
        for exists, _, held, sources in self._vectors:
            for variable, (line, term) in zip(held, sources, strict=True):
                at, inside = line.term(first, term, self._depth)
                inside = all_of(inside, not overhangs or code.below(first + term, matrices.depth.size))
                if inside is not True:
                    code.assign(variable, self._zero)
                for _ in code.when(all_of(exists, inside)):
                    code.assign(variable, code.fetch(matrices.tensor, at, self._lanes))

    def put(self, shared: Shared, start: Expr) -> None:
        for exists, slot, held, _ in self._vectors:
            for _ in self._code.when(exists):
                shared.store(start + slot, [value for each in held for value in self._code.widened(each.load())])

    def indices(self, thread: Expr, threads: int, count: int) -> list[Expr]:
        """The `count` own indices of one of `threads`."""
        if not self._in_fours:
            return [thread + number * threads for number in range(count)]
        return [(thread + number // VECTOR * threads) * VECTOR + number % VECTOR for number in range(count)]

    def read(self, shared: Shared, start: Expr, quad: Expr, thread: Expr, threads: int, count: int) -> Quad:
        """Reading a term's values late spares registers."""
        if not self._by_depth:
            first = self._code.let(start + quad * (VECTOR * self._pitch) + thread)
            groups = range(0, count // VECTOR * threads, threads)
            return lambda term: [
                value for group in groups for value in shared.load(first + (term * self._pitch + group))
            ]
        first = self._code.let(start + thread * self._pitch + quad)
        vectors = [shared.load(first + self._row_of(own) * self._pitch) for own in self.indices(0, threads, count)]
        return lambda term: [vector[term] for vector in vectors]

    def _row_of(self, own: Expr) -> Expr:
        """Neighbouring threads read neighbouring rows, which lie in different banks."""
        group, lane = divide(own, VECTOR if self._in_fours else 1)
        return lane * (self._size // VECTOR) + group

    def _sources(self, batch: Expr, own: Expr, term: Expr) -> list[tuple[Line, Expr]]:
        """The line and the term of each load that fills a vector."""
        code, matrices, lanes = self._code, self._matrices, range(0, VECTOR, self._lanes)

        def line(index: Expr) -> Line:
            last = matrices.own.size - (1 if self._by_depth else self._lanes)
            return matrices.line(code, batch, code.let(least(index, last) if matrices.own.size % self._size else index))

        if self._by_depth:
            return [(same, term + lane) for same in [line(own)] for lane in lanes]
        return [(line(own + lane), term) for lane in lanes]


def multiply_quad(code: Code, lefts: Quad, rights: Quad, sums: Sequence[Sequence[Variable]]) -> None:
    for term in range(VECTOR):
        factors = rights(term)
        for value, line in zip(lefts(term), sums, strict=True):
            for factor, total in zip(factors, line, strict=True):
                code.assign(total, value * factor + total.load())
