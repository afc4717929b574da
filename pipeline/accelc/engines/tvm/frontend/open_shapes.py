"""Shapes, and arithmetic on them, where sizes are open. ONNX's inference passes a size on, but computes none."""

import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from itertools import zip_longest
from math import prod

import numpy as np
import onnx_ir as ir

from accelc.graph.blocks import PRODUCT
from accelc.graph.edits import attribute, operand, optional_operand
from accelc.runtime.tensors import Array

from ..shapes import Dims, Run, ceil_div
from ..sizes import Dim, OpenSizeError, bounds, is_open, larger, smaller
from .network import name_of, origin_of
from .values import content_of, listed, open_content, shape_of

BROADCASTING = frozenset({
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater", "GreaterOrEqual",
    "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "PRelu", "Pow", "Sub", "Sum", "Where", "Xor",
})  # fmt: skip
_MOVING = ("Concat", "Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_ENDLESS = 2**31 - 1
"""From here on, the end of a slice means that it has none."""
_LONGEST_LIST = 64


def run_of(size: Dim, start: Dim, end: Dim, step: int) -> Run:
    """What a slice takes of an axis."""
    lowest, highest = (0, size) if step > 0 else (-1, size - 1)

    def place(index: Dim) -> Dim:
        if not is_open(index) and abs(index) >= _ENDLESS:
            return highest if index > 0 else lowest
        return larger(index + size, lowest) if index < 0 else smaller(index, highest)

    first, last = place(start), place(end)
    return Run(first, larger(ceil_div(last - first if step > 0 else first - last, abs(step)), 0), step)


def slices_of(node: ir.Node) -> dict[int, Run]:
    shape, (starts, ends) = shape_of(operand(node, 0)), map(listed, node.inputs[1:3])
    axes = listed(node.inputs[3]) if optional_operand(node, 3) else range(len(starts))
    steps = listed(node.inputs[4]) if optional_operand(node, 4) else [1] * len(starts)
    return {
        axis % len(shape): run_of(shape[axis], *each) for axis, *each in zip(axes, starts, ends, steps, strict=True)
    }


class OpenShapes:
    """Each method is for the operators of its name, and gives the shapes of a node's results."""

    def __init__(self) -> None:
        self.conditions: dict[Dim, str] = {}
        """Sizes that a call must make zero, each with the first operator that needs it."""
        self._operator = ""

    def infer(self, node: ir.Node) -> Sequence[Dims] | None:
        """None leaves it to ONNX."""
        self._operator = origin_of(node)
        rule = OpenShapes._broadcasting if name_of(node) in BROADCASTING else _RULES.get(name_of(node))
        shapes = rule(self, node) if rule else None
        for size in (size for shape in shapes or () for size in shape if is_open(size)):
            self._require_zero(smaller(size - 1, 0))
        return shapes

    def computed(
        self, node: ir.Node, evaluate: Callable[[Sequence[Array]], Sequence[Array] | None]
    ) -> list[Array] | None:
        """The results of a node whose inputs are made of sizes. `evaluate` runs it on constants."""
        self._operator, inputs = origin_of(node), [value for value in node.inputs if value]
        arrays = [array for array in map(content_of, inputs) if array is not None and array.size <= _LONGEST_LIST]
        if len(arrays) < len(inputs) or any(array.dtype.kind == "f" for array in arrays):
            return None
        if node.op_type in _MOVING:
            moved = len(inputs) if node.op_type == "Concat" else 1
            if any(open_content(value) is not None for value in inputs[moved:]):
                return None
            pool = np.concatenate([array.astype(object).ravel() for array in arrays[:moved]])
            places = iter(range(len(pool)))
            numbered = [np.fromiter(places, np.int64, array.size).reshape(array.shape) for array in arrays[:moved]]
            picks = evaluate([*numbered, *arrays[moved:]])
            return None if picks is None else [pool[each.ravel()].reshape(each.shape) for each in picks]
        if node.op_type == "Cast":
            return arrays if attribute(node, "to") in (ir.DataType.INT32, ir.DataType.INT64) else None
        if node.op_type == "ReduceProd" and arrays[0].ndim == 1:
            return [np.array(prod(arrays[0]), object).reshape((1,) * attribute(node, "keepdims", 1))]
        functions = _ARITHMETIC | {"Div": self._quotient}
        if node.op_type not in functions or attribute(node, "fmod", 0):
            return None
        try:
            results = np.frompyfunc(functions[node.op_type], len(arrays), 1)(*(each.astype(object) for each in arrays))
        except OpenSizeError:  # so a kernel will compare them
            return None
        return [np.asarray(results, object)]

    def _require_zero(self, size: Dim) -> None:
        if size != 0:
            self.conditions.setdefault(size, self._operator)

    def _same(self, first: Dim, second: Dim) -> Dim:
        """Of two that are open, the one with the shorter formula stands for both."""
        if first != second and not (is_open(first) and is_open(second)):
            raise OpenSizeError
        self._require_zero(first - second)
        return min(first, second, key=lambda size: len(repr(size)))

    def _quotient(self, dividend: Dim, divisor: Dim) -> Dim:
        """ONNX's rounds towards zero."""
        if not is_open(dividend, divisor):
            return int(Fraction(dividend, divisor))
        if bounds(divisor)[0] <= 0:
            self._require_zero(smaller(divisor - 1, 0))
        return larger(dividend, 0) // divisor - larger(-dividend, 0) // divisor

    def _broadcast(self, *shapes: Sequence[Dim]) -> Dims:
        axes = zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple(reduce(self._same, [size for size in sizes if size != 1] or [1]) for sizes in axes)[::-1]

    def _broadcasting(self, node: ir.Node) -> list[Dims]:
        return [self._broadcast(*(shape_of(value) for value in node.inputs if value))]

    def _expand(self, node: ir.Node) -> list[Dims]:
        return [self._broadcast(shape_of(operand(node, 0)), listed(node.inputs[1]))]

    def _constant_of_shape(self, node: ir.Node) -> list[Dims]:
        return [tuple(listed(node.inputs[0]))]

    def _range(self, node: ir.Node) -> list[Dims]:
        (start,), (end,), (step,) = map(listed, node.inputs)
        return [(ceil_div(end - start, step) if step > 0 else ceil_div(start - end, -step),)]

    def _reshape(self, node: ir.Node) -> list[Dims]:
        old, new = shape_of(operand(node, 0)), listed(node.inputs[1])
        if not attribute(node, "allowzero", 0):
            new = [old[axis] if size == 0 else size for axis, size in enumerate(new)]
        shape = tuple(prod(old) // -prod(new) if size == -1 else size for size in new)
        self._require_zero(prod(old) - prod(shape))
        return [shape]

    def _flatten(self, node: ir.Node) -> list[Dims]:
        shape, axis = shape_of(operand(node, 0)), attribute(node, "axis", 1)
        return [(prod(shape[:axis]), prod(shape[axis:]))]

    def _squeeze(self, node: ir.Node) -> list[Dims]:
        shape = shape_of(operand(node, 0))
        if optional_operand(node, 1) is None and not is_open(*shape):
            return [tuple(size for size in shape if size != 1)]
        axes = [axis % len(shape) for axis in listed(optional_operand(node, 1))]
        self._require_zero(prod(shape[axis] for axis in axes) - 1)
        return [tuple(size for axis, size in enumerate(shape) if axis not in axes)]

    def _slice(self, node: ir.Node) -> list[Dims]:
        runs = slices_of(node)
        return [
            tuple(runs[axis].count if axis in runs else size for axis, size in enumerate(shape_of(operand(node, 0))))
        ]

    def _concat(self, node: ir.Node) -> list[Dims]:
        shapes = [shape_of(value) for value in node.inputs if value]
        along, axes = attribute(node, "axis") % len(shapes[0]), enumerate(zip(*shapes, strict=True))
        return [tuple(sum(sizes) if axis == along else reduce(self._same, sizes) for axis, sizes in axes)]

    def _split(self, node: ir.Node) -> list[Dims]:
        shape, count = shape_of(operand(node, 0)), len(node.outputs)
        each = ceil_div(size := shape[axis := attribute(node, "axis", 0) % len(shape)], count)
        parts = (
            listed(given)
            if (given := optional_operand(node, 1))
            else [*[each] * (count - 1), size - each * (count - 1)]
        )
        self._require_zero(size - sum(parts))
        return [(*shape[:axis], part, *shape[axis + 1 :]) for part in parts]

    def _tile(self, node: ir.Node) -> list[Dims]:
        return [tuple(map(operator.mul, shape_of(operand(node, 0)), listed(node.inputs[1])))]

    def _pad(self, node: ir.Node) -> list[Dims]:
        shape, pads, axes = list(shape_of(operand(node, 0))), listed(node.inputs[1]), optional_operand(node, 3)
        for axis, before, after in zip(
            listed(axes) if axes else range(len(shape)), pads, pads[len(pads) // 2 :], strict=False
        ):
            if attribute(node, "mode", "constant") in ("reflect", "wrap"):
                self._require_zero(larger(larger(before, after) + 1 - shape[axis], 0))
            shape[axis] += before + after
        return [tuple(shape)]

    def _depth_to_space(self, node: ir.Node) -> list[Dims]:
        (images, channels, height, width), side = shape_of(operand(node, 0)), attribute(node, "blocksize")
        return [(images, channels // side**2, height * side, width * side)]

    def _resize(self, node: ir.Node) -> list[Dims]:
        shape, scales = list(shape_of(operand(node, 0))), content_of(optional_operand(node, 2))
        axes = attribute(node, "axes", range(len(shape)))
        if scales is None or not scales.size:
            sizes = listed(optional_operand(node, 3))
        else:  # a scale that floats hold only roughly would round a size now up, now down
            ratios = [Fraction(scale) for scale in scales.tolist()]
            if any(ratio.denominator > 1024 for ratio in ratios):
                raise OpenSizeError
            sizes = [shape[axis] * by.numerator // by.denominator for axis, by in zip(axes, ratios, strict=True)]
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = size
        return [tuple(shape)]

    def _matmul(self, node: ir.Node) -> list[Dims]:
        left, right = (shape_of(operand(node, position)) for position in (0, 1))
        self._same(left[-1], right[max(-2, -len(right))])
        return [(*self._broadcast(left[:-2], right[:-2]), *left[-2:-1], *right[-1:] * (len(right) > 1))]

    def _block_product(self, node: ir.Node) -> list[Dims]:
        return [(*shape_of(operand(node, 0))[:-1], attribute(node, "N"))]

    def _gemm(self, node: ir.Node) -> list[Dims]:
        (rows, depth), (other, columns) = (
            shape_of(operand(node, position))[:: -1 if attribute(node, flag, 0) else 1]
            for position, flag in enumerate(("transA", "transB"))
        )
        self._same(depth, other)
        return [self._broadcast((rows, columns), *(shape_of(bias) for bias in node.inputs[2:] if bias))]

    def _window(self, node: ir.Node) -> list[Dims]:
        images, channels, *image = shape_of(operand(node, 0))
        rank, mode, is_pool = len(image), attribute(node, "auto_pad", "NOTSET"), node.op_type.endswith("Pool")
        weights = (channels, 1, *attribute(node, "kernel_shape")) if is_pool else shape_of(operand(node, 1))
        if is_open(channels, *weights) or attribute(node, "output_shape"):
            raise OpenSizeError
        steps, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
        pads, places = attribute(node, "pads", [0] * 2 * rank), []
        for axis, (size, step) in enumerate(zip(image, steps, strict=True)):
            short = (weights[2 + axis] - 1) * dilations[axis] + 1 - pads[axis] - pads[rank + axis]
            if node.op_type == "ConvTranspose":
                extra = attribute(node, "output_padding", [0] * rank)[axis]
                places.append(size * step if mode.startswith("SAME") else (size - 1) * step + short + extra)
            elif mode.startswith("SAME"):
                places.append(ceil_div(size, step))
            elif attribute(node, "ceil_mode", 0):  # no window starts beyond the image
                places.append((size - max(short - step + 1, 1 - pads[axis])) // step + 1)
            else:
                places.append((size - short) // step + 1)
        filters = weights[1] * attribute(node, "group", 1) if node.op_type == "ConvTranspose" else weights[0]
        return [(images, filters, *places)] * len(node.outputs)


def _equal(first: Dim, second: Dim) -> bool:
    low, high = bounds(first - second)
    if low <= 0 <= high and first != second:
        raise OpenSizeError
    return bool(first == second)


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Abs": lambda size: larger(size, -size),
    "Add": operator.add,
    "Equal": _equal,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *sizes: reduce(larger, sizes),
    "Min": lambda *sizes: reduce(smaller, sizes),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda holds, chosen, otherwise: chosen if holds else otherwise,
}
_RULES: dict[str, Callable[[OpenShapes, ir.Node], list[Dims]]] = {
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"), OpenShapes._window),
    PRODUCT: OpenShapes._block_product,
    "Concat": OpenShapes._concat,
    "ConstantOfShape": OpenShapes._constant_of_shape,
    "DepthToSpace": OpenShapes._depth_to_space,
    "Expand": OpenShapes._expand,
    "Flatten": OpenShapes._flatten,
    "Gemm": OpenShapes._gemm,
    "MatMul": OpenShapes._matmul,
    "Pad": OpenShapes._pad,
    "Range": OpenShapes._range,
    "Reshape": OpenShapes._reshape,
    "Resize": OpenShapes._resize,
    "Slice": OpenShapes._slice,
    "Split": OpenShapes._split,
    "Squeeze": OpenShapes._squeeze,
    "Tile": OpenShapes._tile,
}
