"""Tells how a graph's constant comes from the files of weights beside it."""

import onnx_ir as ir

from accelc.graph.derived import Derived, is_stored
from accelc.runtime.kernels.recipes import Recipe, Source

RECIPE = "recipe"
"""The key in a tensor's `meta`, for one that the front end makes itself."""


def recipe_of(tensor: ir.TensorProtocol) -> Recipe | None:
    shape, dtype = tuple(tensor.shape.numpy()), tensor.dtype.numpy()
    if isinstance(tensor, ir.ExternalTensor) and is_stored(tensor):
        return Recipe(shape, dtype, Source(str(tensor.location), dtype, tensor.size))
    if isinstance(tensor, Derived) and (source := recipe_of(tensor.operands[0])):
        match tensor.op_type:
            case "Cast":
                return source.astype(dtype)
            case "Mul":
                return source.scaled(tensor.operands[1].numpy())
            case "Reshape":
                return source.reshape(*shape)
            case "Transpose":
                return source.transpose(*tensor.attributes["perm"])
    made: Recipe | None = tensor.meta.get(RECIPE)
    return made
