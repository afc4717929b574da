"""Matrix products, and resizing, whose gradient is one."""

import math
from string import ascii_letters

import numpy as np
import onnx_ir as ir

from accelc.runtime.tensors import Array
from accelc.training.algebra import matmul, swapped, total
from accelc.training.rules.base import OperatorCall, Shares, cannot_train, definition_of, gradient_of
from accelc.training.symbols import Tensor, apply, constant, emit, integers, operands, reshape, transpose, with_gradient

_FLAGS = ("transA", "transB")


@definition_of("Gemm")
def _gemm(call: OperatorCall) -> Tensor:
    left, right = (swapped(call[index]) if call.get(flag) else call[index] for index, flag in enumerate(_FLAGS))
    alpha: float = call.get("alpha", 1.0)
    return matmul(left * alpha, right, call.optional(2) and call[2] * float(call.get("beta", 1.0)))


@gradient_of("Gemm")
def _(y: Tensor, g: Tensor) -> Shares:
    """Each gradient comes out the way that its factor lies, so that nothing is transposed in memory."""
    left, right = operands(y)[:2]
    left_turned, right_turned = (y.attributes[flag] for flag in _FLAGS)
    left, right = swapped(left) if left_turned else left, swapped(right) if right_turned else right
    return [
        matmul(right, swapped(g)) if left_turned else matmul(g, swapped(right)),
        matmul(swapped(g), left) if right_turned else matmul(swapped(left), g),
        g,
    ]


@definition_of("MatMul")
def _matmul(call: OperatorCall) -> Tensor:
    left = reshape(call[0], (1, -1)) if call[0].rank == 1 else call[0]
    right = reshape(call[1], (-1, 1)) if call[1].rank == 1 else call[1]
    return reshape(matmul(left, right), call.unchanged().shape)


@gradient_of("MatMul")
def _(y: Tensor, g: Tensor) -> Shares:
    left, right = operands(y)
    return [matmul(g, swapped(right)), matmul(swapped(left), g)]


@definition_of("Einsum")
def _einsum(call: OperatorCall) -> Tensor:
    equation = call.get("equation").replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    terms = given.split(",")
    spare = "".join(letter for letter in ascii_letters if letter not in equation)
    unnamed = [call[index].rank - len(term.replace("...", "")) for index, term in enumerate(terms)]
    terms = [term.replace("...", spare[:count][::-1]) for term, count in zip(terms, unnamed, strict=True)]
    wanted = wanted.replace("...", spare[: max(unnamed)][::-1])
    if not arrow or len(terms) != 2 or any(len(set(term)) != len(term) for term in terms):
        raise cannot_train([f"Einsum with the equation {equation}"])
    left, right = terms
    sizes = dict(zip(left + right, call[0].shape + call[1].shape, strict=True))
    stack = [letter for letter in wanted if letter in left and letter in right]
    inner = [letter for letter in left if letter in right and letter not in wanted]
    rows, columns = ([letter for letter in wanted if letter not in other] for other in (right, left))

    def as_matrices(tensor: Tensor, term: str, *groups: list[str]) -> Tensor:
        order = [term.index(letter) for group in groups for letter in group]
        alone = [axis for axis in range(len(term)) if axis not in order]
        shape = [math.prod(sizes[letter] for letter in group) for group in groups]
        return reshape(transpose(total(tensor, alone), order + alone), shape if stack else shape[1:])

    product = matmul(as_matrices(call[0], left, stack, rows, inner), as_matrices(call[1], right, stack, inner, columns))
    letters = stack + rows + columns
    return transpose(reshape(product, [sizes[letter] for letter in letters]), [*map(letters.index, wanted)])


@definition_of("Resize")
def _resize(call: OperatorCall) -> Tensor:
    """In every mode it is linear and treats each axis alone, so a small matrix for each axis describes it."""
    if call.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise cannot_train(["Resize with a crop"])
    x, y = call[0], call.unchanged()
    scales = dict(zip((axis % x.rank for axis in call.get("axes", range(x.rank))), call.known(2, ()), strict=False))

    def backward(g: Tensor) -> Shares:
        for axis, (old, new) in enumerate(zip(x.shape, y.shape, strict=True)):
            if new != old or scales.get(axis, 1) != 1:
                g = swapped(matmul(swapped(g, axis), constant(_resize_matrix(call, old, new, scales.get(axis)))), axis)
        return [g]

    return with_gradient(y, [x], backward)


def _resize_matrix(call: OperatorCall, old: int, new: int, scale: float | None) -> Array:
    """Found by resizing the identity, which spares spelling out each way to round and interpolate."""
    import onnxruntime

    attributes = {
        key: value for key, value in call.attributes.items() if key not in ("axes", "keep_aspect_ratio_policy")
    }
    extent = [None, integers([1, 1, new, old])] if scale is None else [constant([1, 1, scale, 1])]
    model = emit({"matrix": apply("Resize", Tensor((1, 1, old, old), name="identity"), None, *extent, **attributes)})
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])
    (matrix,) = session.run(None, {"identity": np.eye(old, dtype=np.float32)[None, None]})
    return np.reshape(matrix, (new, old))
