"""How fp16 factors reach a matrix unit. They travel as words of two numbers, and are never converted."""

from collections.abc import Sequence
from itertools import chain

from tvm import tirx

from ..shapes import ceil_div
from ..tir import Expr, Variable, all_of, divide, least, splat, typed, unravel
from . import VECTOR
from .code import Code, Shared, in_vectors, integer
from .factors import Matrices, ResultRow
from .matrix_units import HALVES, MATRIX_UNITS, SIDE, SUMS, WAVE, Places, UnitTiling, plane_of

_ZERO = tirx.const(0, "uint32")


def slot_of(own: Expr) -> Expr:
    """Within a plane. Eight lanes then meet eight banks, in every order in which fragments are written or read."""
    return (own ^ ((own >> 3) & 1) * 7) + (own >> 4) * 2


class HalfPanel:
    """Like a `Panel`, but in shared memory each vector is eight terms, whichever way the factor lies.

    A thread fetches pieces of eight terms. Where the factor lies by its own indices, a piece is several of those wide,
    and is turned in registers.
    """

    def __init__(self, code: Code, matrices: Matrices, batch: Expr, first: Expr, size: int, depth: int) -> None:
        self._code, self._matrices, self._depth, self._plane = code, matrices, depth, plane_of(size, depth)
        by_depth, planes = matrices.lies_by_depth, depth // HALVES
        longest = HALVES if by_depth or size * planes >= HALVES * code.threads else VECTOR
        self._run = next((run for run in (longest, VECTOR, 2) if matrices.has_runs(by_depth, run)), 1)
        self._width = 1 if by_depth else self._run
        across = size // self._width
        self._pieces = []
        for number in range(ceil_div(across * planes, code.threads)):
            outer, inner = divide(code.thread, length := planes if by_depth else across)
            further, along = divmod(number * code.threads, length)
            own, plane = (outer + further, inner + along)[:: 1 if by_depth else -1]
            own, plane = code.let(own * self._width), code.let(plane)
            index = least(first + own, matrices.own.size - self._width) if matrices.own.size % size else first + own
            exists = across * planes >= code.threads or code.thread < across * planes
            loads = {term: self._words() for term in range(0, HALVES, self._run // self._width)}
            self._pieces.append((exists, own, plane, matrices.line(code, batch, code.let(index)), loads))

    def fetch(self, first: Expr, overhangs: bool) -> None:
        code, matrices = self._code, self._matrices
        for exists, _, plane, line, loads in self._pieces:
            for _ in code.when(exists):
                for term, held in loads.items():
                    at, inside = line.term(first, later := plane * HALVES + term, self._depth)
                    inside = all_of(inside, not overhangs or first + later < matrices.depth.size)
                    for word in held if inside is not True else ():
                        code.assign(word, _ZERO)
                    for _ in code.when(inside):
                        for word, value in zip(held, self._load(at), strict=True):
                            code.assign(word, value)

    def put(self, shared: Shared, start: Expr) -> None:
        for exists, own, plane, _, loads in self._pieces:
            for _ in self._code.when(exists):
                for line in range(self._width):
                    words = [self._pair(list(loads.values()), line, term) for term in range(0, HALVES, 2)]
                    floats = [tirx.reinterpret("float32", self._code.let(word)) for word in words]
                    shared.store(start + plane * self._plane + slot_of(own + line), floats)

    def slots(self, places: Places, lane: Expr, fragment: Expr, block: Expr) -> list[Expr]:
        """Where a lane reads a fragment, for a block of 16 terms. They are linear in both."""
        start = fragment * slot_of(SIDE) + block * (SIDE // HALVES * self._plane)
        return [start + (slot_of(own) + vector * self._plane) for own, vector in places(lane)]

    def _words(self) -> list[Variable]:
        return [self._code.variable(_ZERO) for _ in range(ceil_div(self._run, 2))]

    def _load(self, at: Expr) -> list[Expr]:
        tensor, words = self._matrices.tensor, self._run // 2
        buffer = self._code.binding(tensor, typed("uint32", words) if words else "uint16")[1]
        value = tirx.BufferLoad(buffer, [in_vectors(at + tensor.offset, self._run)])
        return self._code.parts(value, words) if words else [value.astype("uint32")]

    def _pair(self, loads: Sequence[Sequence[Variable]], line: int, term: int) -> Expr:
        """The word with this term and the next, for one line of a piece."""
        if self._run > self._width:
            return loads[term // self._run][term % self._run // 2].load()
        words = (held[line // 2].load() for held in loads[term : term + 2])
        return tirx.call_pure_extern("uint32", "upper_halves" if line % 2 else "lower_halves", *words)


class WaveSums:
    """A lane's share of the fragments that its wave sums."""

    def __init__(
        self, code: Code, tiling: UnitTiling, left: Matrices, right: Matrices, batch: Expr, top: Expr, edge: Expr
    ) -> None:
        self._code, self._tiling, self._unit = code, tiling, MATRIX_UNITS[tiling.unit]
        self.left = HalfPanel(code, left, batch, top, tiling.height, tiling.depth)
        self.right = HalfPanel(code, right, batch, edge, tiling.width, tiling.depth)
        shape = (tiling.slices, tiling.down, tiling.across, WAVE)
        self.part, down, across, self._lane = map(code.let, unravel(code.thread, shape))
        self._rows = [down * tiling.rows + row for row in range(tiling.rows)]
        self._columns = [across * tiling.columns + column for column in range(tiling.columns)]
        self._sums = [[self._registers([splat(0.0)] * SUMS) for _ in self._columns] for _ in self._rows]

    def add(self, shared: Shared, left_start: Expr, right_start: Expr) -> None:
        unit, count = self._unit, self._tiling.depth // (SIDE * self._tiling.slices)
        for block in (self.part * count + number for number in range(count)):
            rights = [
                self._fragment(shared, right_start, self.right.slots(unit.right, self._lane, column, block))
                for column in self._columns
            ]
            for row, line in zip(self._rows, self._sums, strict=True):
                left = self._fragment(shared, left_start, self.left.slots(unit.left, self._lane, row, block))
                for right, sums in zip(rights, line, strict=True):
                    self._code.call(self._tiling.unit, *map(_address, (sums, left, right)))

    def results(self) -> list[ResultRow]:
        code = self._code
        rows: list[ResultRow] = []
        for fragment, line in zip(self._rows, self._sums, strict=True):
            totals = [[code.variable(tirx.BufferLoad(sums, [at])) for at in range(SUMS)] for sums in line]
            code.settle(chain(*totals))  # or the last WMMAs would sink into branches that only some lanes take
            for start, (row, first) in zip(range(0, SUMS, VECTOR), self._unit.results(self._lane), strict=True):
                vectors = ([total.load() for total in each[start : start + VECTOR]] for each in totals)
                columns = (column * SIDE + first for column in self._columns)
                rows.append((fragment * SIDE + row, list(zip(columns, vectors, strict=True))))
        return rows

    def _fragment(self, shared: Shared, start: Expr, slots: Sequence[Expr]) -> Expr:
        if not self._unit.loader:
            return self._registers([word for slot in slots for word in shared.load(start + slot)])
        words = self._registers([splat(0.0)] * VECTOR)
        self._code.call(self._unit.loader, _address(words), _address(shared.buffer, start + slots[0]))
        return words

    def _registers(self, values: Sequence[Expr]) -> Expr:
        """Functions take them by address, since TVM would split a call that gives a vector."""
        buffer = tirx.decl_buffer((len(values),), "float32", "fragment", scope="local", layout=None)
        self._code.emit(tirx.AllocBuffer(buffer))
        for index, value in enumerate(values):
            self._code.emit(tirx.BufferStore(buffer, value, [index]))
        return buffer


def _address(buffer: Expr, index: Expr = 0) -> Expr:
    return tirx.address_of(tirx.BufferLoad(buffer, [integer(index)]))
