"""Fuses attention, layer norm and GELU into ONNX Runtime's own operators. No other engine can run the result."""

import onnx_ir as ir
from onnxscript.rewriter.ort_fusions import optimize_for_ort

from accelc.graph.tidy import tidy


def fuse_transformer(model: ir.Model) -> None:
    optimize_for_ort(model)
    tidy(model)  # joins the weights of each attention, which would otherwise be done at every load
