"""AVX-512's instructions for bf16. TVM's LLVM backend has no such type, so numbers travel as their bits."""

from tvm import tirx

from ..tir import Expr, Writer, bits_of, lanes_of, splat, typed

PLACEHOLDER = "untyped.x86."
"""Takes the place of `llvm.x86.` until TVM is done. LLVM then reads the intrinsic in its older form, on integers."""
_LANES = 16
_NAN = 0x7FC0


def multiply_twos(total: Expr, left: Expr, right: Expr) -> Expr:
    """Adds to each float the two products of two words' halves."""
    return instruction(str(total.ty.dtype), "dpbf16ps", total, bits_of(left), bits_of(right))


def rounded(code: Writer, x: Expr) -> Expr:
    """To the nearest bf16, and to the even one of two."""
    x, lanes = code.let(x), lanes_of(x)
    if lanes % _LANES:
        return rounded_plainly(x)
    vectors = (tirx.Shuffle([x], list(range(start, start + _LANES))) for start in range(0, lanes, _LANES))
    halves = [instruction(typed("uint16", _LANES), "cvtneps2bf16", vector) for vector in vectors]
    return tirx.Shuffle(halves, list(range(lanes)))


def rounded_plainly(x: Expr) -> Expr:
    lanes, nearest = lanes_of(x), (bits_of(x) + (bits_of(x) >> 16 & 1) + 0x7FFF) >> 16
    bits = tirx.Select(tirx.isnan(x), splat(tirx.IntImm("int32", _NAN), lanes), nearest)
    return bits.astype(typed("uint16", lanes))


def as_words(code: Writer, first: Expr, second: Expr) -> Expr:
    """Two vectors of floats, rounded, with each pair of their elements in one float's place."""
    lanes = lanes_of(first)
    low, high = (rounded(code, each).astype(typed("uint32", lanes)) for each in (first, second))
    return tirx.reinterpret(typed("float32", lanes), low | high << 16)


def rounded_words(code: Writer, x: Expr) -> Expr:
    """The same for the neighbours in one vector."""
    return tirx.reinterpret(typed("float32", lanes_of(x) // 2), rounded(code, x))


def instruction(kind: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_pure_extern(kind, f"{PLACEHOLDER}avx512bf16.{name}.512", *operands)
