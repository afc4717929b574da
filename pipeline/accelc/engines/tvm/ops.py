"""The operators that a graph is lowered to, as plain data: what is computed, on which shapes and strides.

An operator's `key` names its records in every kernel log, those of users included, so it must never change. Neither
must the `__str__` of its parts.
"""

import re
from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar, Literal

from accelc.runtime.kernels.recipes import Recipe
from accelc.runtime.tensors import Array

from .shapes import Axes, Dims
from .sizes import Dim, usual

Pair = tuple[Dim, Dim]
"""Down, then across."""
ChannelwiseKind = Literal["convolve", "max", "mean", "mean with padding"]
ReduceKind = Literal["sum", "max", "min"]

FUNCTIONS = frozenset({
    "Abs", "Add", "And", "Cast", "Clip", "DequantizeLinear", "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu",
    "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max",
    "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "QuantizeLinear", "Reciprocal", "Relu", "Sigmoid",
    "Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where",
})  # fmt: skip
"""What an epilogue can apply, under its ONNX name."""
LOAD = "Load"
"""Reads the tensor whose position is its attribute."""
CONSTANT = "Constant"
TO_BF16 = "ToBf16"
"""Gives the 16 bits that are to be stored. Only devices that multiply in bf16 have it."""
WIDENED = "widened"
"""The way with `Bytes` that do not lie in words: each becomes a float, less the zero. Sums of a window's are exact."""
TERMS = 4
"""Bytes in a word."""
COLUMN_GROUP, WIDEST_PANEL = 16, 192
"""Weights in blocks have their columns in groups, filled up to a number that every tile's width divides."""
ROUNDED_BLOCK = 10
"""The words that `RoundBlocks` makes of a block."""
ACCESS_EFFORT = 20
"""Reading or writing a number in main memory takes about as long as this many multiplications."""


def _text(field: object) -> str:
    """As `str` gives it, but with each open size in a tuple as it stands by itself."""
    if isinstance(field, tuple):
        return f"({', '.join(map(_text, field))}{',' * (len(field) == 1)})"
    return str(field)


def multiplies_bytes(op: "Op") -> bool:
    if isinstance(op, BlockProduct):
        return op.dot is not None
    return isinstance(op, MatrixProduct | Convolution) and isinstance(op.arithmetic, Bytes)


def uses_bf16(op: "Op") -> bool:
    operations = op.epilogue.operations if hasattr(op, "epilogue") else ()
    return isinstance(getattr(op, "arithmetic", None), Bf16) or any(each.function == TO_BF16 for each in operations)


def may_use_amx(op: "Op") -> bool:
    return isinstance(arithmetic := getattr(op, "arithmetic", None), Bf16) and arithmetic.amx


def grouped_columns(columns: Recipe) -> Recipe:
    """From the axes (column, word) to (group, word, column)."""
    return columns.padded(0, WIDEST_PANEL).reshape(-1, COLUMN_GROUP, columns.shape[1]).transpose(0, 2, 1)


@dataclass(frozen=True)
class Access:
    """How an operator walks one of its tensors."""

    strides: Dims
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"Access(strides={_text(self.strides)},dtype='{self.dtype}')"


@dataclass(frozen=True)
class Operation:
    function: str
    operands: tuple[int, ...] = ()
    """0 is the operator's own result, and n that of the n-th operation."""
    attributes: tuple[float | str, ...] = ()


@dataclass(frozen=True)
class Epilogue:
    """The elementwise operations that an operator applies to its results on their way to memory.

    Its tensors are the first of its operator's: the output, the operands, and then any further outputs.
    """

    shape: Dims
    """Of all its tensors. The last axis is the columns, and the others together are the rows."""
    tensors: tuple[Access, ...]
    operations: tuple[Operation, ...] = ()
    """The result of the last is the output."""
    further: tuple[int, ...] = ()
    """The results that are stored besides, numbered as operands are."""

    @property
    def arity(self) -> int:
        return len(self.tensors)


