"""Resizing. In every mode it is linear and treats each axis alone, so a small matrix for each axis describes it."""

import numpy as np
import onnx_ir as ir

from accelc.runtime.tensors import Array
from accelc.training.algebra import matmul, swapped
from accelc.training.emitting import emit
from accelc.training.rules.base import Call, Shares, cannot_train, definition_of
from accelc.training.symbols import Tensor, apply, constant, integers, with_gradient


@definition_of("Resize")
def _resize(call: Call) -> Tensor:
    if call.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise cannot_train(["Resize with a crop"])
    x, y = call[0], call.unchanged()
    scales = dict(zip((axis % x.rank for axis in call.get("axes", range(x.rank))), call.known(2, ()), strict=False))

    def backward(g: Tensor) -> Shares:
        for axis, (old, new) in enumerate(zip(x.shape, y.shape, strict=True)):
            if new != old or scales.get(axis, 1) != 1:
                g = swapped(matmul(swapped(g, axis), constant(_matrix(call, old, new, scales.get(axis)))), axis)
        return [g]

    return with_gradient(y, [x], backward)


def _matrix(call: Call, old: int, new: int, scale: float | None) -> Array:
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
