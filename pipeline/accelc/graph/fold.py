"""The "fold" rewrite: all that can be done to weights and layouts ahead of inference, in standard operators."""

import onnx_ir as ir

from accelc.graph.folding.pads import fold_pads
from accelc.graph.folding.scales import fold_scales
from accelc.graph.folding.transposes import fold_transposes
from accelc.graph.tidy import infer_shapes, sweep, tidy

_OLDEST_OPSET = 18  # the passes expect axes and pads as inputs, where older operators had attributes


def fold(model: ir.Model) -> None:
    tidy(model)
    if model.opset_imports.get("", 0) >= _OLDEST_OPSET:
        fold_transposes(model)
        fold_pads(model)
        fold_scales(model)
        sweep(model)
        infer_shapes(model)