@dataclass(frozen=True)
class ImageWindow:
    """A window that slides over images whose axes are (image, y, x, channel)."""

    image: Dims
    strides: Dims
    """The image's, in memory."""
    size: Pair
    step: Pair
    dilation: Pair
    before: Pair
    after: Pair
    """Padding, like `before`."""
    places: Pair
    """The size of the result."""

    def __str__(self) -> str:
        parts = (self.image, self.strides, self.size, self.step, self.dilation, self.before, self.after, self.places)
        return ";".join("x".join(map(str, part)) for part in parts)

    def reach(self, axis: int) -> Dim:
        """How many rows or columns, padding included, the window passes over."""
        return (self.places[axis] - 1) * self.step[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1


@dataclass(frozen=True)
class Factor:
    """The strides of a right factor that is not constant. It is its operator's last tensor."""

    batch: Axes
    depth: Axes
    across: Dim

    def __str__(self) -> str:
        return f"{self.batch};{self.depth};{self.across}"


@dataclass(frozen=True)
class Bytes:
    """Makes each 32-bit word of a product's factors four terms of its sum: unsigned on the left, signed on the right.

    Words travel as floats do, and their 32-bit integer sums become floats before the epilogue.
    """

    dot: str
    """The device's name for how it multiplies them."""
    zero: int = 0
    """The left factor's byte for zero, with which images are padded."""

    def __str__(self) -> str:
        return self.dot


@dataclass(frozen=True)
class Bf16:
    """Makes each 32-bit word of a product's factors two terms of its sum, which is in fp32."""

    apart: Dim = 0
    """A right factor that is not constant holds floats, yet to be rounded. A word's two terms lie this far apart."""
    amx: bool = False
    """Whether its schedules may use AMX, and so suit no processor without."""

    def __str__(self) -> str:
        return "amx" if self.amx else "bf16"


@dataclass(frozen=True)
class Pairs:
    """Has a product of floats take most of its terms in pairs, as `frontend.pairs` explains.

    Its operator gains a last tensor. That holds what undoes each of the two sets of factors; for each column, the sum
    of the products of its own pairs; and the most weights that are next to zero in any column.
    """

    RUN: ClassVar[int] = 16
    FIRSTS: ClassVar[range] = range(0, RUN - 1, 3)
    """In each run of terms, those that pair up with the next."""
    term_factors: Array = field(compare=False, repr=False)
    column_factors: Array = field(compare=False, repr=False)
    """Together they bring the weights to a size of about one."""

    def __str__(self) -> str:
        return "adders"  # "pairs" is how keys name a way of multiplying bytes


Arithmetic = Bytes | Bf16 | Pairs | None
"""What a product's words hold, and how they are multiplied. None is one float, in the ordinary way."""


@dataclass(frozen=True)
class Op:
    """Equal operators are compiled once."""

    KEY: ClassVar[str]
    """With fields in braces. It leaves the epilogue out, so operators that differ only in that share schedules."""
    half: bool = field(default=False, kw_only=True, repr=False)
    """Whether what it reads is stored in fp16."""

    @property
    def key(self) -> str:
        key = re.sub(r"{(\w+)}", lambda match: _text(getattr(self, match[1])).replace(" ", ""), self.KEY)
        return key.replace(" arithmetic=None", "") + " in fp16" * self.half

    @property
    def effort(self) -> float:
        """Roughly how many multiplications could be done in its time, or 0 if it is not to be tuned."""
        return 0


@dataclass(frozen=True)
class MatrixProduct(Op):
    """result[batch, row, column] = Σ left[batch, row, k] · right[batch, k, column]"""

    KEY = "Product(batch={batch} rows={rows} depth={depth} columns={columns} right={right} arithmetic={arithmetic})"
    batch: Axes
    rows: Axes
    depth: Axes
    columns: Dim
    epilogue: Epilogue
    right: Factor | None = None
    arithmetic: Arithmetic = None
    prologue: Epilogue | None = None
    """Makes the left factor, row by row. Its tensors are the operator's last, and the first of them is its source."""
    warm: bool = False
    """Whether its weights have just been read, and so are in the cache."""

    @property
    def key(self) -> str:
        return super().key + " warm" * self.warm

    @property
    def effort(self) -> float:
        return float(usual(self.batch.size * (self.rows.size + ACCESS_EFFORT) * self.depth.size * self.columns))


@dataclass(frozen=True)
class BlockProduct(Op):
    """A product whose right factor is in blocks of a few bits, as in `graph.blocks`.

    After the epilogue's, its tensors are the left factor, whose rows are contiguous, and the blocks' scales. Those and
    the words of its weights have `grouped_columns`.
    """

    KEY = "BlockProduct(rows={rows} depth={depth} columns={columns} bits={bits} arithmetic={dot})"
    rows: Axes
    depth: int
    columns: int
    bits: int
    scales: str
    """Their type. A uint16 is the upper half of a float."""
    dot: str | None
    """The device's name for how it multiplies bytes, if the left factor comes from `RoundBlocks`."""
    epilogue: Epilogue

    @property
    def effort(self) -> float:
        return float(usual(self.rows.size + ACCESS_EFFORT) * self.depth * self.columns / (3 if self.dot else 1))


@dataclass(frozen=True)
class RoundBlocks(Op):
    """Rounds each block of a left factor to signed bytes. Its tensors are the result and the source.

    A block becomes its bytes, in the order in which words of weights with these `bits` give up theirs; the integer that
    makes up for the weights' offset; and its scale.
    """

    KEY = "RoundBlocks(rows={rows} depth={depth} bits={bits})"
    rows: Axes
    depth: int
    bits: int


@dataclass(frozen=True)
class Convolution(Op):
    """Results have the axes (group, image, y, x, filter), and weights (group, y, x, channel, filter)."""

    KEY = "Convolution(window={window} groups={groups} filters={filters} weights={weights} arithmetic={arithmetic})"
    window: ImageWindow
    groups: int
    filters: int
    """In each group."""
    epilogue: Epilogue
    weights: Dims | None = None
    """Their strides, if they are its last tensor and not constant."""
    arithmetic: Arithmetic = None
    prologue: Epilogue | None = None
    """As a product's, for a window of one pixel."""

    @property
    def suits_winograd(self) -> bool:
        window = self.window
        is_plain = (window.size, window.step, window.dilation) == ((3, 3), (1, 1), (1, 1))
        return is_plain and self.groups == 1 and window.strides[3] == 1 and not self.arithmetic

    @property
    def effort(self) -> float:
        images, *_, channels = self.window.image
        rows = usual(images * prod(self.window.places))
        return float((rows + ACCESS_EFFORT) * usual(prod(self.window.size) * channels * self.filters))

    def as_product(self, image_strides: Dims) -> MatrixProduct:
        """Of the patches of an image that lies so, by the weights. Padding is left to the template."""
        window, channels = self.window, self.window.image[3] // self.groups
        image, down, across, channel = image_strides
        rows = Axes.of((window.image[0], *window.places), (image, down * window.step[0], across * window.step[1]))
        depth = Axes.of((*window.size, channels), (down * window.dilation[0], across * window.dilation[1], channel))
        batch, right = Axes((self.groups,), (channels * channel,)), None
        if (strides := self.weights) is not None:
            right = Factor(Axes(batch.shape, strides[:1]), Axes.of((*window.size, channels), strides[1:4]), strides[4])
        return MatrixProduct(
            batch, rows, depth, self.filters, self.epilogue, right, self.arithmetic, self.prologue, half=self.half
        )


@dataclass(frozen=True)
class Channelwise(Op):
    """Depthwise convolution and pooling: windows that treat each channel alone.

    Channels are contiguous. A convolution's last tensor is its weights, with the axes (y, x, channel).
    """

    KEY = "Channelwise(kind={kind} window={window} arithmetic={arithmetic})"
    kind: ChannelwiseKind
    window: ImageWindow
    epilogue: Epilogue
    arithmetic: Bytes | None = None

    @property
    def effort(self) -> float:
        return float(usual(prod(self.epilogue.shape) * (prod(self.window.size) + 2 * ACCESS_EFFORT)))


@dataclass(frozen=True)
class Map(Op):
    """Passes a tensor through an epilogue. Without operations that is a copy, of any type, into another layout."""

    KEY = "Map(source={source})"
    source: Access
    epilogue: Epilogue


@dataclass(frozen=True)
class Take(Op):
    """Picks elements along one axis by indices that are in range: a gather, or with several `taps`, an interpolation.

    After the epilogue's, its tensors are the source, the indices, and if there are several taps, their weights.
    Those of one element's taps are neighbours.
    """

    KEY = "Take(source={source} stride={stride} indices={indices} taps={taps})"
    source: Access
    stride: Dim
    """The source's, along the axis. Its other strides are those for the axes of the result."""
    indices: Access
    taps: int
    epilogue: Epilogue


@dataclass(frozen=True)
class Put(Op):
    """Writes rows over some of a dense tensor's own. Its tensors are that, indices that are in range, and the rows."""

    KEY = "Put(shape={shape} strides={strides})"
    shape: Dims
    strides: Dims
    """Both of the new rows."""


@dataclass(frozen=True)
class Guard(Op):
    """Makes indices safe to use: negative ones count from the end, and those out of range become 0.

    Its tensors are the safe indices, the last index out of range (or 0, which never is), and the given indices.
    """

    KEY = "Guard(count={count} stride={stride} size={size} dtype={dtype})"
    count: Dim
    stride: int
    size: Dim
    dtype: str


@dataclass(frozen=True)
class Count(Op):
    """Writes `start`, `start + step` and so on. It is how the size of an open axis becomes data."""

    KEY = "Count(count={count} dtype={dtype})"
    count: Dim
    start: Dim
    step: Dim
    dtype: str


@dataclass(frozen=True)
class Softmax(Op):
    """Along the last axis."""

    KEY = "Softmax(strides={strides})"
    strides: Dims
    epilogue: Epilogue


@dataclass(frozen=True)
class Attention(Op):
    """softmax(queries · keys) · values. Its first fields are those of a product of the queries, which are its rows.

    After the epilogue's, its tensors are the operands of `scoring`, and then the queries, the keys and the values.
    """

    KEY = "Attention(batch={batch} rows={rows} depth={depth} keys={length};{keys} values={columns};{values})"
    batch: Axes
    rows: Axes
    depth: Axes
    length: Dim
    """The number of keys."""
    keys: Factor
    values: Factor
    columns: int
    scoring: tuple[Epilogue, ...]
    """What the scores pass through before the softmax, such as a scale and a mask. None of them stores anything."""
    zeroes_nan: bool
    """Whether a row of the softmax that is NaN, as when all its keys are masked, counts as zeros."""
    epilogue: Epilogue

    @property
    def effort(self) -> float:
        scores = usual(self.batch.size * (self.rows.size + ACCESS_EFFORT) * self.length)
        return float(scores * (self.depth.size + self.columns))


@dataclass(frozen=True)
class Normalize(Op):
    """To a mean of 0 and a variance of 1, along the last axis."""

    KEY = "Normalize(strides={strides} epsilon={epsilon})"
    strides: Dims
    epilogue: Epilogue
    epsilon: float


@dataclass(frozen=True)
class RootMeanSquare(Normalize):
    """The same, but it leaves the mean in."""

    KEY = "RootMeanSquare(strides={strides} epsilon={epsilon})"


@dataclass(frozen=True)
class Reduce(Op):
    KEY = "Reduce(kind={kind} strides={strides} reduced={reduced})"
    kind: ReduceKind
    strides: Dims
    """Of the axes that stay."""
    reduced: Axes
    epilogue: Epilogue


@dataclass(frozen=True)
class Scan(Op):
    """Running sums along the middle of three axes. Its tensors are the result and the source, and both are dense."""

    KEY = "Scan(shape={shape} exclusive={exclusive} reverse={reverse})"
    shape: Dims
    exclusive: bool
    reverse: bool


@dataclass(frozen=True)
class Sort(Op):
    """The first `count` in order along the middle of three axes. NaN is the largest, and equals keep their order.

    Its tensors are the values, their indices, and the source. All are dense.
    """

    KEY = "Sort(shape={shape} count={count} descending={descending} dtype={dtype})"
    shape: Dims
    """The source's."""
    count: int
    descending: bool
    dtype: str


@dataclass(frozen=True)
class Scatter(Op):
    """Copies a source, and combines rows of updates with the rows that indices name, in each of many lines.

    Its tensors are the result, the source, indices that are in range, and the updates. All have the axes (*lines, row,
    column), and the columns of the indices are their parts.
    """

    KEY = "Scatter(reduction={reduction} shape={shape} sizes={sizes} count={count} strides={strides})"
    reduction: str
    """Under its ONNX name."""
    shape: Dims
    """The result's."""
    sizes: Dims
    """Of the axes that the parts of an index select from, and that together are the result's rows."""
    count: int
    """The updates in each line."""
    strides: tuple[Dims, ...]


@dataclass(frozen=True)
class Imported(Op):
    """A TIR function from Relax, with no schedule yet. Its tensors are its `outputs`, and then its inputs."""

    KEY = "Imported({op_type} {digest})"
    op_type: str
    digest: str
    outputs: int = field(compare=False)
    function: Any = field(compare=False, repr=False)
    effort: float = field(default=0, compare=False)
    sizes: tuple[tuple[str, Dim], ...] = ()
    """What each variable in its shapes stands for, by name."""
