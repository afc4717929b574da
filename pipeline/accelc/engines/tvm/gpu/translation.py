"""Rewrites expressions of TIR that were meant for a processor in a GPU's terms: fp32, 32-bit integers and masks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import ir, sym, tirx

from accelc.runtime.errors import EngineError

from ..shapes import dense_strides
from ..sizes import Dim, size_of
from ..tir import Expr, bits_of, divide, is_mask, splat
from .code import Code, as_number, choose, integer
from .intrinsics import INTRINSICS, fmod
from .routines import Tensor

_INT32 = np.iinfo(np.int32)
_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
_BITWISE = {
    tirx.BitwiseAnd: tirx.And,
    tirx.BitwiseOr: tirx.Or,
    tirx.BitwiseXor: lambda a, b: tirx.NE(*map(as_number, (a, b))),
}
"""With what each does to masks."""


class Translation:
    def __init__(self, code: Code, tensors: Mapping[Any, Tensor], sizes: Mapping[str, Dim]) -> None:
        """`tensors` has one for each buffer."""
        self._code, self._tensors, self._sizes = code, tensors, sizes
        self._ranges = sym.Analyzer()
        self.known: dict[Expr, Expr] = {}
        """The values of variables, and of any other nodes that are not to be translated."""

    def place(self, axes: Sequence[Any], places: Sequence[Expr]) -> None:
        for axis, place in zip(axes, places, strict=True):
            self.known[axis.var] = integer(self._code.let(place + int(axis.dom.min)))
            self._ranges.bind(axis.var, axis.dom)

    def offset(self, buffer: Any, indices: Sequence[Expr]) -> Expr:
        strides = dense_strides([size_of(extent, self._sizes) for extent in buffer.shape])
        return sum(self.value(index) * stride for index, stride in zip(indices, strides, strict=True))

    def initial(self, node: Expr) -> Expr:
        """A reduction's. An end of the range of 64 bits stands for no bound at all, as one of 32 bits does here."""
        if isinstance(node, tirx.IntImm):
            return integer(max(_INT32.min, min(node.value, _INT32.max)))
        return as_number(self.value(node))

    def value(self, node: Expr) -> Expr:
        if node in self.known:
            return self.known[node]
        match node:
            case tirx.FloatImm():
                with np.errstate(over="ignore"):
                    return splat(float(np.float32(node.value)))
            case tirx.IntImm():
                if not _INT32.min <= node.value <= _INT32.max:
                    raise EngineError(f"a GPU's kernels count in 32 bits, which cannot hold {node.value}")
                return node if is_mask(node) else integer(node.value)
            case ir.TensorLoad():
                return self._code.load(self._tensors[node.source], self.offset(node.source, node.indices))[0]
            case tirx.Cast():
                return cast(self.value(node.value), type_of(node))
            case tirx.Let():
                self.known[node.var] = self._code.held(self.value(node.value))
                return self.value(node.body)
            case tirx.Select():
                return self._choice(node.condition, node.true_value, node.false_value)
            case tirx.Not() | tirx.BitwiseNot():
                return (
                    tirx.Not(self.value(node.a)) if is_mask(node) else _wrapped(-1 - self.value(node.a), type_of(node))
                )
            case ir.Call():
                return self._call(node.op.name.rpartition(".")[2], node.args)
            case _ if hasattr(node, "b"):
                return _wrapped(self._binary(node, self.value(node.a), self.value(node.b)), type_of(node))
        raise EngineError(f"a GPU's kernels have no {type(node).__name__}")

    def _call(self, name: str, arguments: Sequence[Expr]) -> Expr:
        if name == "if_then_else":
            return self._choice(*arguments)
        if name not in INTRINSICS:
            raise EngineError(f"a GPU's kernels have no function {name}")
        return INTRINSICS[name](self._code, *(self._code.held(self.value(argument)) for argument in arguments))

    def _choice(self, condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
        """Only the branch that is taken is computed, since the other may read out of bounds."""
        code, holds = self._code, self._code.held(self.value(condition))
        result = code.variable(splat(0.0) if type_of(chosen).kind == "f" else integer(0))
        for case, branch in ((holds, chosen), (tirx.Not(holds), otherwise)):
            for _ in code.when(case):
                code.assign(result, as_number(self.value(branch)))
        return result.load() > 0 if is_mask(chosen) else result.load()

    def _binary(self, node: Expr, a: Expr, b: Expr) -> Expr:
        kind, is_float = type(node), type_of(node.a).kind == "f"
        if kind in (tirx.Min, tirx.Max) and is_float:
            return (self._code.larger if kind is tirx.Max else self._code.smaller)(a, b)
        if kind in (tirx.EQ, tirx.NE) and isinstance(b, tirx.FloatImm) and math.isinf(b.value):
            # By its bits, since a shader's compiler may take every number to be finite.
            return kind(bits_of(a), integer(int(np.float32(b.value).view(np.int32))))
        if kind in (tirx.FloorDiv, tirx.FloorMod, tirx.Mod) or (kind is tirx.Div and not is_float):
            return self._divided(node, self._code.held(a), b if isinstance(b, tirx.IntImm) else self._code.held(b))
        if kind in (tirx.And, tirx.Or):
            return kind(a, b)
        if kind in _BITWISE and is_mask(a):
            return _BITWISE[kind](a, b)
        result = kind(as_number(a), as_number(b))
        return tirx.NE(result, integer(0)) if is_mask(a) and kind not in _COMPARISONS else result

    def _divided(self, node: Expr, a: Expr, b: Expr) -> Expr:
        """Vulkan leaves the remainder of a negative integer undefined, so it is never asked for."""
        is_quotient = isinstance(node, tirx.Div | tirx.FloorDiv)
        if isinstance(b, tirx.IntImm) and b.value > 0 and self._ranges.const_int_bound(node.a).min_value >= 0:
            return integer(divide(a, b.value)[not is_quotient])
        if type_of(node).kind == "f":
            rest = fmod(self._code, a, b)
            quotient = tirx.nearbyint((a - rest) / b)
        else:
            quotient = self._code.held(tirx.truncdiv(a, b))
            rest = self._code.held(a - quotient * b)
        if isinstance(node, tirx.Div | tirx.Mod):
            return quotient if is_quotient else rest
        overshot = tirx.Or(tirx.And(rest < 0, b > 0), tirx.And(rest > 0, b < 0))
        return self._code.held(
            choose(overshot, quotient - 1, quotient) if is_quotient else choose(overshot, rest + b, rest)
        )


def type_of(node: Expr) -> np.dtype[Any]:
    return np.dtype(str(node.ty.dtype))


def _wrapped(value: Expr, dtype: np.dtype[Any]) -> Expr:
    if dtype.kind not in "iu" or (dtype.kind == "i" and dtype.itemsize >= 4):
        return value
    if dtype.itemsize >= 4:
        raise EngineError(f"a GPU's kernels have no {dtype}")
    limits = np.iinfo(dtype)
    return (value - limits.min & limits.max - limits.min) + limits.min


def cast(value: Expr, kind: Any) -> Expr:
    """To what stands on the device for a type of NumPy's."""
    value, dtype = as_number(value), np.dtype(kind)
    if dtype.kind == "b":
        return tirx.NE(bits_of(value) & _INT32.max if type_of(value).kind == "f" else value, integer(0))
    return value.astype("float32") if dtype.kind == "f" else _wrapped(value.astype("int32"), dtype)
