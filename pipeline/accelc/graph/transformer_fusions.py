"""Fuses attention, layer norm and GELU into ONNX Runtime's own operators. No other engine can run the result."""

import onnx_ir as ir
from onnxscript.rewriter.ort_fusions import optimize_for_ort


def fuse_transformer(model: ir.Model) -> None:
    optimize_for_ort(model)
